"""Text that arrives in pieces, for parsers that are written as if they had all of it.

A parser is a generator, which yields when it needs more. What it reads cannot depend on where the
pieces end.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]


class Exhausted(Exception):
    """The text has ended before what was looked for."""


class Needles:
    """Strings to look for, none of which starts with another."""

    def __init__(self, *words: str) -> None:
        self._words: dict[str, list[str]] = {}
        for word in words:
            self._words.setdefault(word[0], []).append(word)
        self._first = re.compile(f"[{re.escape(''.join(self._words))}]")

    def find(self, text: str) -> tuple[int, str | None]:
        """Where the first one starts, and which. With None, where one may yet start."""
        position = 0
        while match := self._first.search(text, position):
            start, position = match.span()
            for word in self._words[match[0]]:
                if text.startswith(word, start):
                    return start, word
                if len(text) - start < len(word) and word.startswith(text[start:]):
                    return start, None
        return len(text), None


class Stream:
    def __init__(self) -> None:
        self.text = ""  # arrived and not yet read
        self.ended = False

    def put_back(self, text: str) -> None:
        self.text = text + self.text

    def until(self, needles: Needles, emit: Callable[[str], None]) -> Reading[str]:
        """Pass on the text before the next needle, and return the needle. At the end of the text,
        the start of a needle stays unread."""
        while True:
            text = self.text
            start, found = needles.find(text)
            self.text = text[start + len(found or "") :]
            if start:
                emit(text[:start])
            if found:
                return found
            yield from self._more()

    def word(self, needles: Needles) -> Reading[str]:
        """The text before the next needle."""
        pieces: list[str] = []
        yield from self.until(needles, pieces.append)
        return "".join(pieces)

    def character(self) -> Reading[str]:
        while not self.text:
            yield from self._more()
        character, self.text = self.text[0], self.text[1:]
        return character

    def sees(self, word: str) -> Reading[bool]:
        while len(self.text) < len(word) and word.startswith(self.text) and not self.ended:
            yield
        return self.text.startswith(word)

    def skip(self, word: str) -> Reading[bool]:
        if found := (yield from self.sees(word)):
            self.text = self.text[len(word) :]
        return found

    def whitespace(self) -> Reading[str]:
        while not self.text.strip() and not self.ended:
            yield
        text, self.text = self.text, self.text.lstrip()
        return text[: len(text) - len(self.text)]

    def _more(self) -> Reading[None]:
        if self.ended:
            raise Exhausted
        yield
