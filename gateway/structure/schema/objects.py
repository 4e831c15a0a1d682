"""Which members an object has, and the rules that write them one after another."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.structure.grammar.automata import Automaton, TooManyStates, intersection, other_than
from gateway.structure.grammar.rules import Rule, Rules, Symbols
from gateway.structure.grammar.work import Work
from gateway.structure.schema.model import Negation, Schema, Span
from gateway.structure.schema.shapes import Schemas, Shape, Shapes, tightest
from gateway.structure.schema.strings import Strings

_DISTINCT_START = 3  # an extra key differs from the declared ones within this many characters


class Extra(NamedTuple):
    """Members that the schema does not name."""

    keys: Automaton | None  # None admits any
    schemas: Schemas


@dataclass
class Outline:
    """Members come in the order of their declaration, and extra ones last."""

    members: dict[str, Schemas]
    required: set[str]
    count: Span
    absent: set[str] = field(default_factory=set)
    extras: list[Extra] = field(default_factory=list)


class Notation(NamedTuple):
    """How an object is written."""

    empty: Symbols
    opening: Symbols
    separator: Symbols
    closing: Symbols
    member: Callable[[str, Schemas], Symbols]
    extra: Callable[[Extra], Symbols]


class Outliner:
    def __init__(self, shapes: Shapes, work: Work, unheld: set[str]) -> None:
        self._shapes = shapes
        self._work = work
        self._unheld = unheld

    def outline(self, shape: Shape, *, closed: bool = False) -> Outline:
        """Where a schema names properties, others come only if it asks for them. With `closed`,
        an empty `properties` counts as naming them."""
        parts = shape.parts
        declared = [name for part in parts for name in part.properties or ()]
        required = [name for part in parts for name in part.required]
        members = {name: self._schemas(shape, name) for name in dict.fromkeys(declared + required)}
        outline = Outline(members, set(required), tightest(part.property_count for part in parts))
        for negated, keyword in shape.negations:
            if not all(self._repel(outline, s, keyword) for s in self._shapes.of([negated])):
                self._unheld.add(keyword)

        named = bool(declared) or (closed and any(part.properties is not None for part in parts))
        invited = any(part.additional or part.patterned for part in parts)
        if invited or not named or outline.count.least > len(outline.members):
            outline.extras = self._extras(shape, {*outline.members, *outline.absent})
        # A grammar cannot keep two extra keys apart, and equal ones count once.
        if outline.extras and outline.count.least > len(outline.required) + 1:
            self._unheld.add("minProperties")
        return outline

    def _schemas(self, shape: Shape, name: str) -> Schemas:
        checker = self._shapes.checker
        self._work.spend(2 * len(shape.parts))
        if not checker.admit((part.names for part in shape.parts if part.names), name):
            return (Schema(kinds=frozenset()),)
        return tuple(schema for part in shape.parts for schema in checker.applying(part, name))

    def _repel(self, outline: Outline, rival: Shape, keyword: str) -> bool:
        """Narrow the outline, if need be, so that none of its objects has the rival shape."""
        members, values = outline.members, rival.values
        if "object" not in rival.kinds:
            return True
        if values is not None and not any(isinstance(value, dict) for value in values):
            return True
        needs = [name for part in rival.parts for name in part.required]
        self._work.spend(len(needs) + len(members))
        if foreign := [name for name in needs if name not in members]:
            outline.absent.add(foreign[0])
            return True
        theirs = {name: schemas for name in members if (schemas := self._schemas(rival, name))}
        for name, schemas in theirs.items():
            present = name in outline.required or name in needs
            if present and self._shapes.disjoint(members[name], schemas):
                return True
        optional = [name for name in needs if name not in outline.required]
        if len(theirs) == 1:
            [(name, schemas)] = theirs.items()
            if not optional or self._shapes.listed(schemas) is not None:
                members[name] += (Schema(none_of=[Negation(Schema(all_of=[*schemas]), keyword)]),)
                if name not in needs:
                    outline.required.add(name)
                return True
        if optional:
            del members[optional[0]]
            outline.absent.add(optional[0])
        return bool(optional)

    def _extras(self, shape: Shape, taken: set[str]) -> list[Extra]:
        parts = shape.parts
        patterns = list(dict.fromkeys(text for part in parts for text in part.patterned))
        if len(patterns) > 1:  # a key may match several
            self._unheld.add("patternProperties")
        extras = []
        for pattern in patterns or [""]:
            applying = (part.patterned.get(pattern, part.additional) for part in parts)
            schemas = tuple(schema for schema in applying if schema)
            if all(schema.kinds for schema in schemas):
                names = [Schema(kinds=frozenset(["string"]), pattern=pattern or None)]
                names += [part.names for part in parts if part.names]
                for keys in self._keys(tuple(names), taken):
                    extras.append(Extra(keys, schemas))
        return extras

    def _keys(self, names: Schemas, taken: set[str]) -> list[Automaton | None]:
        unheld: set[str] = set()
        automata: list[Automaton | None] = []
        for shape in self._shapes.of(names):
            if (values := shape.values) is not None:
                words = [v for v in values if self._shapes.checker.admit(names, v)]
                automata += [_exactly(word) for word in words if word not in taken]
                continue
            unheld.update(keyword for _, keyword in shape.negations)
            keys, strings = None, Strings.of(shape)
            try:
                if taken:
                    keys = other_than(taken, self._work, _DISTINCT_START)
                if strings != Strings():
                    wanted = strings.whole_automaton(self._work, unheld)
                    keys = intersection(keys, wanted, self._work) if keys else wanted
            except TooManyStates:
                self._unheld.add("propertyNames" if len(names) > 1 else "additionalProperties")
            automata.append(keys)
        if unheld:
            self._unheld.add("propertyNames" if len(names) > 1 else "patternProperties")
        return automata


def object_rule(outline: Outline, notation: Notation, rules: Rules) -> Rule:
    members = [notation.member(name, schemas) for name, schemas in outline.members.items()]
    optional = [name not in outline.required for name in outline.members]
    extras = [notation.extra(extra) for extra in outline.extras]
    end, count = len(members), outline.count
    last_required = max((k for k in range(end) if not optional[k]), default=-1)
    counts_to = count.least if count.most is None else count.most

    # Each rule writes one member from `index` on, with `written` members before it, and the rest.
    picks: dict[tuple[int, int], Rule] = {}
    pending: list[tuple[int, int]] = []

    def pick(index: int, written: int) -> Rule:
        key = index, min(written, counts_to)
        if key not in picks:
            picks[key] = rules.add()
            pending.append(key)
        return picks[key]

    def rest(index: int, written: int) -> Rule:
        rule = rules.add([*notation.separator, pick(index, written)])
        if index > last_required and written >= count.least:
            rules.extend(rule, [notation.closing])
        return rule

    whole = rules.add([*notation.opening, pick(0, 0)])
    if last_required < 0 and count.least == 0:
        rules.extend(whole, [notation.empty])
    for index, written in pending:
        if written == count.most:
            continue
        alternatives: list[Symbols]
        if index == end:
            after = rest(end, written + 1) if extras else rules.add()
            alternatives = [[*extra, after] for extra in extras]
        else:
            alternatives = [[*members[index], rest(index + 1, written + 1)]]
            if optional[index]:
                alternatives.append([pick(index + 1, written)])
        rules.extend(picks[index, written], alternatives)
    return whole


def _exactly(word: str) -> Automaton:
    moves = [[(ord(character), ord(character), k + 1)] for k, character in enumerate(word)]
    return Automaton([*moves, []], [False] * len(word) + [True])
