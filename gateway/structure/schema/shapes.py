"""Multiplies out `allOf`, `anyOf` and `oneOf`, so that a value has one of a few plain shapes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from gateway.structure.grammar.work import GrammarError, Work
from gateway.structure.schema.checker import Checker
from gateway.structure.schema.model import KINDS, Negation, Schema, Span

_MAX_CHAIN = 64

Schemas = tuple[Schema, ...]  # all of them hold


@dataclass(frozen=True, slots=True)
class Shape:
    """Values that obey the plain keywords of every part, and match none of the negations."""

    parts: Schemas = ()
    negations: tuple[Negation, ...] = ()
    kinds: frozenset[str] = KINDS

    @property
    def values(self) -> list[Any] | None:
        """The candidates, where `enum` or `const` lists them."""
        listed = [part.values for part in self.parts if part.values is not None]
        return list(min(listed, key=len).values()) if listed else None

    @property
    def meant(self) -> frozenset[str]:
        """Without a `type`, whoever writes `properties` means an object."""
        implied = frozenset[str]().union(*(part.implied for part in self.parts))
        return implied if implied and self.kinds == KINDS else self.kinds

    def admits_every(self, kind: str) -> bool:
        bound = any(kind in part.implied or part.values is not None for part in self.parts)
        return kind in self.kinds and not bound and not self.negations


def tightest(spans: Iterable[Span]) -> Span:
    listed = list(spans)
    maxima = (span.most for span in listed if span.most is not None)
    return Span(max((span.least for span in listed), default=0), min(maxima, default=None))


class Shapes:
    def __init__(self, work: Work) -> None:
        self.checker = Checker(work)
        self._work = work
        self._known: dict[Schema, list[Shape]] = {}

    def of(self, schemas: Iterable[Schema]) -> list[Shape]:
        shapes = [Shape()]
        for schema in schemas:
            shapes = self._both(shapes, self._expand(schema, 0))
        return shapes

    def listed(self, schemas: Schemas) -> list[Any] | None:
        """Every value that obeys `schemas`, where they list their values."""
        candidates = [shape.values for shape in self.of(schemas)]
        if None in candidates:
            return None
        values = (value for each in candidates for value in each or ())
        return [value for value in values if self.checker.admit(schemas, value)]

    def disjoint(self, first: Schemas, second: Schemas) -> bool:
        """True only if no value obeys both."""
        return self.listed(first + second) == []

    def _expand(self, schema: Schema, depth: int) -> list[Shape]:
        if schema in self._known:
            return self._known[schema]
        if depth > _MAX_CHAIN:
            raise GrammarError("has a `$ref` that leads to itself, with no object or array between")
        shapes = [Shape((schema,), tuple(schema.none_of), schema.kinds)] if schema.kinds else []
        for part in schema.all_of:
            shapes = self._both(shapes, self._expand(part, depth + 1))
        for group in schema.any_of:
            shapes = self._both(shapes, [s for b in group for s in self._expand(b, depth + 1)])
        if schema.one_of is not None:
            self._work.spend(len(schema.one_of) ** 2)
            rivals = [Negation(branch, "oneOf") for branch in schema.one_of]
            branches = [
                replace(shape, negations=(*shape.negations, *rivals[:k], *rivals[k + 1 :]))
                for k, branch in enumerate(schema.one_of)
                for shape in self._expand(branch, depth + 1)
            ]
            shapes = self._both(shapes, branches)
        if schema.unevaluated_properties or schema.unevaluated_items:
            shapes = [replace(s, parts=(*s.parts, _unevaluated(schema, s))) for s in shapes]
        self._known[schema] = shapes
        return shapes

    def _both(self, firsts: list[Shape], seconds: list[Shape]) -> list[Shape]:
        shapes = []
        for first in firsts:
            for second in seconds:
                negations = first.negations + second.negations
                self._work.spend(4 + len(first.parts) + len(second.parts) + len(negations) // 8)
                if kinds := first.kinds & second.kinds:
                    parts = tuple(dict.fromkeys(first.parts + second.parts))
                    shapes.append(Shape(parts, negations, kinds))
        return shapes


def _unevaluated(schema: Schema, shape: Shape) -> Schema:
    """The `unevaluated` keywords as plain ones, given all that speaks for the value."""
    anything, plain = Schema(), Schema()
    if schema.unevaluated_properties and not any(part.additional for part in shape.parts):
        names = [name for part in shape.parts for name in part.properties or ()]
        plain.properties = dict.fromkeys(names, anything)
        plain.patterned = {text: anything for part in shape.parts for text in part.patterned}
        plain.additional = schema.unevaluated_properties
    if schema.unevaluated_items and not any(part.items for part in shape.parts):
        plain.prefix = [anything] * max(len(part.prefix) for part in shape.parts)
        plain.items = schema.unevaluated_items
    return plain
