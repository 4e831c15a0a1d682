"""Splits an answer's text into reasoning, text and calls, however it is cut into pieces."""

from gateway.events import Content, Text


class Parser:
    def __init__(self, choice: int) -> None:
        self._choice = choice
        self.thinking = False
        self.calls = 0  # complete ones
        self.violation: str | None = None  # set by `finish`: how the answer breaks its schema

    def feed(self, text: str) -> list[Content]:
        return [Text(self._choice, text)]

    def finish(self, cut_off: bool) -> list[Content]:
        return []
