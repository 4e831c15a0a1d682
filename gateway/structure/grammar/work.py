"""A bound on the work that one request's schemas and patterns may cause."""

import time

_UNPAUSED_STEPS = 20_000
_STEPS_PER_PAUSE = 500


class GrammarError(Exception):
    """The request's own fault. The message completes a sentence that starts with a field's name."""

    place = ""  # in a schema, as a JSON pointer

    def sentence(self, subject: str) -> str:
        return f"{subject}, at `#{self.place}`, {self}." if self.place else f"{subject} {self}."


class located:
    """A context that gives its place to any error that has none yet."""

    def __init__(self, place: str) -> None:
        self._place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, GrammarError):
            error.place = error.place or self._place


class Work:
    """Counts steps of about a microsecond."""

    def __init__(self, steps: int) -> None:
        self._left = steps
        self._pause_at = max(steps - _UNPAUSED_STEPS, 0)

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left >= self._pause_at:
            return
        if self._left < 0:
            raise GrammarError(
                "is too complex; use fewer alternatives, shorter patterns or smaller counts"
            )
        self._pause_at = max(self._left - _STEPS_PER_PAUSE, 0)
        time.sleep(0)  # or the event loop would wait 5 ms for the GIL after each of its calls
