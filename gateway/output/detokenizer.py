"""Turns tokens into text one at a time, holding back a character until it is whole."""

from codecs import utf_8_decode
from typing import Protocol

from gateway.output.vocabulary import Vocabulary

CONTEXT_TOKENS = 8
_MAX_HELD_TOKENS = 8  # twice the longest character, so what is still broken stays broken


class Detokenizer(Protocol):
    def step(self, id_: int) -> str: ...

    def finish(self) -> str:
        """What was held back. An unfinished character becomes U+FFFD."""


def detokenizer(vocabulary: Vocabulary, context: list[int]) -> Detokenizer:
    """`context` is the end of the text being continued, which decides a leading space."""
    return _ByteTable(vocabulary) if vocabulary.byte_level else _Window(vocabulary, context)


class _ByteTable:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._data = vocabulary.data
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

    def __init__(self, vocabulary: Vocabulary, context: list[int]) -> None:
        self._vocabulary = vocabulary
        self._before = context
        self._held: list[int] = []

    def step(self, id_: int) -> str:
        if not self._vocabulary.data(id_):
            return ""
        self._held.append(id_)
        text = self.finish()
        if text.endswith("\ufffd") and len(self._held) < _MAX_HELD_TOKENS:
            return ""
        self._before, self._held = self._held, []
        return text

    def finish(self) -> str:
        decode = self._vocabulary.decode
        known, whole = decode(self._before), decode(self._before + self._held)
        # Byte fallback discards a whole run of bytes for one bad one, text already sent included.
        return whole[len(known) :] if whole.startswith(known) else decode(self._held)
