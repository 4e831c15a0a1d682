"""Reads the grammar of a custom tool's input, and writes it again in a call's own spelling."""

import json
import re
from typing import NamedTuple

from trunkline.gateway.request import InputGrammar
from trunkline.gateway.structure.grammar.chars import EVERY, Chars, chars_of, common, without
from trunkline.gateway.structure.grammar.patterns import (
    Class,
    Dialect,
    Either,
    Loop,
    Nodes,
    read_pattern,
)
from trunkline.gateway.structure.grammar.rules import EMPTY, Repeat, Rule, Symbol, counted
from trunkline.gateway.structure.grammar.terminals import (
    Spelling,
    Terminal,
    Terminals,
    escaped_chars,
)
from trunkline.gateway.structure.grammar.work import GrammarError, Work

_SPACE = r"(?:[ \t\r\ufeff]|(?://|#)[^\n]*+)"
_WORD = re.compile(
    rf"""{_SPACE}*+(?:(?:\n{_SPACE}*+)++(\|)|("(?:\\.|[^"\\\n])*+"i?|/(?:\\.|[^/\\])++/[imsux]*"""
    r"|%?\w+(?:-\w+)*|->|\.\.|.|\Z))",
    re.DOTALL,
)
_NAME = re.compile(r"_*[A-Za-z][\w-]*")
_REPEATS = {"?": (0, 1), "*": (0, None), "+": (1, None)}

_DECIMAL, _EXPONENT = r"([0-9]+\.[0-9]*|\.[0-9]+)", "[eE][+-]?[0-9]+"
_FLOAT = f"([0-9]+{_EXPONENT}|{_DECIMAL}({_EXPONENT})?)"
_COMMON = {  # what `%import common` offers
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "_EXP": _EXPONENT,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?({_FLOAT}|[0-9]+)",
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
}


class _Text(NamedTuple):
    nodes: Nodes


class _Choice(NamedTuple):
    branches: list[list["_Part"]]


class _Repeated(NamedTuple):
    part: "_Part"
    least: int
    most: int | None


_Part = str | _Text | _Choice | _Repeated  # a str is a name


class _Recursive(Exception):
    pass


def input_symbol(grammar: InputGrammar, terminals: Terminals) -> Terminal | Rule:
    """A terminal, unless the grammar is recursive."""
    if grammar.syntax == "regex":
        return terminals.in_dialect(grammar.definition, Dialect.PYTHON, whole=True)
    writer = _Writer(_Reader(grammar.definition, terminals.rules.work), terminals)
    try:
        return writer.as_terminal()
    except _Recursive:
        return writer.as_rule()


