"""What an answer's tokens must obey: a grammar, and the reasoning that may precede it."""

from typing import Literal

from msgspec import Struct


class Grammar(Struct, frozen=True, omit_defaults=True):
    kind: Literal["json_schema", "regex", "ebnf", "structural_tag"]
    source: str


class Constraint(Struct, frozen=True, omit_defaults=True):
    """Opaque to everything between `gateway.prompt` and `workers.grammar`."""

    grammar: Grammar | None = None
