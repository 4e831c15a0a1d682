"""Writes schemas as rules whose texts are their valid values.

llguidance has a converter of its own, but it refuses one real schema in seven and fixes the order
of keys. This one names each keyword that it cannot hold, so that the finished value can be checked.
"""

import json
from collections.abc import Iterable, Iterator
from enum import Enum
from json.encoder import encode_basestring
from typing import Any

from trunkline.gateway.request import InputGrammar
from trunkline.gateway.structure.grammar.lark import input_symbol
from trunkline.gateway.structure.grammar.members import MAX_TRACKED, Markup, Member, Members
from trunkline.gateway.structure.grammar.patterns import NotRegular
from trunkline.gateway.structure.grammar.quotes import Delimiters, Quotes
from trunkline.gateway.structure.grammar.rules import Repeat, Rule, Rules, Symbol, Symbols, literal
from trunkline.gateway.structure.grammar.terminals import Spelling, Terminal
from trunkline.gateway.structure.grammar.work import located
from trunkline.gateway.structure.schema.model import KINDS, Span, identity
from trunkline.gateway.structure.schema.numbers import Numbers, common_step, number_terminal
from trunkline.gateway.structure.schema.objects import Extra, Notation, Outliner, object_rule
from trunkline.gateway.structure.schema.shapes import Schemas, Shape, Shapes, Unheld, tightest
from trunkline.gateway.structure.schema.strings import Strings

_GAP = r"/( |\n( {0,32}|\t{1,8}))?/"


class Style(Enum):
    INDENTED = "JSON, with line breaks where the model likes"
    ONE_LINE = "JSON on one line"
    PYTHON = "Python literals on one line, or JSON's words"
    DELIMITED = "Gemma's: bare keys, and bare strings between delimiters"


