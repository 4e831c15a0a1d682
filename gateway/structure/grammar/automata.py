"""Deterministic automata over characters.

They can be intersected, which grammars cannot, and xgrammar needs few microseconds for the mask of
a state, where a counted repeat can take it seconds.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from gateway.structure.grammar.chars import LAST, Chars, chars_of, complement, merged
from gateway.structure.grammar.rules import Rule, Rules, Symbols, one_of
from gateway.structure.grammar.work import Work

MAX_STATES = 400  # a state that admits most tokens takes about 25 ms to compile

State = TypeVar("State", bound=Hashable)
Move = tuple[int, int, State]  # a range of code points, and where it leads


class TooManyStates(Exception):
    pass


class Automaton(NamedTuple):
    """Starts in state 0."""

    moves: list[list[Move[int]]]
    final: list[bool]

    @property
    def empty(self) -> bool:
        return not any(self.final)


def explore(
    start: State,
    moves: Callable[[State], Iterable[Move[State]]],
    is_final: Callable[[State], bool],
    work: Work,
    limit: int = MAX_STATES,
) -> Automaton:
    """Number the states that `start` leads to. One state's moves must not overlap."""
    numbers = {start: 0}
    states = [start]
    table: list[list[Move[int]]] = []
    for state in states:
        row = []
        for low, high, target in moves(state):
            if target not in numbers:
                numbers[target] = len(states)
                states.append(target)
            row.append((low, high, numbers[target]))
        work.spend(2 + 2 * len(row))
        if len(states) > limit:
            raise TooManyStates
        table.append(row)
    return _reduced(table, [is_final(state) for state in states])


def any_text(chars: Chars = ((0, LAST),)) -> Automaton:
    return Automaton([[(low, high, 0) for low, high in chars]], [True])


def intersection(first: Automaton, second: Automaton, work: Work) -> Automaton:
    def moves(state: tuple[int, int]) -> Iterator[Move[tuple[int, int]]]:
        work.spend(len(first.moves[state[0]]) * len(second.moves[state[1]]) // 4)
        for a_low, a_high, a in first.moves[state[0]]:
            for b_low, b_high, b in second.moves[state[1]]:
                if a_low <= b_high and b_low <= a_high:
                    yield max(a_low, b_low), min(a_high, b_high), (a, b)

    return explore((0, 0), moves, lambda s: first.final[s[0]] and second.final[s[1]], work)


def with_length(automaton: Automaton, least: int, most: int | None, work: Work) -> Automaton:
    def moves(state: tuple[int, int]) -> list[Move[tuple[int, int]]]:
        inner, count = state
        if count == most:
            return []
        count = min(count + 1, least) if most is None else count + 1
        return [(low, high, (target, count)) for low, high, target in automaton.moves[inner]]

    return explore((0, 0), moves, lambda s: automaton.final[s[0]] and s[1] >= least, work)


def opposite(automaton: Automaton, work: Work) -> Automaton:
    def moves(state: int | None) -> list[Move[int | None]]:
        known = [] if state is None else automaton.moves[state]
        others = complement(merged((low, high) for low, high, _ in known))
        return [*known, *((low, high, None) for low, high in others)]

    start: int | None = 0
    return explore(start, moves, lambda s: s is None or not automaton.final[s], work)


def overrun(automaton: Automaton, most: int, work: Work) -> int | None:
    """How many more characters a text can take before it first may end. None if over `most`."""
    unfinished = {state for state, final in enumerate(automaton.final) if not final}
    for count in range(most + 1):
        if not unfinished:
            return count
        targets = [target for state in unfinished for _, _, target in automaton.moves[state]]
        work.spend(len(targets) // 8)
        unfinished = {target for target in targets if not automaton.final[target]}
    return None


def other_than(words: Collection[str], work: Work, depth: int | None = None) -> Automaton:
    """Every text but `words`. With `depth`, also none that shares that long a start with one."""
    following: defaultdict[str, set[str]] = defaultdict(set)
    for word in words:
        work.spend(len(word[:depth]))
        for end, character in enumerate(word[:depth]):
            following[word[:end]].add(character)

    def moves(start: str | None) -> list[Move[str | None]]:
        if start is None:  # the text has left every word
            return [(0, LAST, None)]
        if len(start) == depth:
            return []
        known = sorted(following[start])
        others = complement(chars_of("".join(known)))
        return [(ord(c), ord(c), start + c) for c in known] + [(a, b, None) for a, b in others]

    empty: str | None = ""
    return explore(empty, moves, lambda s: s is None or (s not in words and len(s) != depth), work)


def as_rule(
    automaton: Automaton,
    rules: Rules,
    spell: Callable[[Chars], Iterable[str]] = lambda chars: [one_of(chars)],
    end: Symbols = (),
    follow: str = "",
) -> Rule:
    """One rule for each state. `spell` gives the terminals that stand for some characters."""
    states = [rules.add(follow=follow) for _ in automaton.moves]
    for rule, moves, final in zip(states, *automaton, strict=True):
        ranges = defaultdict(list)
        for low, high, target in moves:
            ranges[target].append((low, high))
        for target, chars in ranges.items():
            rules.work.spend(10)
            rules.extend(rule, ([terminal, states[target]] for terminal in spell(merged(chars))))
        if final:
            rules.extend(rule, [end])
    return states[0]


def _reduced(table: list[list[Move[int]]], final: list[bool]) -> Automaton:
    """Drop the states from which no end can be reached, and merge those that plainly are alike."""
    sources = defaultdict(set)
    for state, row in enumerate(table):
        for _, _, target in row:
            sources[target].add(state)
    alive = [state for state, ends in enumerate(final) if ends]
    for state in alive:
        alive += sources.pop(state, ())
    same = {state: state for state in sorted(set(alive), reverse=True)}
    seen: dict[Hashable, int] = {}
    for state in same:
        row = [(low, high, same[to]) for low, high, to in table[state] if to in same]
        same[state] = seen.setdefault((final[state], *row), state) if state else 0
    kept = sorted({0, *same.values()})
    numbers = {state: number for number, state in enumerate(kept)}
    moves = [[(a, b, numbers[same[to]]) for a, b, to in table[s] if to in same] for s in kept]
    return Automaton(moves, [final[state] for state in kept])