class _Reader:
    def __init__(self, source: str, work: Work) -> None:
        work.spend(len(source))
        self._work = work
        self._words: list[str] = [bar or word for bar, word in _WORD.findall(source)][::-1]
        self.definitions: dict[str, _Part] = {}
        self.ignored: list[_Part] = []
        while self._words[-1]:
            if not self._skip("\n"):
                self._statement()

    def _statement(self) -> None:
        if self._skip("%ignore"):
            self.ignored.append(self._choice())
        elif self._skip("%import"):
            self._import()
        else:
            for mark in "!?":  # they shape only the tree
                self._skip(mark)
            name = self._name()
            if self._skip("."):  # a priority
                self._count()
            self._expect(":")
            if name in self.definitions:
                raise GrammarError(f"has a Lark grammar that defines `{name[:40]}` twice")
            self.definitions[name] = self._choice()
        if self._words[-1]:
            self._expect("\n")

    def _import(self) -> None:
        self._expect("common")
        if self._skip("("):
            names = [self._name()]
            while self._skip(","):
                names.append(self._name())
            self._expect(")")
        else:
            self._expect(".")
            names = [self._name()]
        for name in names:
            if name not in _COMMON:
                raise GrammarError(f"has a Lark grammar that imports the unknown `{name[:40]}`")
            self.definitions[self._name() if self._skip("->") else name] = self._regex(
                _COMMON[name]
            )

    def _choice(self) -> _Choice:
        branches: list[list[_Part]] = [[]]
        while self._words[-1] not in ("", "\n", ")", "]"):
            if self._skip("|"):
                branches.append([])
            elif self._skip("->"):
                self._name()
            else:
                branches[-1].append(self._repeated(self._atom()))
        return _Choice(branches)

    def _repeated(self, part: _Part) -> _Part:
        most: int | None
        if self._words[-1] in _REPEATS:
            least, most = _REPEATS[self._words.pop()]
        elif self._skip("~"):
            least = self._count()
            most = self._count() if self._skip("..") else least
        elif self._skip("{"):
            least = most = 0 if self._words[-1] == "," else self._count()
            if self._skip(","):
                most = None if self._words[-1] == "}" else self._count()
            self._expect("}")
        else:
            return part
        if most is not None and most < least:
            raise GrammarError("has a Lark grammar with a repeat whose bounds cross")
        return _Repeated(part, least, most)

    def _atom(self) -> _Part:
        word = self._words[-1]
        if word in ("(", "["):
            self._words.pop()
            choice = self._choice()
            self._expect(")" if word == "(" else "]")
            return choice if word == "(" else _Repeated(choice, 0, 1)
        if word[0] == "/" and word != "/":
            body, _, flags = self._words.pop()[1:].rpartition("/")
            return self._regex(f"(?{flags}){body}" if flags else body)
        if word[0] != '"':
            return self._name()
        text = self._string()
        if self._skip(".."):
            return self._regex(f"[{re.escape(text)}-{re.escape(self._string())}]")
        if word[-1] == "i":
            return self._regex(f"(?i){re.escape(text)}")
        return _Text(tuple(Class(chars_of(character)) for character in text))

    def _string(self) -> str:
        quoted = self._words[-1].removesuffix("i")
        try:
            text = json.loads(re.sub(r"\\(?:x|(.))", _json_escape, quoted), strict=False)
            str.encode(text)
        except (ValueError, TypeError):
            raise self._unexpected("a string") from None
        self._words.pop()
        return str(text)

    def _regex(self, pattern: str) -> _Text:
        return _Text(read_pattern(pattern, self._work, Dialect.PYTHON))

    def _name(self) -> str:
        if not _NAME.fullmatch(self._words[-1]):
            raise self._unexpected("a name")
        return self._words.pop()

    def _count(self) -> int:
        if not re.fullmatch("[0-9]{1,9}", self._words[-1]):
            raise self._unexpected("a count")
        return int(self._words.pop())

    def _skip(self, word: str) -> bool:
        return self._words[-1] == word and bool(self._words.pop())

    def _expect(self, word: str) -> None:
        if not self._skip(word):
            raise self._unexpected(repr(word))

    def _unexpected(self, wanted: str) -> GrammarError:
        found = repr(self._words[-1][:40]) if self._words[-1] else "its end"
        return GrammarError(f"has a Lark grammar with {found} where {wanted} should be")


def _json_escape(match: re.Match[str]) -> str:
    if match[0] == r"\x":
        return r"\u00"
    return f"\\{match[1]}" if match[1] in '"\\/bfnrtu' else f"\\\\{match[1]}"


