"""A bound on the work that one request's schemas and patterns may cause."""


class GrammarError(Exception):
    """The request's own fault. The message completes a sentence that starts with a field's name."""


class Work:
    """Counts steps of about a microsecond."""

    def __init__(self, steps: int) -> None:
        self._left = steps

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise GrammarError(
                "is too complex; use fewer alternatives, shorter patterns or smaller counts"
            )
