"""Which members an object has."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from trunkline.gateway.structure.grammar.members import MAX_TRACKED, Markup, Member, Members
from trunkline.gateway.structure.grammar.patterns import NotRegular
from trunkline.gateway.structure.grammar.rules import Rule, Rules
from trunkline.gateway.structure.grammar.terminals import Terminal, Terminals
from trunkline.gateway.structure.grammar.work import Work
from trunkline.gateway.structure.schema.checker import searchable
from trunkline.gateway.structure.schema.model import ANY_COUNT, Negation, Schema, Span
from trunkline.gateway.structure.schema.shapes import Schemas, Shape, Shapes, Unheld, tightest
from trunkline.gateway.structure.schema.strings import Strings

_MAX_OUTLINES = 16  # of one shape
_MAX_GROUPS = 16  # of keys, by the patterns that they match


class Extra(NamedTuple):
    """Members that the schema does not name."""

    keys: str  # a terminal for the characters of their keys
    schemas: Schemas


@dataclass
class Outline:
    members: dict[str, Schemas]
    required: frozenset[str]
    ordered: frozenset[str]  # those of the required keys that have a place
    count: Span
    absent: frozenset[str] = frozenset()
    extras: list[Extra] = field(default_factory=list)


class Notation(NamedTuple):
    """How an object is written."""

    markup: Markup
    keys: Terminals
    member: Callable[[str, Schemas], Member]
    extra: Callable[[Extra], Member | None]


def object_rule(outline: Outline, notation: Notation, rules: Rules, *, ordered: bool) -> Rule:
    """With `ordered`, the required members come in the order of their declaration."""
    members = {name: notation.member(name, schemas) for name, schemas in outline.members.items()}
    placed = outline.ordered if ordered else frozenset()
    names = sorted(members, key=lambda name: name not in placed)
    required = [members[name] for name in names if name in outline.required]
    optional = [member for name, member in members.items() if name not in outline.required]
    extras = list(filter(None, map(notation.extra, outline.extras)))
    least, most = outline.count
    others = max(least - len(required), 0), None if most is None else most - len(required)
    return rules.defer(Members(notation.markup, required, optional, extras, len(placed), *others))


class Outliner:
    def __init__(self, shapes: Shapes, work: Work, unheld: Unheld) -> None:
        self._shapes = shapes
        self._work = work
        self.unheld = unheld

    def outlines(self, shape: Shape, keys: Terminals, *, closed: bool = False) -> list[Outline]:
        """Where a schema names properties, others come only if it asks for them. With `closed`,
        an empty `properties` counts as naming them."""
        parts = shape.parts
        declared = [name for part in parts for name in part.properties or ()]
        required = [name for part in parts for name in part.required]
        members = {name: self._schemas(shape, name) for name in dict.fromkeys(declared + required)}
        count = tightest(part.property_count for part in parts)
        named = bool(declared) or (closed and any(part.properties is not None for part in parts))
        invited = any(part.additional or part.patterned for part in parts)
        shut = any(p.additional and not p.additional.kinds and not p.patterned for p in parts)
        is_open = not shut and (invited or not named or count.least > len(members))

        self._work.spend(len(parts) * len(shape.branches))
        outlines = [Outline(members, frozenset(required), shape.ordered, count)]
        for negation in shape.negations:
            for rival in self._shapes.of([negation.schema]):
                ways = [self._unlike(o, shape, rival, negation, is_open) for o in outlines]
                if None in ways or sum(len(way or ()) for way in ways) > _MAX_OUTLINES:
                    self.unheld.defer(negation.keyword)
                else:
                    outlines = [outline for way in ways for outline in way or ()]
        self._shapes.forked |= len(outlines) > 1
        for outline in outlines:
            if is_open:
                outline.extras = self._extras(shape, outline.absent.union(outline.members), keys)
            # A grammar cannot keep two such keys apart, and equal ones count once.
            repeats = outline.extras or len(outline.members) > MAX_TRACKED
            if repeats and count.least > len(outline.required) + 1:
                self.unheld.add("minProperties")
        return outlines

    def _schemas(self, shape: Shape, name: str) -> Schemas:
        checker = self._shapes.checker
        self._work.spend(2 * len(shape.parts))
        schemas: list[Schema] = []
        for part in shape.parts:
            if part.names and not checker.admit([part.names], name):
                return (Schema(kinds=frozenset()),)
            schemas += checker.applying(part, name)
        return tuple(schemas)

    def _unlike(
        self, outline: Outline, shape: Shape, rival: Shape, negation: Negation, is_open: bool
    ) -> list[Outline] | None:
        """The outline's objects that do not have the rival shape: those that lack a key which it
        needs, and those with a value that it does not admit. None if that is not all of them."""
        members, values = outline.members, rival.values
        if "object" not in rival.kinds or not any(isinstance(v, dict) for v in values or [{}]):
            return [outline]
        needs = dict.fromkeys(name for part in rival.parts for name in part.required)
        self._work.spend(len(needs) + len(members))
        if any(name in outline.absent or not (is_open or name in members) for name in needs):
            return [outline]
        if is_open:
            spoken = [*needs, *(name for part in rival.parts for name in part.properties or ())]
            others = (name for name in spoken if name not in members and name not in outline.absent)
            members = members | {name: self._schemas(shape, name) for name in others}
        theirs = {}
        for name, own in members.items():
            if schemas := tuple(s for s in self._schemas(rival, name) if s not in own):
                theirs[name] = schemas
                present = name in outline.required or name in needs
                if present and self._shapes.disjoint(own, schemas):
                    return [outline]
        counted = any(part.property_count != ANY_COUNT for part in rival.parts)
        of_others = is_open and any(p.additional or p.patterned or p.names for p in rival.parts)
        if values is not None or rival.negations or counted or of_others:
            return None
        if len(theirs) > 1 and any(self._may_nest(members[name]) for name in theirs):
            return None  # each negation would be multiplied out again further in

        ways = []
        for name in (name for name in needs if name not in outline.required):
            rest = {key: own for key, own in outline.members.items() if key != name}
            ways.append(replace(outline, members=rest, absent=outline.absent | {name}))
        checked = negation.checked or bool(ways)
        for name, schemas in theirs.items():
            breaking = Schema(
                none_of=[Negation(Schema(all_of=[*schemas]), negation.keyword, checked)]
            )
            changed = outline.members | {name: (*members[name], breaking)}
            ways.append(replace(outline, members=changed, required=outline.required | {name}))
        self._work.spend(len(ways) * (5 + len(members)))
        return ways

    def _may_nest(self, schemas: Schemas) -> bool:
        shapes = self._shapes.of(schemas)
        return any(shape.values is None and "object" in shape.meant for shape in shapes)

    def _extras(self, shape: Shape, taken: frozenset[str], keys: Terminals) -> list[Extra]:
        parts = shape.parts
        patterns = list(dict.fromkeys(text for part in parts for text in part.patterned))
        if not patterns and any(part.additional and not part.additional.kinds for part in parts):
            return []
        keys = keys.exact if patterns else keys
        named = self._keys(tuple(part.names for part in parts if part.names), taken, keys)
        if not patterns:
            schemas = tuple(part.additional for part in parts if part.additional)
            return [Extra(named, schemas)] if named else []
        given = [part.additional for part in parts if part.additional]
        invited = bool(given) and all(schema.kinds for schema in given)
        try:
            return self._by_patterns(shape, patterns, named, keys, others=invited)
        except NotRegular:
            for pattern in patterns:
                searchable(pattern)  # the finished answer will be checked with it
            self.unheld.add("patternProperties")
            return [Extra(named, ())] if named else []

    def _by_patterns(
        self, shape: Shape, patterns: list[str], named: Terminal, keys: Terminals, *, others: bool
    ) -> list[Extra]:
        """A key obeys the schemas of all the patterns that it matches."""
        groups: list[tuple[Terminal, list[str]]] = [(named, [])]
        for pattern in patterns:
            inside, outside = keys.pattern(pattern), keys.unmatched(pattern)
            split = [(keys.all_of(group, inside), [*matched, pattern]) for group, matched in groups]
            for group, matched in groups:
                if matched or others or pattern != patterns[-1]:
                    split.append((keys.all_of(group, outside), matched))
            groups = [
                (group, matched) for group, matched in split if group and keys.matches_any(group)
            ]
            if len(groups) > _MAX_GROUPS:
                raise NotRegular("many patterns")
        extras = []
        for group, matched in groups:
            schemas: list[Schema | None] = []
            for part in shape.parts:
                found = [part.patterned[text] for text in matched if text in part.patterned]
                schemas += found or [part.additional]
            if group:
                extras.append(Extra(group, tuple(filter(None, schemas))))
        return extras

    def _keys(self, names: Schemas, taken: frozenset[str], keys: Terminals) -> Terminal:
        unheld = Unheld()
        ways: list[Terminal] = []
        for shape in self._shapes.of(names):
            if (values := shape.values) is not None:
                words = (v for v in values if isinstance(v, str) and v not in taken)
                ways += [keys.text(w) for w in words if self._shapes.checker.admit(names, w)]
            elif "string" in shape.kinds:
                ways.append(Strings.of(shape, taken).terminal(keys, unheld))
                if shape.negations:
                    unheld.add("not")
        if unheld.places:
            self.unheld.add("propertyNames")
        return keys.any_of(*ways)
