"""What llguidance and xgrammar both do. Their calls release the GIL."""

from dataclasses import dataclass
from typing import Any, Protocol

from trunkline.workers.grammar.vocabulary import Mask

Matcher = Any


class CompileError(Exception):
    """The message is for the client."""


@dataclass(eq=False, slots=True)
class Compiled:
    backend: "Backend"
    source: str
    native: Any
    size: int  # bytes
    counts_tokens: bool = False


class Backend(Protocol):
    def compile(self, source: str) -> Compiled: ...

    def matcher(self, compiled: Compiled) -> Matcher: ...

    def take(self, compiled: Compiled, matcher: Matcher, tokens: list[int]) -> int:
        """Accept the tokens for as long as they fit, and count those."""

    def accept(self, matchers: list[Matcher], tokens: list[int]) -> list[int]:
        """One token each. Returns the positions of the matchers that cannot go on."""

    def fill(self, matchers: list[Matcher], out: Mask, indices: list[int]) -> list[int]:
        """Returns the positions of the matchers that cannot go on."""

    def roll_back(
        self, compiled: list[Compiled], matchers: list[Matcher], counts: list[int]
    ) -> None:
        """Take back each matcher's latest tokens."""

    def failure(self, matcher: Matcher) -> str:
        """Why it cannot go on, if the cause is its grammar's size."""