class _Writer:
    def __init__(self, read: _Reader, terminals: Terminals) -> None:
        self._definitions = read.definitions
        self._terminals, self._rules = terminals, terminals.rules
        self._open: set[str] = set()
        self._inlined: dict[str, Terminal] = {}
        self._named: dict[str, Rule] = {}
        # What may begin the markup after a bare input, or else an escape.
        bare = terminals.spelling is Spelling.BARE
        self._marks: Chars = chars_of("\n<") if bare else escaped_chars(terminals.quote)
        skipped = Either(tuple(map(self._nodes, read.ignored)))
        self._ignored: Nodes = (Loop((skipped,), 0, None),) if read.ignored else ()
        self._gap: list[Symbol] = []

    def as_terminal(self) -> Terminal:
        return self._terminals.joined(
            self._inline("start"), self._terminals.sequence(self._ignored)
        )

    def as_rule(self) -> Rule:
        self._open.clear()
        self._terminals = self._terminals.exact  # so that only the marks have escapes
        self._gap = self._split(self._ignored)
        return self._rules.add([self._symbol("start"), *self._gap])

    def _definition(self, name: str) -> _Part:
        if name not in self._definitions:
            raise GrammarError(f"has a Lark grammar that does not define `{name[:40]}`")
        return self._definitions[name]

    def _nodes(self, part: _Part) -> Nodes:
        """Of one of the user's terminals."""
        self._rules.work.spend(4)
        match part:
            case _Text(nodes):
                self._rules.work.spend(len(nodes))
                return nodes
            case _Repeated(inner, least, most):
                return (Loop(self._nodes(inner), least, most),)
            case _Choice(branches):
                ways = [tuple(n for each in b for n in self._nodes(each)) for b in branches]
                return ways[0] if len(ways) == 1 else (Either(tuple(ways)),)
        if part in self._open or not part.isupper():
            raise GrammarError(f"has a Lark grammar with a terminal that holds `{part[:40]}`")
        self._open.add(part)
        nodes = self._nodes(self._definition(part))
        self._open.remove(part)
        return nodes

    def _inline(self, part: _Part) -> Terminal:
        terminals = self._terminals
        match part:
            case _Choice(branches):
                return terminals.any_of(
                    *(terminals.joined(*map(self._inline, b)) for b in branches)
                )
            case _Repeated(inner, least, most):
                if once := self._inline(inner):
                    return self._rules.terminal(counted(once, least, most))
                return None if least else EMPTY
            case str() if not part.isupper():
                if part not in self._inlined:
                    if part in self._open:
                        raise _Recursive
                    self._open.add(part)
                    self._inlined[part] = self._inline(self._definition(part))
                return self._inlined[part]
        return terminals.sequence(self._ignored + self._nodes(part))

    def _symbol(self, part: _Part) -> Symbol:
        rules = self._rules
        match part:
            case _Choice(branches):
                return rules.add(*([self._symbol(each) for each in b] for b in branches))
            case _Repeated(inner, least, most):
                return Repeat(rules.add([self._symbol(inner)]), least, most)
            case str() if not part.isupper():
                if part not in self._named:
                    self._named[part] = rule = rules.add()
                    rules.extend(rule, [[self._symbol(self._definition(part))]])
                return self._named[part]
        return rules.add([*self._gap, *self._split(self._nodes(part))])

    def _split(self, nodes: Nodes) -> list[Symbol]:
        """All escapes begin alike. So a terminal that may either end or take one would swallow the
        start of any other, and that part of it must be a rule."""
        rules = self._rules
        match nodes:
            case (*head, Loop(body, least, most)) if least != most and self._marked(body):
                ways = [self._split(body)]
                if most is None and len(body) == 1 and isinstance(only := body[0], Class):
                    plain = Loop((Class(without(only.chars, self._marks)),), 1, None)
                    marked = Class(common(only.chars, self._marks))
                    ways = [self._split((plain,)), self._split((marked,))]
                start = (*head, Loop(body, least, least)) if least else tuple(head)
                return [*self._split(start), Repeat(rules.add(*ways), 0, most and most - least)]
            case (*head, Either(branches) as last) if self._marked((last,)):
                return [rules.add(*(self._split((*head, *branch)) for branch in branches))]
        terminal = self._terminals.sequence(nodes)
        return [rules.add([terminal]) if terminal else rules.add()] if nodes else []

    def _marked(self, nodes: Nodes) -> bool:
        self._rules.work.spend(len(nodes))
        return any(
            (isinstance(node, Class) and common(common(node.chars, EVERY), self._marks))
            or (isinstance(node, Loop) and self._marked(node.body))
            or (isinstance(node, Either) and any(map(self._marked, node.branches)))
            for node in nodes
        )