class Values:
    """Call `finish` after `symbol`."""

    def __init__(self, rules: Rules, style: Style, *, ordered: bool) -> None:
        """With `ordered`, an object's required keys come in the order of their declaration."""
        self.rules = rules
        self.shapes = Shapes(rules.work)
        self.outliner = Outliner(self.shapes, rules.work, Unheld())
        self._ordered = ordered
        self._style = style
        self._quotes = _quotes(rules, style)
        self._terminals = self._quotes[0].terminals
        self._known: dict[Schemas, Symbol] = {}
        self._pending: list[tuple[Rule, Schemas, frozenset[str]]] = []
        self._unions: dict[tuple[Symbols, ...], Rule] = {}
        self._scalars: dict[Strings | Numbers, tuple[Terminal, Unheld]] = {}

        gap = rules.terminal(_GAP if style is Style.INDENTED else '" "?')
        inset = f" {gap} " if style is Style.INDENTED else ""
        self._colon = rules.terminal('":" " "?')

        def markup(opening: str, closing: str) -> Markup:
            first = rules.terminal((literal(opening) + inset).strip())
            last = rules.terminal((inset + literal(closing)).strip())
            return Markup([first, last], [first], [rules.terminal(f'"," {gap}')], [last])

        self._brackets = markup("[", "]")
        self.notation = Notation(markup("{", "}"), self._terminals, self._member, self._extra)

    @property
    def unheld(self) -> Unheld:
        return self.outliner.unheld

    def symbol(self, schemas: Schemas) -> Symbol:
        if len(schemas) == 1 and schemas[0].only_refers:  # so that its target is written once
            schemas = (schemas[0].all_of[0],)
        if schemas not in self._known:
            with located(place := _place(schemas)):
                shapes = self.shapes.of(schemas)
                if any(self._nests(shape) for shape in shapes):  # it may come to hold itself
                    self._known[schemas] = rule = self.rules.add()
                    self._pending.append((rule, schemas, KINDS))
                else:
                    outer, self.unheld.place = self.unheld.place, place
                    self._known[schemas] = self.union(self._ways(schemas))
                    self.unheld.place = outer
        return self._known[schemas]

    def root(self, schemas: Schemas) -> Rule:
        """Whoever gives a whole answer `properties` and no `type` means an object."""
        rule = self.rules.add()
        meant = frozenset[str]().union(*(shape.meant for shape in self.shapes.of(schemas)))
        self._pending.append((rule, schemas, meant))
        return rule

    def finish(self) -> None:
        while self._pending:
            rule, schemas, meant = self._pending.pop()
            self.unheld.place = _place(schemas)
            with located(self.unheld.place):
                self.rules.extend(rule, self._ways(schemas, meant))
        self.rules.forked |= self.shapes.forked

    def literals(self, schemas: Schemas, shape: Shape, meant: frozenset[str]) -> list[Any]:
        """The shape's values that are written out one by one."""
        values = shape.values
        if values is None:
            words: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
            values = [word for kind in words if kind in shape.kinds & meant for word in words[kind]]
        return [value for value in values if self.shapes.checker.admit(schemas, value)]

    def kinds(self, shape: Shape, meant: frozenset[str]) -> Iterator[str]:
        """The kinds of the shape's other values."""
        if shape.values is not None:
            return
        meant &= shape.kinds
        rivals = [rival for each in shape.negations for rival in self.shapes.of([each.schema])]
        for kind in ("object", "array", "string", "number" if "number" in meant else "integer"):
            if kind in meant and not any(rival.admits_every(kind) for rival in rivals):
                yield kind

    def of_kind(self, shape: Shape, kind: str) -> Symbol | None:
        if kind == "object":
            return self.union(
                [object_rule(outline, self.notation, self.rules, ordered=self._ordered)]
                for outline in self.outliner.outlines(shape, self._terminals)
            )
        if kind == "string":
            if shape.grammar is None:
                return self._scalar(self.strings(shape))
            inputs = (self._input(shape.grammar, quotes) for quotes in self._quotes)
            return self.union([way] for way in inputs if way is not None)
        self._exclusions(shape, "array" if kind == "array" else "integer")
        if kind == "array":
            return self._array(shape)
        parts = shape.parts
        step = common_step([part.multiple_of for part in parts if part.multiple_of])
        lower = tuple(bound for part in parts for bound in part.lower)
        upper = tuple(bound for part in parts for bound in part.upper)
        return self._scalar(Numbers(kind == "integer", lower, upper, step))

    def constant(self, value: Any) -> Symbol:
        rules, markup = self.rules, self._brackets
        if isinstance(value, str):
            return self._string(value)
        if isinstance(value, dict):
            keys = (self._string(name, key=True) for name in value)
            items = ([self._colon, self.constant(item)] for item in value.values())
            members = list(map(Member, keys, items))
            return rules.defer(Members(self.notation.markup, members, [], []))
        if isinstance(value, list):
            listed = [s for item in value for s in (*markup.separator, self.constant(item))]
            return rules.add([*markup.opening, *listed[1:], *markup.closing])
        spellings = [json.dumps(value)]
        if type(value) in (int, float) and abs(value) < 2**53 and value == int(value):
            spellings.append(str(int(value)))
        elif self._style is Style.PYTHON or (self._style is Style.DELIMITED and value is None):
            spellings.append(repr(value))
        return rules.any_of(map(literal, spellings))

    def union(self, ways: Iterable[Symbols]) -> Symbol:
        """The same symbol for the same alternatives."""
        key = tuple(map(tuple, ways))
        if len(key) == 1 and len(key[0]) == 1:
            return key[0][0]
        if key not in self._unions:
            self._unions[key] = self.rules.add(*key)
        return self._unions[key]

    def strings(self, shape: Shape) -> Strings:
        return Strings.of(shape, self._exclusions(shape, "string"))

    def _exclusions(self, shape: Shape, kind: str) -> frozenset[str]:
        """The strings that the shape's negations list. Any other overlap is not held."""
        excluded: set[str] = set()
        for negated, keyword, checked in shape.negations:
            unheld = self.unheld.defer if checked else self.unheld.add
            for rival in self.shapes.of([negated]):
                values = rival.values
                if kind not in rival.kinds:
                    continue
                if values is None:
                    unheld(keyword)
                elif kind == "string":
                    excluded.update(value for value in values if isinstance(value, str))
                elif any(type(v) in ((list,) if kind == "array" else (int, float)) for v in values):
                    unheld(keyword)
        return frozenset(excluded)

    def _nests(self, shape: Shape) -> bool:
        return shape.values is None and ("object" in shape.kinds or "array" in shape.kinds)

    def _ways(self, schemas: Schemas, meant: frozenset[str] = KINDS) -> list[Symbols]:
        shapes = self.shapes.of(schemas)
        listed = [self.constant(v) for s in shapes for v in self.literals(schemas, s, meant)]
        words = [symbol for symbol in listed if isinstance(symbol, str)]
        ways = [self.of_kind(shape, kind) for shape in shapes for kind in self.kinds(shape, meant)]
        ways += [symbol for symbol in listed if not isinstance(symbol, str)]
        ways += [self.rules.any_of(words)] if words else []
        return [[way] for way in dict.fromkeys(ways) if way is not None]

    def _scalar(self, wanted: Strings | Numbers) -> Terminal:
        if wanted not in self._scalars:
            unheld = Unheld()
            if isinstance(wanted, Strings):
                ways = (q.around(wanted.terminal(q.terminals, unheld)) for q in self._quotes)
                terminal = self._terminals.any_of(*ways)
            else:
                try:
                    terminal = number_terminal(wanted, self.rules)
                except NotRegular:
                    unheld.add("multipleOf")
                    terminal = number_terminal(wanted._replace(step=None), self.rules)
            self._scalars[wanted] = terminal, unheld
        terminal, unheld = self._scalars[wanted]
        self.unheld.include(unheld)
        return terminal

    def _input(self, grammar: InputGrammar, quotes: Quotes) -> Symbol | None:
        body = input_symbol(grammar, quotes.terminals)
        if isinstance(body, Rule):
            return self.rules.add([quotes.mark, body, quotes.mark])
        return quotes.around(body) if body and quotes.terminals.matches_any(body) else None

    def _array(self, shape: Shape) -> Rule:
        rules, parts, markup = self.rules, shape.parts, self._brackets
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
        whole = rules.add(*([markup.empty] if least == 0 else []))
        if most == 0:
            return whole
        if most != 1 and any(part.unique for part in parts):
            values = None if fixed else self.shapes.listed(item(0))
            if values is not None and (rule := self._distinct(values, count)) is not None:
                return rule
            self.unheld.defer("uniqueItems")

        written = min(max(fixed, 1), most or fixed + 1)
        further = rules.add([*markup.separator, self.symbol(item(fixed))])
        room = None if most is None else most - written
        rest: Symbols = [Repeat(further, max(least - written, 0), room), *markup.closing]
        for index in range(written - 1, 0, -1):
            rest = [onward := rules.add([*markup.separator, self.symbol(item(index)), *rest])]
            if index >= least:
                rules.extend(onward, [markup.closing])
        rules.extend(whole, [[*markup.opening, self.symbol(item(0)), *rest]])
        return whole

    def _distinct(self, listed: list[Any], count: Span) -> Rule | None:
        """Some of the values in any order, each at most once."""
        symbols = [self.constant(value) for value in {identity(v): v for v in listed}.values()]
        members = [Member(symbol, ()) for symbol in symbols if isinstance(symbol, str)]
        if len(members) < len(symbols) or len(members) > MAX_TRACKED:
            return None
        return self.rules.defer(Members(self._brackets, [], members, [], 0, *count))

    def _string(self, text: str, *, key: bool = False) -> str:
        if self._terminals.spelling is Spelling.JSON and text.isascii():  # as most are
            return literal(encode_basestring(text))
        return self.rules.any_of(way for q in self._quotes for way in q.constant(text, key=key))

    def _member(self, name: str, schemas: Schemas) -> Member:
        return Member(self._string(name, key=True), [self._colon, self.symbol(schemas)])

    def _extra(self, extra: Extra) -> Member:
        key = self.rules.any_of(filter(None, (quotes.keys(extra.keys) for quotes in self._quotes)))
        return Member(key, [self._colon, self.symbol(extra.schemas)])


def _quotes(rules: Rules, style: Style) -> list[Quotes]:
    if style is Style.PYTHON:
        return [Quotes(rules, Spelling.PYTHON, quote) for quote in "\"'"]
    return [Delimiters(rules) if style is Style.DELIMITED else Quotes(rules, Spelling.JSON)]


def _place(schemas: Schemas) -> str:
    return schemas[0].place if schemas else ""
