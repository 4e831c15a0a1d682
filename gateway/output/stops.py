"""Finds stop strings in text that arrives in pieces, and lets no part of one through."""

import sys
from bisect import bisect_left

_CODES = sys.maxunicode + 1
_MAX_TRANSITIONS = 2**14  # about 2 MB


class StopStrings:
    """An Aho-Corasick automaton that a request's choices share, built only where their text goes.

    A state is the longest end of the text that begins a stop. It is numbered by that length and
    the first such stop, in steps that leave room to add a character's code. The empty one is 0.
    """

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.initials = frozenset(stop[0] for stop in stops)
        self.transitions: dict[int, int] = {}  # by state plus code; none leads to a match
        self._stops = tuple(sorted(stops))

    def length(self, state: int) -> int:
        return state // _CODES // len(self._stops)

    def follow(self, state: int, code: int) -> int | str:
        """The next state, or the longest stop that this character completes."""
        stops = self._stops
        length, index = divmod(state // _CODES, len(stops))
        text = stops[index][:length] + chr(code)
        if text.endswith(stops):
            return max(filter(text.endswith, stops), key=len)
        # Each turn gives up a character for good, so a text takes no more turns than it is long.
        while (index := bisect_left(stops, text)) == len(stops) or not stops[index].startswith(
            text
        ):
            text = text[1:]
        if len(self.transitions) >= _MAX_TRANSITIONS:
            self.transitions.clear()
        following = self.transitions[state + code] = (len(text) * len(stops) + index) * _CODES
        return following


class Stops:
    """The stop that ends first wins, and the longest among those, however the text is split."""

    def __init__(self, strings: StopStrings, *, include: bool = False) -> None:
        self._strings = strings
        self._include = include
        self._state = 0
        self._held = ""
        self.matched: str | None = None

    def feed(self, piece: str) -> str:
        """The text that is now known to come before any stop."""
        strings, state = self._strings, self._state
        if not state and strings.initials.isdisjoint(piece):
            return piece
        known = strings.transitions.get
        for count, code in enumerate(map(ord, piece), 1):
            following: int | str | None = known(state + code)
            if following is None:
                following = strings.follow(state, code)
            if isinstance(following, str):
                self.matched, text = following, self.release() + piece[:count]
                return text if self._include else text[: -len(following)]
            state = following
        text = self._held + piece
        safe = len(text) - strings.length(state)
        self._state, self._held = state, text[safe:]
        return text[:safe]

    def release(self) -> str:
        """The text that only looked like the start of a stop."""
        held, self._held, self._state = self._held, "", 0
        return held
