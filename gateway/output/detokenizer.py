"""Turns tokens into text one at a time, holding back a character until it is whole."""

from codecs import utf_8_decode
from typing import Protocol

from trunkline.gateway.output.token_decoder import TokenDecoder

CONTEXT_TOKENS = 8
_MAX_HELD_TOKENS = 8  # twice the longest character, so what is still broken stays broken


class Detokenizer(Protocol):
    def step(self, id_: int) -> str: ...

    def finish(self) -> str:
        """What was held back. An unfinished character becomes U+FFFD."""


def detokenizer(decoder: TokenDecoder, context: list[int]) -> Detokenizer:
    """`context` is the end of the text being continued, which decides a leading space."""
    return _ByteTable(decoder) if decoder.byte_level else _Window(decoder, context)


class _ByteTable:
    def __init__(self, decoder: TokenDecoder) -> None:
        self._data = decoder.data
        self._held = b""

    def step(self, id_: int) -> str:
        data = self._held + self._data(id_)
        text, used = utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def finish(self) -> str:
        return self._held.decode(errors="replace")


class _Window:
    """For any decoder: a token's text is what it adds to the decoding of the tokens before it."""

    def __init__(self, decoder: TokenDecoder, context: list[int]) -> None:
        self._decoder = decoder
        self._before = context
        self._held: list[int] = []

    def step(self, id_: int) -> str:
        if not self._decoder.data(id_):
            return ""
        self._held.append(id_)
        text = self.finish()
        if text.endswith("\ufffd") and self._may_mend():
            return ""
        self._before, self._held = self._held, []
        return text

    def finish(self) -> str:
        decode = self._decoder.decode
        known, whole = decode(self._before), decode(self._before + self._held)
        # Byte fallback discards a whole run of bytes for one bad one, text already sent included.
        return whole[len(known) :] if whole.startswith(known) else decode(self._held)

    def _may_mend(self) -> bool:
        """Text may hold U+FFFD itself, so the limit can fall inside a later character."""
        if len(self._held) < _MAX_HELD_TOKENS:
            return True
        data = b"".join(map(self._decoder.data, self._held))
        unfinished = utf_8_decode(data, "replace", False)[1] < len(data)
        return unfinished and len(self._held) < 2 * _MAX_HELD_TOKENS
