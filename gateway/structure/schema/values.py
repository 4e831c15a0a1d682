"""Writes schemas as rules whose every text is a valid value.

xgrammar has a converter of its own, but it lets invalid values through without a word. This one
may leave out valid values that nobody misses, and names each keyword that it cannot hold.
"""

import json
from collections.abc import Iterator
from enum import Enum
from fractions import Fraction
from itertools import combinations
from typing import Any

from gateway.structure.grammar.automata import TooManyStates, as_rule
from gateway.structure.grammar.patterns import pattern_rule
from gateway.structure.grammar.rules import Repeat, Rule, Rules, Symbols, literal
from gateway.structure.schema import numbers
from gateway.structure.schema.model import Span, identity
from gateway.structure.schema.objects import Extra, Notation, Outliner, object_rule
from gateway.structure.schema.shapes import Schemas, Shape, Shapes, tightest
from gateway.structure.schema.strings import Quoted, Strings

MAX_INDENT = 32
_MAX_UNIQUE_VALUES = 8  # `uniqueItems` takes a rule for each subset
_MAX_FUSED_STRINGS = 16
_AFTER_GAP = r'[0-9"{}\[\]\-]'


class Style(Enum):
    INDENTED = "JSON, with line breaks where the model likes"
    ONE_LINE = "JSON on one line"
    PYTHON = "Python literals on one line"


