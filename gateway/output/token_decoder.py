"""What each token id stands for."""

import re

from tokenizers import Tokenizer, decoders

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TokenDecoder:
    """Bytes and text by id. A model may have more ids than its tokenizer; those have no text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.special = frozenset(id_ for id_, token in added.items() if token.special)
        # Such a decoder joins its tokens' bytes and does nothing else, so a table equals it.
        self.byte_level = isinstance(tokenizer.decoder, decoders.ByteLevel)
        self.empty = not tokenizer.get_vocab_size()  # as with --skip-tokenizer-init
        self._alphabet = _byte_level_alphabet()
        self._data: dict[int, bytes] = {}  # filled on demand, which keeps the start quick

    def data(self, id_: int) -> bytes:
        """A token's exact bytes, which may be part of a character."""
        data = self._data.get(id_)
        if data is None:
            data = self._data[id_] = self._spell(self._tokenizer.id_to_token(id_) or "")
        return data

    def decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text

    def _spell(self, token: str) -> bytes:
        if self.byte_level:
            try:
                return bytes([self._alphabet[character] for character in token])
            except KeyError:  # an added token, written as plain text
                return token.encode()
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return token.replace("▁", " ").encode()


def _byte_level_alphabet() -> dict[str, int]:
    """Printable bytes stand for themselves, and the others take the code points from 256 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(256 + k): b for k, b in enumerate(others)}
