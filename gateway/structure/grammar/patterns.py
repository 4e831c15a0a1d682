"""Reads regular expressions, in the syntax of ECMAScript and of Python at once.

The two differ on `\\d`, `\\w`, `\\s` and `\\b` beyond ASCII, and on `.` and `$` at line breaks.
"""

import re
from array import array
from collections.abc import Iterable
from enum import Flag, auto
from functools import cache, lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any, Literal, NamedTuple

import regex

from trunkline.gateway.structure.grammar.chars import (
    EVERY,
    LAST,
    Chars,
    chars_of,
    common,
    complement,
    merged,
)
from trunkline.gateway.structure.grammar.work import GrammarError, Work

MAX_PATTERN_LENGTH = 16384
_MAX_EXPANDED_LENGTH = 2**18  # `\p{L}` stands for 700 ranges
_MAX_COUNT = 2**30

_ESCAPE = r"\\(?:[pP]\{[\w=^ -]+\}|[pP][A-Z]|[ux]\{[0-9a-fA-F]{1,6}\}|c[A-Za-z]|{pair}|.)".replace(
    "{pair}", r"u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
)
_PIECE = re.compile(
    rf"{_ESCAPE}|\[\^?(?:{_ESCAPE}|\[:[a-z]+:\]|[^\]\\])*+(\])?|\(\?<(?=[A-Za-z_])", re.DOTALL
)
_CLASS_ITEM = re.compile(rf"{_ESCAPE}|\[:[a-z]+:\]|.", re.DOTALL)
_REST_OF_CLASS = re.compile(r"(?:\\.|[^\[\]\\])*+\]")
_IS_SET = re.compile(r"\\[dDwWsSpP]|\[:")
_PROPERTY = re.compile(r"\\[pP]|\[:")
_KNOWN_ESCAPES = "abfnrtvxuUNdDwWsSAZB"

_ECMA_WORD = ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A))
_ECMA_SPACES = merged(
    [(9, 13), (0x2000, 0x200A), *chars_of(" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")]
)
_ECMA_CLASSES = {"d": ((0x30, 0x39),), "w": _ECMA_WORD, "s": _ECMA_SPACES}


class NotRegular(Exception):
    """The pattern is well formed, but uses what no grammar here can follow."""


class Dialect(Flag):
    ECMA = auto()
    PYTHON = auto()
    BOTH = ECMA | PYTHON  # each class has what both put in it


class Class(NamedTuple):
    chars: Chars


class Either(NamedTuple):
    branches: tuple["Nodes", ...]


class Loop(NamedTuple):
    body: "Nodes"
    least: int
    most: int | None


class Ahead(NamedTuple):
    body: "Nodes"
    negated: bool


Node = Class | Either | Loop | Ahead | Literal["^", "$", "\\b", "\\B"]
Nodes = tuple[Node, ...]


def read_pattern(pattern: str, work: Work, dialect: Dialect = Dialect.BOTH) -> Nodes:
    text = in_python_syntax(pattern)
    work.spend(20 + 2 * len(text))
    try:
        tree = _parser.parse(text)
    except (re.error, OverflowError, ValueError) as error:
        reason = error.msg if isinstance(error, re.error) else error
        raise GrammarError(f"has a `pattern` that is no regular expression: {reason}") from None
    return _Reader(dialect, work).nodes(tree, tree.state.flags)


def in_python_syntax(pattern: str) -> str:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise GrammarError(f"has a `pattern` of more than {MAX_PATTERN_LENGTH:,} characters")
    pieces: list[str] = []
    position = size = 0
    while match := _PIECE.search(pattern, position):
        piece, end = match[0], match.end()
        if piece[0] == "[" and not match[1]:
            raise GrammarError("has a `pattern` that is no regular expression: a `[` is not closed")
        # Python reads `[]a]` as one class, and ECMAScript as an empty one before `a]`.
        if piece in ("[]", "[^]") and (rest := _REST_OF_CLASS.match(pattern, end)):
            piece, end = f"{piece[:-1]}\\]{rest[0]}", rest.end()
        pieces += pattern[position : match.start()], _python_piece(piece)
        position, size = end, size + len(pieces[-1])
        if size > _MAX_EXPANDED_LENGTH:
            raise GrammarError("has a `pattern` with too many Unicode properties")
    return "".join(pieces) + pattern[position:]


def word_chars(dialect: Dialect) -> Chars:
    return _category("w", dialect)


def _python_piece(piece: str) -> str:
    if piece[0] == "(":
        return "(?P<"
    if piece[0] == "\\":
        return f"[{_python_item(piece)}]" if _PROPERTY.match(piece) else _python_item(piece)
    negated = piece[1] == "^"
    items = _CLASS_ITEM.findall(piece, 1 + negated, len(piece) - 1)
    if not items:
        return r"[\s\S]" if negated else r"[^\s\S]"
    written = [re.escape(item) if item in "[&|~" else _python_item(item) for item in items]
    for index in range(1, len(items) - 1):  # a dash beside a set makes no range
        if items[index] == "-" and any(_IS_SET.match(items[index + k]) for k in (-1, 1)):
            written[index] = r"\-"
    return f"[{'^' * negated}{''.join(written)}]"


