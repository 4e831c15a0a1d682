"""A JSON Schema with its references resolved and its many spellings brought to one."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trunkline.gateway.request import InputGrammar

# A schema that admits "number" also lists "integer".
KINDS = frozenset({"object", "array", "string", "number", "integer", "boolean", "null"})


class Bound(NamedTuple):
    value: int | float
    exclusive: bool


class Span(NamedTuple):
    """How many characters, items or properties there may be."""

    least: int = 0
    most: int | None = None

    def admits(self, count: int) -> bool:
        return self.least <= count and (self.most is None or count <= self.most)


ANY_COUNT = Span()


class Negation(NamedTuple):
    schema: "Schema"
    keyword: str  # the one that the user wrote
    checked: bool = False  # `strict` allows it, also where the grammar cannot hold it


@dataclass(eq=False, slots=True)
class Schema:
    """`$ref` is one of `all_of`; `if` and the dependencies are groups of `any_of`."""

    place: str = ""  # in the user's schema, as a JSON pointer
    kinds: frozenset[str] = KINDS
    implied: frozenset[str] = frozenset()  # the kinds that its other keywords speak of
    values: dict[Hashable, Any] | None = None  # by `identity`

    all_of: list["Schema"] = field(default_factory=list)
    only_refers: bool = False  # it says nothing but `$ref`
    any_of: list[list["Schema"]] = field(default_factory=list)
    one_of: list["Schema"] | None = None
    none_of: list[Negation] = field(default_factory=list)

    lower: tuple[Bound, ...] = ()
    upper: tuple[Bound, ...] = ()
    multiple_of: int | float | None = None

    length: Span = ANY_COUNT
    pattern: str | None = None
    format: str | None = None
    grammar: InputGrammar | None = None  # no keyword, but a custom tool's

    prefix: list["Schema"] = field(default_factory=list)
    items: "Schema | None" = None
    item_count: Span = ANY_COUNT
    unique: bool = False
    contains: "tuple[Schema, Span] | None" = None
    unevaluated_items: "Schema | None" = None

    properties: dict[str, "Schema"] | None = None
    patterned: dict[str, "Schema"] = field(default_factory=dict)
    additional: "Schema | None" = None
    required: tuple[str, ...] = ()
    names: "Schema | None" = None
    property_count: Span = ANY_COUNT
    unevaluated_properties: "Schema | None" = None


def identity(value: Any) -> Hashable:
    """Equal for the values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((name, identity(item)) for name, item in value.items())
    if isinstance(value, list):
        return tuple(map(identity, value))
    return (bool, value) if isinstance(value, bool) else value


def kind_of(value: Any) -> str:
    match value:
        case None:
            return "null"
        case bool():
            return "boolean"
        case int():
            return "integer"
        case float():
            return "integer" if value.is_integer() else "number"
        case str():
            return "string"
    return "array" if isinstance(value, list) else "object"
