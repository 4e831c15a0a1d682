"""Builds a grammar rule by rule, and writes it in xgrammar's EBNF."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gateway.structure.grammar.chars import Chars, complement, without
from gateway.structure.grammar.work import Work

Rule = int
_SURROGATES = ((0xD800, 0xDFFF),)


class Repeat(NamedTuple):
    rule: Rule
    least: int
    most: int | None


class FreeText(NamedTuple):
    """Any text without an excluded string. A trigger in it hands over to that trigger's rule."""

    excludes: tuple[str, ...] = ()
    triggers: tuple[tuple[str, Rule], ...] = ()
    resumes: bool = False  # whether the text goes on after such a rule


Symbol = Rule | str | Repeat | FreeText  # a str is a terminal, already written as EBNF
Symbols = Sequence[Symbol]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(chars: Chars) -> str:
    # xgrammar's quick paths are for classes that leave out nothing but ASCII.
    missing = without(complement(chars), _SURROGATES)
    negated = bool(missing) and missing[-1][1] < 0x80
    ranges = missing if negated else without(chars, _SURROGATES)
    written = (_point(a) if a == b else f"{_point(a)}-{_point(b)}" for a, b in ranges)
    return f"[{'^' * negated}{''.join(written)}]"


def counted(terminal: str, least: int, most: int | None) -> str:
    return f"{terminal}{{{least},{'' if most is None else most}}}"


class Rules:
    """A rule without alternatives matches nothing; whatever needs it is left out of the text."""

    def __init__(self, work: Work) -> None:
        self.work = work
        self._bodies: list[list[Symbols]] = []
        self._follows: dict[Rule, Symbol] = {}
        self._longest: dict[Rule, int] = {}

    def add(self, *alternatives: Symbols, follow: Symbol = "", longest: int | None = None) -> Rule:
        """`follow` says what may come next, which spares xgrammar trying other tokens at each
        step. After `longest` characters the rule ends as soon as it can."""
        rule = len(self._bodies)
        self._bodies.append([])
        if follow != "":
            self._follows[rule] = follow
        if longest is not None:
            self._longest[rule] = longest
        self.extend(rule, alternatives)
        return rule

    def extend(self, rule: Rule, alternatives: Iterable[Symbols]) -> None:
        for symbols in alternatives:
            self.work.spend(4 + len(symbols))
            self._bodies[rule].append(symbols)

    def fuse(self, part: Rule, followed: Callable[[Rule], Rule], limit: int) -> None:
        """Where `part` is an alternative of the last but one symbol of a rule, put in its place
        `followed(last)`, which matches both. At most `limit` such rules are made."""
        fused: dict[tuple[Rule, Rule], Rule] = {}
        for body in self._bodies[:]:
            for index, symbols in enumerate(body):
                match symbols:
                    case [*start, int(value), int(last)] if [part] in self._bodies[value][:8]:
                        if (value, last) not in fused and len(fused) < limit:
                            others = [[*s, last] for s in self._bodies[value] if s != [part]]
                            fused[value, last] = self.add([followed(last)], *others)
                        if (value, last) in fused:
                            body[index] = [*start, fused[value, last]]

    def productive(self) -> set[Rule]:
        """The rules that match some finite text."""
        waiting: defaultdict[Rule, list[tuple[Rule, set[Rule]]]] = defaultdict(list)
        found: list[Rule] = []
        for rule, body in enumerate(self._bodies):
            for symbols in body:
                needs = _needs(symbols)
                for need in needs:
                    waiting[need].append((rule, needs))
                if not needs:
                    found.append(rule)
        for rule in found:
            for parent, needs in waiting.pop(rule, ()):
                needs.discard(rule)
                if not needs:
                    found.append(parent)
        return set(found)

    def write(self, root: Rule, productive: set[Rule]) -> str:
        names = {root: "root"}
        reached = [root]

        def name(rule: Rule) -> str:
            if rule not in names:
                names[rule] = f"r{len(names)}"
                reached.append(rule)
            return names[rule]

        def written(symbol: Symbol) -> str:
            match symbol:
                case str():
                    return symbol
                case int():
                    return name(symbol)
                case Repeat(rule, least, most):
                    usable = rule in productive and most != 0
                    return counted(name(rule), least, most) if usable else '""'
                case FreeText(excludes, triggers, resumes):
                    cases = "".join(f"({literal(text)}, {name(to)}), " for text, to in triggers)
                    return (
                        f"TagDispatch({cases}loop_after_dispatch={json.dumps(resumes)}, "
                        f"excludes=({', '.join(map(literal, excludes))}))"
                    )

        lines = []
        for rule in reached:
            usable = [symbols for symbols in self._bodies[rule] if _needs(symbols) <= productive]
            body = " | ".join(" ".join(map(written, symbols)) or '""' for symbols in usable)
            if rule in self._follows:
                body = f"({body}) (= {written(self._follows[rule])})"
            limit = f"[max_chars={self._longest[rule]}]" if rule in self._longest else ""
            lines.append(f"{names[rule]}{limit} ::= {body}\n")
        return "".join(lines)


def _needs(symbols: Symbols) -> set[Rule]:
    needs = {symbol for symbol in symbols if isinstance(symbol, int)}
    return needs.union(s.rule for s in symbols if isinstance(s, Repeat) and s.least)


def _point(code: int) -> str:
    if code < 0x80 and chr(code).isalnum():
        return chr(code)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
