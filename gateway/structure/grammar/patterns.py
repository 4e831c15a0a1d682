"""Regular expressions as automata and as rules.

ECMAScript and Python differ on `\\d`, `\\w` and `\\s` beyond ASCII. What is generated here matches
under both.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise, takewhile
from re import _parser  # type: ignore[attr-defined]
from typing import Any, Literal, NamedTuple

from gateway.structure.grammar.automata import (
    Automaton,
    Move,
    TooManyStates,
    as_rule,
    explore,
    intersection,
    opposite,
)
from gateway.structure.grammar.chars import LAST, Chars, chars_of, complement, merged
from gateway.structure.grammar.rules import Repeat, Rule, Rules, Symbol, counted, one_of
from gateway.structure.grammar.work import GrammarError, Work

MAX_PATTERN_LENGTH = 16384
_MAX_POSITIONS = 8192
_MAX_LOOKING_STATES = 48  # they multiply, and most admit nearly every token
_UNICODE_CLASS = re.compile(r"(?<!\\)((?:\\\\)*)\\[pP]\{[\w=]+\}")
_NAMED_GROUP = re.compile(r"(?<!\\)\(\?<(?=[A-Za-z_])")

_DIGITS = ((0x30, 0x39),)
_WORD = (*_DIGITS, (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A))
_SPACES = chars_of(" \t\n\r\f\v")
_OTHER_SPACES = (
    (0x1C, 0x1F),
    (0x2000, 0x200A),
    *chars_of("\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"),
)
_CATEGORIES = {  # what every dialect puts in a class, and what some dialect may
    "DIGIT": (_DIGITS, (*_DIGITS, (0x660, LAST))),
    "WORD": (_WORD, (*_WORD, (0xAA, LAST))),
    "SPACE": (_SPACES, merged(_SPACES + _OTHER_SPACES)),
}


class NotRegular(Exception):
    """The pattern is well formed, but uses what no automaton here can follow."""


class _Set(NamedTuple):
    chars: Chars


class _Either(NamedTuple):
    branches: list[list["_Node"]]


class _Loop(NamedTuple):
    body: list["_Node"]
    least: int
    most: int | None


_Node = _Set | _Either | _Loop | Literal["^", "$"]


def pattern_automaton(pattern: str, work: Work, *, whole: bool = False) -> Automaton:
    """The texts that hold a match, or with `whole` those that are one."""
    tree, flags = _parse(pattern, work)
    # Look-aheads right after `^`, as Zod and Pydantic write them, are further patterns to obey.
    anchored = bool(tree) and tree[0] == (_parser.AT, _parser.AT_BEGINNING)
    looks = list(takewhile(_looks_ahead, tree[1:])) if anchored else []
    del tree[1 : 1 + len(looks)]
    result = _Positions(_nodes(tree, flags), whole, work).automaton()
    for operator, (_, inner) in looks:
        forbidden = operator.name == "ASSERT_NOT"
        found = _Positions(["^", *_nodes(inner, flags, forbidden)], False, work).automaton()
        result = intersection(result, opposite(found, work) if forbidden else found, work)
        if len(result.moves) > _MAX_LOOKING_STATES:
            raise TooManyStates
    return result


def pattern_rule(pattern: str, rules: Rules) -> Rule:
    """The texts that match as a whole."""
    try:
        return as_rule(pattern_automaton(pattern, rules.work, whole=True), rules)
    except TooManyStates:
        nodes = _nodes(*_parse(pattern, rules.work))
        first, last = nodes[:1] == ["^"], nodes[-1:] == ["$"]
        return rules.add([_symbol(node, rules) for node in nodes[first : len(nodes) - last]])


def parsed(pattern: str) -> Any:
    """Python's own syntax tree, in which a `\\p{...}` stands as `\\w`."""
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise GrammarError(f"has a `pattern` of more than {MAX_PATTERN_LENGTH:,} characters")
    try:
        return _parser.parse(_NAMED_GROUP.sub("(?P<", _UNICODE_CLASS.sub(r"\1\\w", pattern)))
    except (re.error, OverflowError, ValueError) as error:
        raise GrammarError(f"has a `pattern` that is no regular expression: {error}") from None


def _parse(pattern: str, work: Work) -> tuple[list[tuple[Any, Any]], int]:
    work.spend(4 * len(pattern))
    tree = parsed(pattern)
    if _UNICODE_CLASS.search(pattern):
        raise NotRegular("Unicode properties")
    return list(tree), tree.state.flags


def _looks_ahead(item: tuple[Any, Any]) -> bool:
    operator, value = item
    return operator.name in ("ASSERT", "ASSERT_NOT") and value[0] > 0


