"""Multiplies out `allOf`, `anyOf` and `oneOf`, so that a value has one of a few plain shapes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from trunkline.gateway.request import InputGrammar
from trunkline.gateway.structure.grammar.work import GrammarError, Work, located
from trunkline.gateway.structure.schema.checker import Checker
from trunkline.gateway.structure.schema.model import KINDS, Negation, Schema, Span

MAX_CHAIN = 200  # of `$ref`s and the like, with no object or array between

Schemas = tuple[Schema, ...]  # all of them hold


@dataclass(frozen=True, slots=True)
class Shape:
    """Values that obey the plain keywords of every part, and match none of the negations."""

    parts: Schemas = ()
    negations: tuple[Negation, ...] = ()
    kinds: frozenset[str] = KINDS
    branches: tuple[Schemas, ...] = ()  # the parts of each alternative that was taken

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

    @property
    def ordered(self) -> frozenset[str]:
        """The required keys, without those that only one case of their object requires."""
        depths = Counter(part for branch in self.branches for part in branch)
        declared: dict[str, int] = {}
        for part in sorted(self.parts, key=depths.__getitem__, reverse=True) if depths else ():
            declared |= dict.fromkeys(part.properties or (), depths[part])
        return frozenset(
            name for p in self.parts for name in p.required if depths[p] <= declared.get(name, 0)
        )

    @property
    def grammar(self) -> InputGrammar | None:
        return next((part.grammar for part in self.parts if part.grammar), None)

    def admits_every(self, kind: str) -> bool:
        bound = any(kind in part.implied or part.values is not None for part in self.parts)
        return kind in self.kinds and not bound and not self.negations


class Unheld:
    """The keywords that a grammar does not hold, so that a finished value must be checked."""

    def __init__(self) -> None:
        self.place = ""  # of the schema being written
        self.places: dict[str, str] = {}  # by keyword
        self.refused: dict[str, str] = {}  # those among them that `strict` does not allow

    def add(self, keyword: str) -> None:
        self.refused.setdefault(keyword, self.place)
        self.defer(keyword)

    def defer(self, keyword: str) -> None:
        """For what ordinary strict schemas have, and a model seldom breaks."""
        self.places.setdefault(keyword, self.place)

    def include(self, other: "Unheld") -> None:
        for keyword in other.places:
            (self.add if keyword in other.refused else self.defer)(keyword)


def refuse_unheld(places: dict[str, str]) -> None:
    for keyword, place in places.items():
        with located(place):
            raise GrammarError(
                f"uses `{keyword}` in a way that no grammar can enforce. Simplify the schema, or "
                "leave `strict` off to have the finished value checked instead"
            )


def tightest(spans: Iterable[Span]) -> Span:
    listed = list(spans)
    maxima = (span.most for span in listed if span.most is not None)
    return Span(max((span.least for span in listed), default=0), min(maxima, default=None))


class Shapes:
    def __init__(self, work: Work) -> None:
        self.checker = Checker(work)
        self.forked = False  # some value may be either of two objects, or of two arrays
        self._work = work
        self._known: dict[Schema, list[Shape]] = {}

    def of(self, schemas: Iterable[Schema]) -> list[Shape]:
        shapes = None
        for schema in schemas:
            own = self._expand(schema, ())
            self._work.spend(len(own))
            shapes = own if shapes is None else self._both(shapes, own)
        if shapes and len(shapes) > 1:
            self.forked |= any(sum(k in s.kinds for s in shapes) > 1 for k in ("object", "array"))
        return [Shape()] if shapes is None else shapes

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

    def _expand(self, schema: Schema, path: Schemas) -> list[Shape]:
        if schema in self._known:
            return self._known[schema]
        if schema in path:
            raise GrammarError("has a `$ref` that leads to itself, with no object or array between")
        if len(path) > MAX_CHAIN:
            raise GrammarError(f"has a chain of more than {MAX_CHAIN} `$ref`s")
        path = (*path, schema)
        shapes = [Shape((schema,), tuple(schema.none_of), schema.kinds)] if schema.kinds else []
        for part in schema.all_of:
            shapes = self._both(shapes, self._expand(part, path))
        for group in schema.any_of:
            shapes = self._both(shapes, [_taken(s) for b in group for s in self._expand(b, path)])
        if schema.one_of is not None:
            self._work.spend(len(schema.one_of) ** 2)
            rivals = [Negation(branch, "oneOf") for branch in schema.one_of]
            branches = [
                _taken(shape, *rivals[:k], *rivals[k + 1 :])
                for k, branch in enumerate(schema.one_of)
                for shape in self._expand(branch, path)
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
                    shapes.append(Shape(parts, negations, kinds, first.branches + second.branches))
        return shapes


def _taken(shape: Shape, *rivals: Negation) -> Shape:
    """As one of several alternatives."""
    return Shape(shape.parts, shape.negations + rivals, shape.kinds, (*shape.branches, shape.parts))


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
