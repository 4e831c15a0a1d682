"""What an answer's tokens must obey."""

from msgspec import Struct


class Constraint(Struct, frozen=True, omit_defaults=True):
    """Opaque to everything between `gateway.structure` and `workers.grammar`."""

    grammar: str  # an xgrammar structural tag, as JSON; it covers any reasoning too
    special_ids: tuple[int, ...] = ()  # special tokens that count as their text; no other may come
    thinking_budget: int | None = None  # the grammar's, in tokens; a replay must know of it
