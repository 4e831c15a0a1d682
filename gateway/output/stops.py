"""Finds stop strings in text that arrives in pieces, and lets no part of one through."""


class Stops:
    """The stop that ends first wins, and the longest among those, however the text is split."""

    def __init__(self, stops: tuple[str, ...], *, include: bool = False) -> None:
        self._stops = stops
        self._initials = frozenset(stop[0] for stop in stops)
        self._include = include
        self._held = ""
        self.matched: str | None = None

    def feed(self, piece: str) -> str:
        """The text that is now known to come before any stop."""
        text = self._held + piece
        if self._initials.isdisjoint(text):
            return text
        hits = [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]
        if hits:
            end, start, self.matched = min(hits)
            self._held = ""
            return text[: end if self._include else start]
        safe = min(_partial_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def release(self) -> str:
        """The text that only looked like the start of a stop."""
        held, self._held = self._held, ""
        return held


def _partial_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that `stop` begins with starts."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
