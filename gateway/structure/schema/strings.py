"""Which strings a shape admits, and rules that write them, quoted or bare."""

from typing import NamedTuple

from gateway.structure.grammar.automata import (
    Automaton,
    TooManyStates,
    any_text,
    as_rule,
    intersection,
    other_than,
    overrun,
    with_length,
)
from gateway.structure.grammar.chars import Chars, chars_of, complement, has, merged, without
from gateway.structure.grammar.patterns import NotRegular, pattern_automaton
from gateway.structure.grammar.rules import Rule, Rules, Symbols, counted, literal, one_of
from gateway.structure.grammar.work import Work
from gateway.structure.schema.checker import searchable
from gateway.structure.schema.model import Span
from gateway.structure.schema.shapes import Shape, tightest

_HEX = "[0-9a-fA-F]"
_YEAR = r"[1-9]\d{3}"
_LEAP_YEAR = r"([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_MINUTE})"
_CLOCK = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = r"[0-9a-fA-F]{1,4}"
_URI_PART = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK})?|{_CLOCK}|\d+W)",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join(
        [f"({_GROUP}:){{7}}{_GROUP}", f"::({_GROUP}(:{_GROUP}){{0,6}})?", f"({_GROUP}:){{7}}:"]
        + [f"({_GROUP}:){{{n}}}:({_GROUP}(:{_GROUP}){{0,{6 - n}}})?" for n in range(1, 7)]
    ),
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:{_URI_PART}+(#{_URI_PART}*)?",
    "uuid": "-".join(f"[0-9a-fA-F]{{{count}}}" for count in (8, 4, 4, 4, 12)),
    # Pydantic's names for a UUID of one version.
    **{
        f"uuid{v}": f"{_HEX}{{8}}-{_HEX}{{4}}-{v}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for v in "1345678"
    },
}

