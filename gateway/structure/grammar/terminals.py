"""Writes regular expressions as terminals, with their characters bare or as in a quoted string."""

import time
from collections.abc import Callable
from enum import Enum, auto
from functools import cache, lru_cache, partial
from json.encoder import encode_basestring
from string import hexdigits

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from trunkline.gateway.structure.grammar.chars import (
    EVERY,
    LAST,
    Chars,
    chars_of,
    class_regex,
    common,
    has,
    merged,
    numerals,
    without,
)
from trunkline.gateway.structure.grammar.patterns import (
    Ahead,
    Class,
    Dialect,
    Either,
    Loop,
    Node,
    Nodes,
    NotRegular,
    read_pattern,
    word_chars,
)
from trunkline.gateway.structure.grammar.rules import EMPTY, Rules, counted, literal

_SHORT_ESCAPES = {"\\": r"\\", "\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_ASTRAL = ((0x10000, LAST),)
_PAIR = r"u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_MAX_ESCAPED_RANGES = 16
_MAX_UNROLLED = 8
_MAX_OPTIONAL = 500  # parts of one terminal, whose cost the fuel does not cover
_FUEL = 100_000  # some milliseconds
_PROBED_BYTES, _USUAL_BYTES = 4, [*range(ord("a"), 127), *range(ord(" "), ord("a"))]

Terminal = str | None  # None matches nothing


class Spelling(Enum):
    BARE = auto()
    CANONICAL = auto()  # as `json.dumps` writes it. Only with one way to spell can `~` be used
    JSON = auto()
    PYTHON = auto()  # which knows neither `\/` nor pairs of surrogates, but `\x` and `\'`


class _Before(Enum):
    """What precedes a place in the text."""

    NOTHING = auto()
    WORD = auto()
    OTHER = auto()


_Rest = Callable[[_Before], Terminal]  # all of the text from such a place on


class Terminals:
    def __init__(self, rules: Rules, spelling: Spelling, quote: str = '"') -> None:
        self.rules = rules
        self.spelling = spelling
        self.quote = quote

    @property
    def exact(self) -> "Terminals":
        """With one spelling for each text."""
        bare = self.spelling is Spelling.BARE
        return self if bare else Terminals(self.rules, Spelling.CANONICAL, self.quote)

    def text(self, text: str) -> str:
        return literal(self.spell(text))

    def spell(self, text: str) -> str:
        if self.spelling is Spelling.BARE:
            return text
        spelled = encode_basestring(text)[1:-1]
        return spelled if self.quote == '"' else spelled.replace('\\"', '"').replace("'", "\\'")

    def of_length(self, least: int = 0, most: int | None = None, chars: Chars = EVERY) -> str:
        return self.rules.terminal(counted(self._character(chars), least, most))

    def pattern(self, pattern: str, *, whole: bool = False) -> Terminal:
        """The texts that hold a match in both dialects, or with `whole` those that are one."""
        nodes = read_pattern(pattern, self.rules.work)
        if not _holds(nodes, _negates):
            return _Assertions(self, None).text(nodes, whole)
        # Under a negation the narrower class admits more, so each dialect is written on its own.
        return self.all_of(*(self.in_dialect(pattern, each, whole=whole) for each in Dialect.BOTH))

    def unmatched(self, pattern: str) -> Terminal:
        """The texts that hold a match in neither dialect."""
        matched = self.any_of(*(self.in_dialect(pattern, each) for each in Dialect.BOTH))
        return self.all_of(self.exact.of_length(), *([f"~{matched}"] if matched else []))

    def sequence(self, nodes: Nodes) -> Terminal:
        """Of nodes without assertions."""
        self.rules.work.spend(2 * len(nodes))
        parts: list[Terminal] = []
        letters = ""
        for node in nodes:
            if isinstance(node, Class) and len(c := node.chars) == 1 and c[0][0] == c[0][1] < 0x80:
                letters += chr(c[0][0])
            else:
                parts += self.text(letters), self._node(node)
                letters = ""
        return self.joined(*parts, self.text(letters))

    def joined(self, *parts: Terminal) -> Terminal:
        if None in parts:
            return None
        return self.rules.terminal(" ".join(p for p in parts if p and p != EMPTY) or EMPTY)

    def any_of(self, *parts: Terminal) -> Terminal:
        return self.rules.any_of(filter(None, parts)) if any(parts) else None

    def all_of(self, *parts: Terminal) -> Terminal:
        distinct = dict.fromkeys(filter(None, parts))
        if len(distinct) > 1 and not any(part[0] == "~" for part in distinct):
            distinct.pop(self.of_length(), None)  # it adds nothing, and `&` is slow
        return None if None in parts else self.rules.terminal(" & ".join(distinct))

    def matches_any(self, terminal: str) -> bool:
        """Raises `NotRegular` if llguidance cannot soon tell, as it must for every mask."""
        grammar = self.rules.write_terminal(terminal)
        if " & " not in grammar:
            return True
        if grammar.count("{0,") > _MAX_OPTIONAL:
            raise NotRegular("too many conditions at once")
        limits = LLParserLimits(
            initial_lexer_fuel=_FUEL,
            step_lexer_fuel=_FUEL,
            precompute_large_lexemes=False,
            verbose_errors=False,
        )
        started = time.thread_time()
        matcher = LLMatcher(_bytes(), grammar, log_level=0, limits=limits)
        failed = matcher.is_error()
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        matches = not matcher.is_error()
        for _ in range(_PROBED_BYTES):  # an anchored start is cheap, and hides what follows it
            if byte := next((each for each in _USUAL_BYTES if allowed >> each & 1), None):
                matcher.consume_token(byte)
                allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        self.rules.work.spend(round((time.thread_time() - started) * 1e6))
        if failed or matcher.get_error().startswith("lexer error"):
            raise NotRegular("too many conditions at once")
        return matches

    def in_dialect(self, pattern: str, dialect: Dialect, *, whole: bool = False) -> Terminal:
        nodes = read_pattern(pattern, self.rules.work, dialect)
        words = word_chars(dialect) if _holds(nodes, ("\\b", "\\B").__contains__) else None
        return _Assertions(self.exact, words).text(nodes, whole)

    def _character(self, chars: Chars) -> str:
        return self.rules.terminal(_spelled(chars, self.spelling, self.quote))

    def _node(self, node: Node) -> Terminal:
        match node:
            case Class(chars):
                self.rules.work.spend(len(chars) // 4)
                return self._character(chars) if chars else None
            case Either(branches):
                return self.any_of(*map(self.sequence, branches))
            case Loop(body, least, most):
                if (once := self.sequence(body)) is None:
                    return None if least else EMPTY
                return self.rules.terminal(counted(once, least, most))
        raise NotRegular("an anchor, word boundary or look-ahead here")


class _Assertions:
    """Writes a pattern from its end, since an assertion speaks of all the text that follows."""

    def __init__(self, terminals: Terminals, words: Chars | None) -> None:
        """`words` are the characters of words, if the pattern has boundaries."""
        self._terminals = terminals
        self._words = words

    def text(self, nodes: Nodes, whole: bool) -> Terminal:
        anything = () if whole else (Loop((Class(EVERY),), 0, None),)
        return self._sequence((*anything, *nodes, *anything), lambda _: EMPTY)(_Before.NOTHING)

    def _sequence(self, nodes: Nodes, rest: _Rest) -> _Rest:
        end = len(nodes)
        for index in range(end - 1, -2, -1):
            if index < 0 or _asserts(nodes[index : index + 1]):
                if run := nodes[index + 1 : end]:
                    rest = cache(partial(self._run, run, rest))
                if index >= 0:
                    rest = cache(self._node(nodes[index], rest))
                end = index
        return rest

    def _run(self, nodes: Nodes, rest: _Rest, before: _Before) -> Terminal:
        terminals, words = self._terminals, self._words
        other = rest(_Before.OTHER)
        word = other if words is None else rest(_Before.WORD)
        unmoved = rest(before) if _may_be_empty(nodes) else None
        if other is None and word is None:
            return unmoved
        run = terminals.sequence(nodes)
        if word == other and (unmoved == other or not _may_be_empty(nodes)):
            return terminals.joined(run, other)
        ends = [(EVERY, other)]
        if words is not None and word != other:
            ends = [(common(EVERY, words), word), (without(EVERY, words), other)]
        moved = []
        for chars, then in ends:
            ending = terminals.joined(terminals.of_length(), terminals.of_length(1, 1, chars))
            moved.append(terminals.joined(terminals.all_of(run, ending), then))
        return terminals.any_of(unmoved, *moved)

    def _node(self, node: Node, rest: _Rest) -> _Rest:
        terminals = self._terminals
        terminals.rules.work.spend(20)
        match node:
            case "^":
                return lambda before: rest(before) if before is _Before.NOTHING else None
            case "$":
                return partial(self._end, rest)
            case Either(branches):
                ways = [self._sequence(branch, rest) for branch in branches]
                return lambda before: terminals.any_of(*(way(before) for way in ways))
            case Ahead(body, negated):
                seen = self._sequence(body, lambda _: terminals.of_length())
                return lambda before: self._provided(seen(before), negated, rest(before))
            case Loop():
                return self._sequence(_unrolled(node), rest)
        return partial(self._boundary, node == "\\b", rest)

    def _end(self, rest: _Rest, before: _Before) -> Terminal:
        then = rest(before)
        if then in (EMPTY, self._terminals.of_length()):
            return EMPTY
        return self._terminals.all_of(then, EMPTY)

    def _boundary(self, wanted: bool, rest: _Rest, before: _Before) -> Terminal:
        terminals = self._terminals
        first = terminals.of_length(1, 1, common(EVERY, self._words or ()))
        word = terminals.joined(first, terminals.of_length())
        return self._provided(word, wanted == (before is _Before.WORD), rest(before))

    def _provided(self, seen: Terminal, negated: bool, then: Terminal) -> Terminal:
        if not negated:
            return self._terminals.all_of(seen, then)
        return self._terminals.all_of(then, f"~{seen}") if seen else then


def _unrolled(loop: Loop) -> Nodes:
    """The same texts, with no assertion inside a loop."""
    body, least, most = loop
    if most is not None and most <= _MAX_UNROLLED:
        further: Nodes = ()
        for _ in range(most - least):
            further = (Either(((), body + further)),)
        return body * least + further
    if least > 1 or _holds(body, lambda n: isinstance(n, Ahead) or n in ("\\b", "\\B")):
        raise NotRegular("an anchor, word boundary or look-ahead that is repeated")
    # Only the first round can be at the start, and only the last at the end.
    middle = Loop(_unanchored(body), 0, most and most - 2)
    some = (*body, Either(((), (middle, *body))))
    return some if least else (Either(((), some)),)


def _unanchored(nodes: Nodes) -> Nodes:
    def changed(node: Node) -> Node:
        match node:
            case Either(branches):
                return Either(tuple(map(_unanchored, branches)))
            case Loop(body, least, most):
                return Loop(_unanchored(body), least, most)
        return node if isinstance(node, Class) else Class(())

    return tuple(map(changed, nodes))


def _holds(nodes: Nodes, wanted: Callable[[Node], bool]) -> bool:
    return any(
        wanted(node)
        or (isinstance(node, Loop | Ahead) and _holds(node.body, wanted))
        or (isinstance(node, Either) and any(_holds(branch, wanted) for branch in node.branches))
        for node in nodes
    )


def _negates(node: Node) -> bool:
    return node.negated if isinstance(node, Ahead) else node in ("\\b", "\\B")


def _asserts(nodes: Nodes) -> bool:
    return _holds(nodes, lambda node: isinstance(node, str | Ahead))


def _may_be_empty(nodes: Nodes) -> bool:
    return all(
        (isinstance(node, Loop) and (not node.least or _may_be_empty(node.body)))
        or (isinstance(node, Either) and any(map(_may_be_empty, node.branches)))
        for node in nodes
    )


def escaped_chars(quote: str) -> Chars:
    """In a string between such marks."""
    return merged([(0, 0x1F), *chars_of(quote + "\\")])


@lru_cache(1024)
def _spelled(chars: Chars, spelling: Spelling, quote: str) -> str:
    if spelling is Spelling.BARE:
        return f"/{class_regex(chars)}/"
    quotes = "\"'" if spelling is Spelling.PYTHON else quote
    short, escaped = {mark: mark for mark in quotes} | _SHORT_ESCAPES, escaped_chars(quote)
    letters = "".join(letter for c, letter in short.items() if has(chars, c))
    coded = without(common(chars, escaped), chars_of("".join(short)))
    # A model has no use for other escapes where it may write nothing but ASCII.
    loose = spelling is not Spelling.CANONICAL and chars[-1][1] > 0x7F
    if loose and len(chars) <= _MAX_ESCAPED_RANGES:
        coded = without(chars, _ASTRAL)
    escapes = []
    for letter, width in [("u", 4), *[("x", 2)] * (spelling is Spelling.PYTHON)]:
        for low, high in coded:
            for start, first, last, free in numerals(low, min(high, 16**width - 1), width, 16):
                digits = [*start, hexdigits[first : last + 1], *["0-9a-f"] * bool(free)]
                written = "".join(f"[{digit}{digit.upper() * loose}]" for digit in digits)
                escapes.append(f"{letter}{written}{{{free or 1}}}")
    if loose and spelling is Spelling.JSON:
        letters += r"\/" * has(chars, "/")
        escapes += [_PAIR] * (common(chars, _ASTRAL) == _ASTRAL)
    escapes += [f"[{letters}]"] * bool(letters)
    ways = [class_regex(plain)] if (plain := without(chars, escaped)) else []
    ways += [rf"\\({'|'.join(escapes)})"] * bool(escapes)
    return f"/{'|'.join(ways)}/"


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])