def _nodes(tree: Iterable[tuple[Any, Any]], flags: int, wide: bool = False) -> list[_Node]:
    """What every dialect matches, or with `wide` what any may."""
    if flags & re.MULTILINE:
        raise NotRegular("the multi-line flag")
    nodes: list[_Node] = []
    for operator, value in tree:
        match operator.name:
            case "LITERAL":
                nodes.append(_class([(operator, value)], flags, wide))
            case "NOT_LITERAL":
                nodes.append(
                    _class([(_parser.NEGATE, None), (_parser.LITERAL, value)], flags, wide)
                )
            case "IN":
                nodes.append(_class(value, flags, wide))
            case "ANY":
                breaks = "" if flags & re.DOTALL else "\n" if wide else "\n\r"
                nodes.append(_Set(complement(chars_of(breaks))))
            case "BRANCH":
                nodes.append(_Either([_nodes(branch, flags, wide) for branch in value[1]]))
            case "SUBPATTERN":
                nodes += _nodes(value[3], (flags | value[1]) & ~value[2], wide)
            case "MAX_REPEAT" | "MIN_REPEAT":
                most = None if value[1] == _parser.MAXREPEAT else value[1]
                nodes.append(_Loop(_nodes(value[2], flags, wide), value[0], most))
            case "AT" if wide and value.name == "AT_END":  # Python's also precedes a last break
                nodes += [_Loop([_Set(chars_of("\n"))], 0, 1), "$"]
            case "AT" if "BOUNDARY" not in value.name:
                nodes.append("^" if "BEGINNING" in value.name else "$")
            case _:
                raise NotRegular("a look-around, back-reference, word boundary or atomic group")
    return nodes


def _class(items: list[tuple[Any, Any]], flags: int, wide: bool) -> _Set:
    negated = items[0][0].name == "NEGATE"
    ranges: list[tuple[int, int]] = []
    for operator, value in items[negated:]:
        if operator.name == "CATEGORY":
            inverse = "_NOT_" in value.name
            chars = _CATEGORIES[value.name.rpartition("_")[2]][inverse ^ negated ^ wide]
            ranges += complement(chars) if inverse else chars
        else:
            ranges.append(value if operator.name == "RANGE" else (value, value))
    if flags & re.IGNORECASE:
        if negated or wide:
            raise NotRegular("a negated class that ignores case")
        for start, shift in ((0x41, 0x20), (0x61, -0x20)):
            letters = [(max(low, start), min(high, start + 25)) for low, high in ranges]
            ranges += [(low + shift, high + shift) for low, high in letters if low <= high]
    return _Set(complement(merged(ranges)) if negated else merged(ranges))


def _symbol(node: _Node, rules: Rules) -> Symbol:
    match node:
        case _Set(chars):
            return one_of(chars) if chars else rules.add()
        case _Either(branches):
            return rules.add(*([_symbol(part, rules) for part in branch] for branch in branches))
        case _Loop([_Set(chars)], least, most) if chars:
            return counted(one_of(chars), least, most)
        case _Loop(body, least, most):
            return Repeat(_rule(body, rules), least, most)
    raise NotRegular("an anchor inside a pattern this large")


def _rule(nodes: list[_Node], rules: Rules) -> Rule:
    return rules.add([_symbol(node, rules) for node in nodes])


class _Positions:
    """A nondeterministic automaton. Position 0 is the end of a match."""

    def __init__(self, nodes: list[_Node], whole: bool, work: Work) -> None:
        self._work = work
        self._whole = whole
        # What each position consumes or asserts, if anything, and where it goes on.
        self._tests: list[Chars | str | None] = [None if whole else ((0, LAST),)]
        self._next: list[list[int]] = [[] if whole else [0]]
        self._start = self._sequence(nodes, 0)
        if not whole:
            self._start = self._node(_Loop([_Set(((0, LAST),))], 0, None), self._start)

    def automaton(self) -> Automaton:
        start = self._closure([self._start], "^")
        return explore(start, self._moves, lambda state: 0 in self._closure(state, "$"), self._work)

    def _add(self, test: Chars | str | None, following: list[int]) -> int:
        self._work.spend(2)
        if len(self._tests) > _MAX_POSITIONS:
            raise TooManyStates
        self._tests.append(test)
        self._next.append(following)
        return len(self._tests) - 1

    def _sequence(self, nodes: list[_Node], then: int) -> int:
        for node in reversed(nodes):
            then = self._node(node, then)
        return then

    def _node(self, node: _Node, then: int) -> int:
        match node:
            case _Set(chars):
                return self._add(chars, [then])
            case _Either(branches):
                return self._add(None, [self._sequence(branch, then) for branch in branches])
            case _Loop(body, least, most):
                start = then
                if most is None:
                    start = self._add(None, [then])
                    self._next[start].append(self._sequence(body, start))
                for _ in range(least, most or 0):
                    start = self._add(None, [then, self._sequence(body, start)])
                for _ in range(least):
                    start = self._add(None, [self._sequence(body, start)])
                return start
            case _:
                return self._add(node, [then])

    def _closure(self, positions: Iterable[int], anchor: str | None = None) -> frozenset[int]:
        pending = list(positions)
        found = set(pending)
        for position in pending:
            if self._tests[position] in (None, anchor):
                pending += (new := [p for p in self._next[position] if p not in found])
                found.update(new)
        self._work.spend(len(pending))
        if 0 in found and not self._whole:  # once there is a match, nothing else matters
            return frozenset([0])
        return frozenset(p for p in found if p == 0 or self._tests[p] not in (None, "^"))

    def _moves(self, state: frozenset[int]) -> Iterator[Move[frozenset[int]]]:
        ranges = [
            (low, high, self._next[position][0])
            for position in state
            if isinstance(chars := self._tests[position], tuple)
            for low, high in chars
        ]
        borders = sorted({border for low, high, _ in ranges for border in (low, high + 1)})
        self._work.spend(len(borders) * len(ranges) // 8)
        for start, end in pairwise(borders):
            if targets := {to for low, high, to in ranges if low <= start <= high}:
                yield start, end - 1, self._closure(targets)
