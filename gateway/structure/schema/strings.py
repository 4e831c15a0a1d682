"""Which strings a shape admits, and a terminal for their characters."""

from typing import NamedTuple

from trunkline.gateway.structure.grammar.patterns import Class, Loop, NotRegular, read_pattern
from trunkline.gateway.structure.grammar.terminals import Terminal, Terminals
from trunkline.gateway.structure.schema.checker import searchable
from trunkline.gateway.structure.schema.formats import FORMATS
from trunkline.gateway.structure.schema.model import Span
from trunkline.gateway.structure.schema.shapes import Shape, Unheld, tightest

MAX_COUNTED = 8192  # characters; the lexer takes a state for each, so longer limits are checked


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

    def terminal(self, terminals: Terminals, unheld: Unheld) -> Terminal:
        least, most = self.length
        if most is not None and most < least:
            return None
        if most is not None and most > MAX_COUNTED:
            unheld.defer("maxLength")
            most = None
        if least > MAX_COUNTED:
            unheld.defer("minLength")
            least = 0
        if self.excluded:
            terminals = terminals.exact
        result, plain = terminals.of_length(least, most), True
        bounded = bool(least or most is not None)
        sources = [("pattern", text) for text in self.patterns]
        for keyword, text in sources + [("format", f"^({FORMATS[f]})$") for f in self.formats]:
            try:
                if plain and (run := _run(text, Span(least, most), terminals)):
                    both: Terminal = run
                elif (both := terminals.pattern(text)) and (bounded or not plain):
                    both = terminals.all_of(result, both)
                if both and terminals.matches_any(both):
                    result, plain = both, False
                # Validators hold the pattern; Zod's `time`, for one, has no zone as the format has.
                elif keyword == "pattern" or plain:
                    return None
            except NotRegular:
                searchable(text)  # the finished answer will be checked with it
                unheld.add(keyword)
        if not self.excluded:
            return result
        words = terminals.rules.any_of(map(terminals.text, sorted(self.excluded)))
        others = terminals.rules.terminal(f"{result} & ~{words}")
        try:
            return others if (plain and most != 0) or terminals.matches_any(others) else None
        except NotRegular:
            unheld.add("not")
            return result


def _run(pattern: str, length: Span, terminals: Terminals) -> Terminal:
    """For a pattern that repeats one class. Its masks are ten times quicker without `&`."""
    match read_pattern(pattern, terminals.rules.work) if length != Span() else ():
        case ("^", Loop((Class(chars),), least, most), "$") if chars:
            least, most = tightest([length, Span(least, most)])
            if most is None or least <= most:
                return terminals.of_length(least, most, chars)
    return None