def _python_item(item: str) -> str:
    if _PROPERTY.match(item):
        return "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in _property(item))
    if len(item) == 12 and item[1] == "u":
        return bytes.fromhex(item.replace("\\u", "")).decode("utf-16-be")
    if item[2:3] == "{":
        return f"\\U{item[3:-1]:0>8}"
    if len(item) == 3:
        return f"\\x{ord(item[2]) % 32:02x}"
    if len(item) == 2 and item[1].isalpha() and item[1] not in _KNOWN_ESCAPES:
        return {"z": r"\Z", "k": item}.get(item[1], item[1])
    return item


@cache
def _every_character() -> str:
    return array("I", range(LAST + 1)).tobytes().decode("utf-32-le", "surrogatepass")


@lru_cache(256)
def _property(name: str) -> Chars:
    try:
        flags = regex.ASCII if name[0] == "[" else 0
        runs = regex.finditer(f"[{name}]+", _every_character(), flags, concurrent=True)
    except regex.error:
        raise GrammarError(f"has a `pattern` with the unknown property {name[:40]}") from None
    return tuple((run.start(), run.end() - 1) for run in runs)


@cache
def _category(letter: str, dialect: Dialect) -> Chars:
    if letter.isupper():
        return complement(_category(letter.lower(), dialect))
    if dialect is Dialect.ECMA:
        return _ECMA_CLASSES[letter]
    runs = re.finditer(rf"\{letter}+", _every_character())
    return tuple((run.start(), run.end() - 1) for run in runs)


@cache
def _case_pairs() -> tuple[tuple[int, int], ...]:
    cased = (c for low, high in _property(r"\p{Cased}") for c in map(chr, range(low, high + 1)))
    pairs = [(ord(c), ord(c.swapcase())) for c in cased if len(c.swapcase()) == 1]
    return (*pairs, *((other, one) for one, other in pairs))


class _Reader:
    def __init__(self, dialect: Dialect, work: Work) -> None:
        self._dialect, self._work = dialect, work

    def nodes(self, tree: Iterable[tuple[Any, Any]], flags: int) -> Nodes:
        nodes: list[Node] = []
        python = self._dialect is Dialect.PYTHON
        for operator, value in tree:
            match operator.name:
                case "LITERAL":
                    nodes.append(self._class([(operator, value)], flags))
                case "NOT_LITERAL":
                    items = [(_parser.NEGATE, None), (_parser.LITERAL, value)]
                    nodes.append(self._class(items, flags))
                case "IN":
                    nodes.append(self._class(value, flags))
                case "ANY":
                    breaks = "" if flags & re.DOTALL else "\n" if python else "\n\r\u2028\u2029"
                    nodes.append(Class(common(EVERY, complement(chars_of(breaks)))))
                case "BRANCH":
                    nodes.append(Either(tuple(self.nodes(branch, flags) for branch in value[1])))
                case "SUBPATTERN":
                    nodes += self.nodes(value[3], (flags | value[1]) & ~value[2])
                case "MAX_REPEAT" | "MIN_REPEAT":
                    most = None if value[1] >= _MAX_COUNT else value[1]
                    nodes.append(Loop(self.nodes(value[2], flags), min(value[0], _MAX_COUNT), most))
                case "ASSERT" | "ASSERT_NOT" if value[0] > 0:
                    nodes.append(Ahead(self.nodes(value[1], flags), operator.name != "ASSERT"))
                case "AT" if "BOUNDARY" in value.name:
                    nodes.append("\\B" if "NON" in value.name else "\\b")
                case "AT" if flags & re.MULTILINE and "STRING" not in value.name:
                    raise NotRegular("the multi-line flag")
                case "AT" if python and value.name == "AT_END":  # it also precedes a last break
                    nodes.append(Ahead((Loop((Class(chars_of("\n")),), 0, 1), "$"), False))
                case "AT":
                    nodes.append("^" if "BEGINNING" in value.name else "$")
                case _:
                    raise NotRegular("a look-behind, back-reference or atomic group")
        return tuple(nodes)

    def _class(self, items: list[tuple[Any, Any]], flags: int) -> Class:
        chars, steps = _class_chars(tuple(items), bool(flags & re.IGNORECASE), self._dialect)
        self._work.spend(steps)
        return Class(chars)


@lru_cache(1024)
def _class_chars(
    items: tuple[tuple[Any, Any], ...], ignore_case: bool, dialect: Dialect
) -> tuple[Chars, int]:
    """With the steps that it takes."""
    negated = items[0][0].name == "NEGATE"
    result, steps = EVERY, 0
    for one in dialect:
        ranges: list[tuple[int, int]] = []
        for operator, value in items[negated:]:
            if operator.name == "CATEGORY":
                letter = value.name.rpartition("_")[2][0]
                ranges += _category(letter if "_NOT_" in value.name else letter.lower(), one)
            else:
                ranges.append(value if operator.name == "RANGE" else (value, value))
        if ignore_case:
            given = re.compile(f"[{''.join(f'{_u(a)}-{_u(b)}' for a, b in ranges)}]")
            ranges += [(other, other) for c, other in _case_pairs() if given.match(chr(c))]
            steps += 200
        steps += len(ranges) // 4
        result = common(result, complement(merged(ranges)) if negated else merged(ranges))
    return result, steps


def _u(code: int) -> str:
    return f"\\U{code:08x}"
