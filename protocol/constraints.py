"""What an answer's tokens must obey."""

from msgspec import Struct


class Budget(Struct, frozen=True, array_like=True):
    """If the answer begins with `opening`, only `closing` may come after so many more tokens."""

    tokens: int
    opening: str
    closing: str


class Constraint(Struct, frozen=True, omit_defaults=True):
    """Opaque to everything between `gateway.structure` and `workers.grammar`. The answer, with any
    reasoning, obeys one of the grammars."""

    grammar: str = ""  # an xgrammar structural tag, as JSON
    special_ids: tuple[int, ...] = ()  # special tokens that count as their text; no other may come
    lark: tuple[str, ...] = ()  # for llguidance
    budget: Budget | None = None
