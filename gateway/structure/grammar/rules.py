"""Builds a grammar rule by rule, and writes it in llguidance's Lark.

llguidance splits the text into terminals before it parses, taking the longest and never going back.
So where one terminal may begin as another does, what follows the shorter must differ from the rest
of the longer in its first byte.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from json.encoder import encode_basestring
from typing import NamedTuple, Protocol

from trunkline.gateway.structure.grammar.work import Work

Rule = int


class Repeat(NamedTuple):
    rule: Rule
    least: int
    most: int | None


class Passing(NamedTuple):
    """A rule that takes a parameter of 64 bits, with an expression for it."""

    rule: Rule
    parameter: str = "_"


class Provided(NamedTuple):
    """Ends an alternative that holds only for some values of its rule's parameter."""

    condition: str


Symbol = Rule | str | Repeat | Passing | Provided  # a str is a literal or the name of a terminal
Symbols = Sequence[Symbol]
Usable = Callable[[Symbols], bool]  # whether they match any text

EMPTY = '""'
_PLAIN_SYMBOL = re.compile(r'\w+|"(?:[^"\\]|\\.)*"')


class Deferred(Protocol):
    """A rule whose alternatives depend on which other rules match any text."""

    def viable(self, usable: Usable) -> bool: ...

    def alternatives(self, rules: "Rules", usable: Usable) -> list[Symbols]: ...


def literal(text: str) -> str:
    return encode_basestring(text).replace("\x7f", "\\u007f")


def counted(name: str, least: int, most: int | None) -> str:
    return EMPTY if most == 0 else f"{name}{{{least},{'' if most is None else most}}}"


class Rules:
    """Add the rules, `settle` them, and `write`. Two sets with different prefixes can be joined."""

    def __init__(self, work: Work, prefix: str = "r") -> None:
        self.work = work
        self.forked = False  # a text may be inside two objects at once, as under `anyOf`
        self._prefix = prefix
        self._bodies: list[list[Symbols]] = []
        self._deferred: dict[Rule, Deferred] = {}
        self._productive: set[Rule] = set()
        self._settled = 0  # the rules before this one
        self._terminals: dict[str, str] = {}  # names, by definition
        self._definitions: dict[str, str] = {}

    def terminal(self, definition: str) -> str:
        """One symbol for a regular expression in Lark's notation, which has `&` and `~` too."""
        name = self._terminals.get(definition)
        if name is None:
            if _PLAIN_SYMBOL.fullmatch(definition):
                return definition
            self.work.spend(10 + len(definition) // 4)
            name = self._terminals[definition] = f"{self._prefix.upper()}{len(self._terminals)}"
            self._definitions[name] = definition
        return name

    def any_of(self, terminals: Iterable[str]) -> str:
        return self.terminal(" | ".join(dict.fromkeys(terminals)))

    def add(self, *alternatives: Symbols) -> Rule:
        """A rule without alternatives matches nothing, and whatever needs it is left out."""
        self._bodies.append([])
        self.extend(len(self._bodies) - 1, alternatives)
        return len(self._bodies) - 1

    def extend(self, rule: Rule, alternatives: Iterable[Symbols]) -> None:
        for symbols in alternatives:
            self.work.spend(4 + len(symbols))
            self._bodies[rule].append(symbols)

    def defer(self, deferred: Deferred) -> Rule:
        self._deferred[rule := self.add()] = deferred
        return rule

    def settle(self) -> None:
        """Drop the alternatives that match no finite text, since a model would get stuck there."""
        found = self._productive

        def usable(symbols: Symbols) -> bool:
            for symbol in symbols:
                if type(symbol) is int:
                    if symbol not in found:
                        return False
                elif type(symbol) is Repeat and symbol.least and symbol.rule not in found:
                    return False
            return True

        unknown = list(range(self._settled, len(self._bodies)))
        while True:
            self.work.spend(2 * len(unknown))
            unknown.reverse()  # a rule may be made before or after its parts
            for rule in unknown:
                deferred = self._deferred.get(rule)
                if deferred.viable(usable) if deferred else any(map(usable, self._bodies[rule])):
                    found.add(rule)
            count, unknown = len(unknown), [rule for rule in unknown if rule not in found]
            if len(unknown) in (0, count):
                break
        if unknown:
            for body in self._bodies[self._settled :]:
                body[:] = filter(usable, body)
        self._settled = len(self._bodies)
        while self._deferred:
            rule, deferred = self._deferred.popitem()
            if rule in found:
                self.extend(rule, deferred.alternatives(self, usable))
        found.update(range(self._settled, len(self._bodies)))
        self._settled = len(self._bodies)

    def matches_any(self, rule: Rule) -> bool:
        """Of a settled rule."""
        return bool(self._bodies[rule])

    def write(self, **roots: Rule) -> str:
        names = {rule: name for name, rule in roots.items()}
        reached = list(names)
        parametric: set[Rule] = set()

        def name(rule: Rule) -> str:
            while len(body := self._bodies[rule]) == 1 == len(body[0]) and type(body[0][0]) is int:
                rule = body[0][0]  # an alias
            if rule not in names:
                names[rule] = f"{self._prefix}{rule}"
                reached.append(rule)
            return names[rule]

        def written(symbols: Symbols) -> str:
            parts: list[str] = []
            for symbol in symbols:
                if isinstance(symbol, str):
                    if symbol == EMPTY:
                        continue
                    if symbol[0] == '"' and parts and parts[-1][0] == '"':  # make them one terminal
                        symbol = parts.pop()[:-1] + symbol[1:]
                    parts.append(symbol)
                elif isinstance(symbol, int):
                    parts.append(name(symbol))
                elif isinstance(symbol, Passing):
                    parametric.add(symbol.rule)
                    parts.append(f"{name(symbol.rule)}::{symbol.parameter}")
                elif isinstance(symbol, Provided):
                    parts = [*(parts or [EMPTY]), f"%if {symbol.condition}"]
                elif self._bodies[symbol.rule] and symbol.most != 0:
                    parts.append(counted(name(symbol.rule), symbol.least, symbol.most))
            return " ".join(parts) or EMPTY

        lines = []
        for rule in reached:
            body = " | ".join(map(written, self._bodies[rule]))
            lines.append(f"{names[rule]}{'::_' * (rule in parametric)}: {body}\n")
        lines += [f"{name}: {definition}\n" for name, definition in self._definitions.items()]
        return "".join(lines)

    def write_terminal(self, terminal: str) -> str:
        """A grammar of nothing else."""
        lines, reached = [f"start: {terminal}\n"], {terminal}
        pending = list(reached & self._definitions.keys())
        for name in pending:
            lines.append(f"{name}: {self._definitions[name]}\n")
            named = self._definitions.keys() & set(_PLAIN_SYMBOL.findall(self._definitions[name]))
            pending += named - reached
            reached |= named
        return "".join(lines)
