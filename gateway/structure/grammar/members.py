"""The members of an object in any order, each at most once.

The rules' parameter holds which have come: a bit for each, or a count of those whose order is set.
"""

from collections import defaultdict
from functools import reduce
from typing import NamedTuple

from trunkline.gateway.structure.grammar.rules import (
    Passing,
    Provided,
    Repeat,
    Rule,
    Rules,
    Symbols,
    Usable,
)

_BITS = 64
MAX_TRACKED = 32  # so many optional members get a bit in any format; further ones may repeat
_MAX_UNORDERED = 48  # required members


class Member(NamedTuple):
    """Where only the markup after a value shows its end, the value's terminal must hold that
    markup. Then `value` ends with the separator, and `last` is the value with the closing."""

    key: str
    value: Symbols
    last: Symbols | None = None


class Markup(NamedTuple):
    empty: Symbols
    opening: Symbols
    separator: Symbols
    closing: Symbols  # not empty, unless every member has its `last`


class Members(NamedTuple):
    markup: Markup
    required: list[Member]
    optional: list[Member]
    repeatable: list[Member]
    ordered: int = 0  # so many of the first required members keep their order
    least: int = 0  # of the members that are not required
    most: int | None = None

    def viable(self, usable: Usable) -> bool:
        if not all(usable(member.value) for member in self.required):
            return False
        if self.most is not None and self.most < self.least:
            return False
        return (
            not self.least
            or any(usable(member.value) for member in self.repeatable)
            or sum(usable(member.value) for member in self.optional) >= self.least
        )

    def alternatives(self, rules: Rules, usable: Usable) -> list[Symbols]:
        optional, repeatable = (
            [member for member in members if self.most != 0 and usable(member.value)]
            for members in (self.optional, self.repeatable)
        )
        markup, required, ordered = self.markup, self.required, self.ordered
        if ordered.bit_length() + len(required) - ordered > _MAX_UNORDERED:
            ordered = len(required)
        result = [] if required or self.least else [markup.empty]
        if optional or repeatable or len(required) > max(ordered, 1):
            usual = self._replace(optional=optional, repeatable=repeatable, ordered=ordered)
            result.append([*markup.opening, Passing(_Picker(usual, rules).rule(), "0")])
        elif required:
            before = [symbol for member in required[:-1] for symbol in _continued(member, markup)]
            result.append([*markup.opening, *before, *_closed(required[-1], markup)])
        return result


class _Picker:
    """The parameter holds the required members, a count of the others, and the optional ones."""

    def __init__(self, members: Members, rules: Rules) -> None:
        self._members, self._rules = members, rules
        required, least, most = len(members.required), members.least, members.most
        if most is not None and not members.repeatable and most >= len(members.optional):
            most = None
        ordered, start = members.ordered, members.ordered.bit_length()
        width = start + required - ordered
        self._ordered = f"[0:{start}]"
        # An increment stops at the field's largest value.
        count_width = min(max(least, most or 0).bit_length(), _BITS - width - 1)
        self._count = f"[{width}:{width + count_width}]" if count_width else None
        self._first_bit = width + count_width
        self._tracked = members.optional[: _BITS - self._first_bit]
        self._free = _grouped(members.optional[len(self._tracked) :], rules) + members.repeatable

        self._room = None if most is None else f"lt({self._count}, {most})"
        all_in = _all(
            ordered and f"eq({self._ordered}, {ordered})",
            width > start and f"is_ones([{start}:{width}])",
        )
        self._done = _all(all_in, least and f"ge({self._count}, {least})")
        tracked = f"[{self._first_bit}:{self._first_bit + len(self._tracked)}]"
        further = _all(self._room, None if self._free else f"not(is_ones({tracked}))")
        if not (self._free or self._tracked):
            self._more: str | None = f"not({all_in})"
        else:
            self._more = f"or(not({all_in}), {further})" if required and further else further
        self._next = rules.add()
        self._tails: dict[tuple[Symbols, Symbols, bool], Rule] = {}

    def rule(self) -> Rule:
        """One more member, and all that follows it."""
        members, rules, markup = self._members, self._rules, self._members.markup
        picks, ordered = [], members.ordered
        for index, member in enumerate(members.required[:ordered]):
            step, condition = f"incr({self._ordered})", f"eq({self._ordered}, {index})"
            picks.append(self._pick(member, step, condition, counts=False))
        for bit, member in enumerate(members.required[ordered:], ordered.bit_length()):
            picks.append(self._pick(member, f"set_bit({bit})", f"bit_clear({bit})", counts=False))
        for bit, member in enumerate(self._tracked, self._first_bit):
            condition = _all(f"bit_clear({bit})", self._room) or ""
            picks.append(self._pick(member, f"set_bit({bit})", condition, counts=True))
        if self._count or not self._free:
            picks += [self._pick(member, "_", self._room, counts=True) for member in self._free]
            rules.extend(self._next, picks)
            return self._next
        # A repeat, since recursion on the right would take quadratic time over a long map.
        run = Repeat(rules.add(*(_continued(member, markup) for member in self._free)), 0, None)
        picks += [_provided(_closed(member, markup), self._done) for member in self._free]
        if not (members.required or self._tracked):
            picks = [_provided(symbols, "is_zeros(_)") for symbols in picks]  # must be named
        rules.extend(self._next, [[run, Passing(rules.add(*picks))]])
        return self._next

    def _pick(self, member: Member, step: str, condition: str | None, *, counts: bool) -> Symbols:
        markup, counts = self._members.markup, counts and self._count is not None
        if member.last is None:
            head, more, last = member.value, markup.separator, markup.closing
        else:
            head, more, last = (), member.value, member.last
        key = tuple(more), tuple(last), counts
        if key not in self._tails:
            onward = _provided([*more, Passing(self._next)], self._more)
            tail = self._rules.add(onward, _provided(last, self._done))
            if counts:  # without a condition llguidance takes the rule for an alias of the other
                counting = Passing(tail, f"incr({self._count})")
                tail = self._rules.add([counting, Provided(f"ge({self._count}, 0)")])
            self._tails[key] = tail
        return _provided([member.key, *head, Passing(self._tails[key], step)], condition)


def _grouped(members: list[Member], rules: Rules) -> list[Member]:
    """Fewer members that match the same, since each alternative slows every mask."""
    keys = defaultdict(list)
    for key, value, last in members:
        # Joined to its value, a key would keep the lexer from ending that key of another object.
        if not rules.forked and last is None and all(isinstance(symbol, str) for symbol in value):
            key, value = " ".join([key, *map(str, value)]), ()
        keys[tuple(value), last and tuple(last)].append(key)
    return [Member(rules.any_of(names), value, last) for (value, last), names in keys.items()]


def _continued(member: Member, markup: Markup) -> Symbols:
    return [member.key, *member.value, *(markup.separator if member.last is None else ())]


def _closed(member: Member, markup: Markup) -> Symbols:
    return [member.key, *([*member.value, *markup.closing] if member.last is None else member.last)]


def _provided(symbols: Symbols, condition: str | None) -> Symbols:
    return [*symbols, Provided(condition)] if condition else symbols


def _all(*conditions: str | int | None) -> str | None:
    given = [str(condition) for condition in conditions if condition]
    return reduce(lambda first, second: f"and({first}, {second})", given) if given else None