_QUOTE = literal('"')
_ESCAPES = {'"': '"', "\\": "\\", "\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
_UNWRITABLE = merged([(0, 0x1F), *chars_of('"\\')])
_PLAIN = one_of(complement(_UNWRITABLE))
_AFTER_STRING = r"[,:}\]) \n]"
# xgrammar counts quickly only in a string without escapes. With them, a minimum costs 25 ms of
# compiling for each character, and a maximum slows the masks of the last few before it.
_MAX_CHAINED = 20
_MIN_BUDGETED = 300
_MAX_UNROLLED = 64  # the largest maximum beside a pattern that gets a state for each character
_MAX_OVERRUN = 32
_SHORT_SCHEME = "^[^:]{1,12}:"  # a scheme of any length could overrun any budget


class Strings(NamedTuple):
    patterns: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    length: Span = Span()
    excluded: frozenset[str] = frozenset()

    @classmethod
    def of(cls, shape: Shape, excluded: frozenset[str] = frozenset()) -> "Strings":
        patterns = tuple(part.pattern for part in shape.parts if part.pattern)
        formats = tuple(part.format for part in shape.parts if part.format in FORMATS)
        return cls(patterns, formats, tightest(part.length for part in shape.parts), excluded)

    def automaton(self, work: Work, unheld: set[str]) -> Automaton | None:
        """None if only the length matters. Adds the keywords that it had to leave to `unheld`."""
        sources = [("pattern", text) for text in self.patterns]
        sources += [("format", f"^({FORMATS[name]})$") for name in self.formats]
        sources += [("not", "")] if self.excluded else []
        result = None
        for keyword, text in sources:
            try:
                part = pattern_automaton(text, work) if text else other_than(self.excluded, work)
                both = part if result is None else intersection(result, part, work)
                # Validators hold the pattern; Zod's `time`, for one, has no zone as the format has.
                if not (both.empty and keyword == "format" and result is not None):
                    result = both
            except (NotRegular, TooManyStates):
                searchable(text)  # the finished answer will be checked with it
                unheld.add(keyword)
        if result is None or self.length == Span():
            return result
        try:
            return with_length(result, *self.length, work)
        except TooManyStates:
            unheld.add("minLength" if self.length.most is None else "maxLength")
            return result

    def budgeted(self, work: Work) -> tuple[Automaton, int] | None:
        """For a maximum beside a pattern, whose states would take long to compile: an automaton
        without it, and the length after which the string must take the next chance to end."""
        least, most = self.length
        if most is None or most <= _MAX_UNROLLED or self._replace(length=Span()) == Strings():
            return None
        unheld: set[str] = set()
        patterns = self.patterns + (_SHORT_SCHEME,) * ("uri" in self.formats)
        automaton = self._replace(patterns=patterns, length=Span(least)).automaton(work, unheld)
        if automaton is None or unheld or automaton.empty:
            return None
        spare = overrun(automaton, min(_MAX_OVERRUN, most // 2), work)
        return None if spare is None else (automaton, most - spare)

    def whole_automaton(self, work: Work, unheld: set[str]) -> Automaton:
        """Raises `TooManyStates` for a length that no automaton can count."""
        return self.automaton(work, unheld) or with_length(any_text(), *self.length, work)


class Quoted:
    """Rules for strings in double quotes, which JSON and Python read alike."""

    def __init__(self, rules: Rules, *, python: bool) -> None:
        self._rules = rules
        # `\u` never makes half of a surrogate pair. Python knows neither such pairs nor `\/`.
        escapes = [[r'["\\bfnrt]' if python else r'["\\/bfnrt]']]
        escapes += [['"u"', "[0-9a-cA-CefEF]", *[_HEX] * 3], ['"u"', "[dD]", "[0-7]", _HEX, _HEX]]
        if not python:
            pair = ['"u"', "[dD]", "[89abAB]", _HEX, _HEX, r'"\\u"', "[dD]", "[c-fC-F]", _HEX, _HEX]
            escapes.append(pair)
        self._characters = [[_PLAIN], *([literal("\\"), *escape] for escape in escapes)]

    def matching(self, automaton: Automaton) -> Rule:
        body = as_rule(automaton, self._rules, _spell, [_QUOTE], _AFTER_STRING)
        return self._rules.add([_QUOTE, body])

    def matching_within(self, automaton: Automaton, longest: int) -> Rule:
        add = self._rules.add
        body = as_rule(automaton, self._rules, _spell, follow=_QUOTE)
        return add([_QUOTE, add([body], longest=longest), _QUOTE])

    def of_length(self, least: int, most: int | None) -> Rule:
        add = self._rules.add
        if most is not None and most < least:
            return add()
        if must_count(least, most):
            return add([_QUOTE, counted(_PLAIN, least, most), _QUOTE])
        if most is None:
            return add([_QUOTE, self._at_least(least, [_QUOTE], _AFTER_STRING)])
        # An escape takes more of this budget than the one character that it stands for.
        return add([_QUOTE, add([self._at_least(least, [], _QUOTE)], longest=most), _QUOTE])

    def followed_by(self, rest: Rule) -> Rule:
        return self._rules.add([_QUOTE, self._at_least(0, [_QUOTE, rest], "")])

    def _at_least(self, count: int, end: Symbols, follow: str) -> Rule:
        rule = self._rules.add(end, follow=follow)
        self._rules.extend(rule, ([*character, rule] for character in self._characters))
        for _ in range(count):
            longer: list[Symbols] = [[*character, rule] for character in self._characters]
            rule = self._rules.add(*longer, follow=follow)
        return rule


def must_count(least: int, most: int | None) -> bool:
    """Whether only a counted class, with a literal after it, holds this length quickly."""
    return least > _MAX_CHAINED or (most is not None and most < _MIN_BUDGETED)


def _spell(chars: Chars) -> list[str]:
    plain = without(chars, _UNWRITABLE)
    escapes = [literal("\\" + letter) for c, letter in _ESCAPES.items() if has(chars, c)]
    return [one_of(plain), *escapes] if plain else escapes