class Values:
    """Call `finish` after `rule`. `unheld` then names the keywords that the rules do not hold."""

    def __init__(self, rules: Rules, style: Style) -> None:
        self.rules = rules
        self.unheld: set[str] = set()
        self.shapes = Shapes(rules.work)
        self.outliner = Outliner(self.shapes, rules.work, self.unheld)
        self._python = style is Style.PYTHON
        self._quoted = Quoted(rules, python=self._python)
        self._known: dict[Schemas, Rule] = {}
        self._pending: list[Schemas] = []
        # Rules that are shared, each with the keywords that it does not hold.
        self._scalars: dict[Strings | numbers.Numbers, tuple[Rule, set[str]]] = {}

        follow = rules.add([_AFTER_GAP], *([literal(self.text(v))] for v in (True, False, None)))
        self._space = self._gap = rules.add([], ['" "'], follow=follow)
        if style is Style.INDENTED:
            indents = [" " * n for n in range(MAX_INDENT + 1)] + ["\t" * n for n in range(1, 9)]
            breaks = ([literal("\n" + indent)] for indent in indents)
            self._gap = rules.add([], ['" "'], *breaks, follow=follow)
        # xgrammar takes `follow` for the whole truth about a rule that is used in just one place,
        # and would allow " fal" before an array. It does not for a rule that ends another.
        rules.extend(follow, [[literal("\x01"), self._space], [literal("\x02"), self._gap]])
        self._inset: Symbols = [self._gap] if style is Style.INDENTED else []
        self._comma: Symbols = ['","', self._gap]
        self.notation = Notation(
            ['"{}"'],
            ['"{"', *self._inset],
            self._comma,
            [*self._inset, '"}"'],
            self._member,
            self._extra,
        )

    def rule(self, schemas: Schemas) -> Rule:
        if schemas not in self._known:
            self._known[schemas] = self.rules.add()
            self._pending.append(schemas)
        return self._known[schemas]

    def finish(self) -> None:
        while self._pending:
            schemas = self._pending.pop()
            shapes = self.shapes.of(schemas)
            texts = {self.text(v): 0 for shape in shapes for v in self.literals(schemas, shape)}
            alternatives: list[Symbols] = [[literal(text)] for text in texts]
            alternatives += [[self.kind_rule(s, kind)] for s in shapes for kind in self.kinds(s)]
            self.rules.extend(self._known[schemas], alternatives)

    def fuse_strings(self) -> None:
        """Most of an answer's tokens lie in plain strings. Their masks are several times quicker
        where the string's rule goes on into what follows, at 10 ms of compiling for each place."""
        if Strings() in self._scalars:
            self.rules.fuse(self._scalar(Strings()), self._quoted.followed_by, _MAX_FUSED_STRINGS)

    def literals(self, schemas: Schemas, shape: Shape) -> list[Any]:
        """The shape's values that are written out one by one."""
        values = shape.values
        if values is None:
            words: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
            values = [word for kind in words if kind in shape.meant for word in words[kind]]
        return [value for value in values if self.shapes.checker.admit(schemas, value)]

    def kinds(self, shape: Shape) -> Iterator[str]:
        """The kinds of the shape's other values."""
        if shape.values is not None:
            return
        meant = shape.meant
        rivals = [rival for negated, _ in shape.negations for rival in self.shapes.of([negated])]
        for kind in ("object", "array", "string", "number" if "number" in meant else "integer"):
            if kind in meant and not any(rival.admits_every(kind) for rival in rivals):
                yield kind

    def kind_rule(self, shape: Shape, kind: str) -> Rule:
        if kind == "object":
            return object_rule(self.outliner.outline(shape), self.notation, self.rules)
        if kind == "string":
            return self._scalar(self.strings(shape))
        self._exclusions(shape, "array" if kind == "array" else "integer")
        if kind == "array":
            return self._array(shape)
        parts = shape.parts
        steps = [part.multiple_of for part in parts if part.multiple_of]
        if any(Fraction(repr(step)) != step for step in steps):
            self.unheld.add("multipleOf")  # validators divide in binary, where 0.07/0.01 is not 7
        lower = tuple(bound for part in parts for bound in part.lower)
        upper = tuple(bound for part in parts for bound in part.upper)
        step = numbers.common_step(steps)
        return self._scalar(numbers.Numbers(kind == "integer", lower, upper, step))

    def strings(self, shape: Shape) -> Strings:
        return Strings.of(shape, self._exclusions(shape, "string"))

    def _exclusions(self, shape: Shape, kind: str) -> frozenset[str]:
        """The strings that the shape's negations list. Any other overlap is not held."""
        excluded: set[str] = set()
        for negated, keyword in shape.negations:
            for rival in self.shapes.of([negated]):
                values = rival.values
                if kind not in rival.kinds:
                    continue
                if values is None:
                    self.unheld.add(keyword)
                elif kind == "string":
                    excluded.update(value for value in values if isinstance(value, str))
                elif any(type(v) in ((list,) if kind == "array" else (int, float)) for v in values):
                    self.unheld.add(keyword)
        return frozenset(excluded)

    def _scalar(self, wanted: Strings | numbers.Numbers) -> Rule:
        if wanted not in self._scalars:
            unheld: set[str] = set()
            if isinstance(wanted, numbers.Numbers):
                rule = self._number(wanted, unheld)
            elif budgeted := wanted.budgeted(self.rules.work):
                rule = self._quoted.matching_within(*budgeted)
            elif automaton := wanted.automaton(self.rules.work, unheld):
                rule = self._quoted.matching(automaton)
            else:
                rule = self._quoted.of_length(*wanted.length)
            self._scalars[wanted] = rule, unheld
        rule, unheld = self._scalars[wanted]
        self.unheld.update(unheld)
        return rule

    def _number(self, wanted: numbers.Numbers, unheld: set[str]) -> Rule:
        if not (wanted.lower or wanted.upper or wanted.step):
            pattern = numbers.ANY_INTEGER if wanted.integral else numbers.ANY_NUMBER
            return pattern_rule(pattern, self.rules)
        try:
            signed = list(numbers.number_automata(wanted, self.rules.work))
        except TooManyStates:
            unheld.add("multipleOf" if wanted.step else "minimum")
            looser = (
                wanted._replace(step=None) if wanted.step else wanted._replace(lower=(), upper=())
            )
            return self._number(looser, unheld)
        return self.rules.add(*((literal(sign), as_rule(a, self.rules)) for sign, a in signed))

    def _array(self, shape: Shape) -> Rule:
        rules, parts = self.rules, shape.parts
        least, most = count = tightest(part.item_count for part in parts)
        if most is not None and most < least:
            return rules.add()
        if any(part.contains for part in parts):
            self.unheld.add("contains")

        def item(index: int) -> Schemas:
            rules.work.spend(len(parts))
            found = (p.prefix[index] if index < len(p.prefix) else p.items for p in parts)
            return tuple(schema for schema in found if schema)

        fixed = max((len(part.prefix) for part in parts), default=0)
        whole = rules.add(*([['"[]"']] if least == 0 else []))
        opening, closing = ['"["', *self._inset], [*self._inset, '"]"']
        if most == 0:
            return whole
        if most != 1 and any(part.unique for part in parts):
            values = None if fixed else self.shapes.listed(item(0))
            if values is not None and len(values) <= _MAX_UNIQUE_VALUES:
                rules.extend(whole, [[*opening, self._distinct(values, count, closing)]])
                return whole
            self.unheld.add("uniqueItems")

        # A tuple ends with its prefix, unless the schema speaks of further items.
        written = min(max(fixed, 1), most or fixed + 1)
        more = not fixed or least > fixed or any(part.items for part in parts)
        room = (None if most is None else most - written) if more else 0
        further = [*self._comma, self.rule(item(fixed))]
        if room is None and least <= written:
            rest = rules.add(closing)
            rules.extend(rest, [[*further, rest]])
        else:
            rest = rules.add([Repeat(rules.add(further), max(least - written, 0), room), *closing])
        for index in range(written - 1, 0, -1):
            rest = rules.add([*self._comma, self.rule(item(index)), rest])
            if index >= least:
                rules.extend(rest, [closing])
        rules.extend(whole, [[*opening, self.rule(item(0)), rest]])
        return whole

    def _distinct(self, listed: list[Any], count: Span, closing: Symbols) -> Rule:
        """Some of the values in any order, each at most once."""
        texts = [literal(self.text(v)) for v in {identity(v): v for v in listed}.values()]
        subsets = (c for size in range(len(texts) + 1) for c in combinations(texts, size))
        picks = {frozenset(used): self.rules.add() for used in subsets}
        for used, rule in picks.items():
            for text in texts:
                if text not in used and len(used) != count.most:
                    self.rules.extend(rule, [[text, *self._comma, picks[used | {text}]]])
                    if count.admits(len(used) + 1):
                        self.rules.extend(rule, [[text, *closing]])
        return picks[frozenset()]

    def _member(self, name: str, schemas: Schemas) -> Symbols:
        return [literal(self.text(name) + ":"), self._space, self.rule(schemas)]

    def _extra(self, extra: Extra) -> Symbols:
        key = self._quoted.matching(extra.keys) if extra.keys else self._scalar(Strings())
        return [key, '":"', self._space, self.rule(extra.schemas)]

    def text(self, value: Any) -> str:
        return python_text(value) if self._python else json.dumps(value, ensure_ascii=False)


def python_text(value: Any) -> str:
    """A Python literal whose strings are also JSON's."""
    if isinstance(value, dict):
        members = (f"{python_text(name)}: {python_text(item)}" for name, item in value.items())
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(python_text, value)) + "]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
