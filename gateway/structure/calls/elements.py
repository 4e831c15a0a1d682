"""The rules of arguments between tags, where a string is written bare and other values coded."""

from trunkline.gateway.structure.calls.formats import Tagged
from trunkline.gateway.structure.calls.signature import Parameter
from trunkline.gateway.structure.grammar.chars import EVERY, chars_of, without
from trunkline.gateway.structure.grammar.lark import input_symbol
from trunkline.gateway.structure.grammar.members import Markup, Member
from trunkline.gateway.structure.grammar.patterns import NotRegular
from trunkline.gateway.structure.grammar.rules import Symbol, Symbols, literal
from trunkline.gateway.structure.grammar.terminals import Spelling, Terminals
from trunkline.gateway.structure.grammar.text import NOTHING, lacking, text_without
from trunkline.gateway.structure.schema.shapes import Schemas, Shape
from trunkline.gateway.structure.schema.strings import MAX_COUNTED, Strings
from trunkline.gateway.structure.schema.values import Values


class Elements:
    """A value ends only where its closing tag is followed by the next key's opening or by the end
    of the arguments, so that a string may hold that tag."""

    def __init__(self, values: Values, tagged: Tagged, closing: str) -> None:
        self._values, self._rules = values, values.rules
        self._bare = Terminals(values.rules, Spelling.BARE)
        self._tagged = tagged
        self._tag = tagged.after_value.strip()
        self._ends = tagged.after_value + tagged.before_key, tagged.after_value + closing
        # Rules, since a literal would be joined to what follows and become another terminal.
        starts = tagged.before_string, tagged.before_other
        self._starts = [[values.rules.add([literal(start)])] if start else [] for start in starts]
        empty = values.rules.any_of([literal(closing), literal(tagged.empty + closing)])
        self.markup = Markup([empty], [literal(tagged.before_key)], [], [])

    def member(self, key: str, schemas: Schemas, parameter: Parameter) -> Member:
        values, tagged = self._values, self._tagged
        values.unheld.place = schemas[0].place if schemas else ""
        bare: list[list[Symbols]] = []  # each before the one end, and before the other
        coded: list[Symbol | None] = []
        for shape in values.shapes.of(schemas):
            # Any text would pass as a string, so a missing `type` is taken from the other keywords.
            for value in values.literals(schemas, shape, shape.meant):
                if not isinstance(value, str):
                    coded.append(values.constant(value))
                    if tagged.python_words and (value is None or isinstance(value, bool)):
                        coded.append(literal(str(value)))
                elif not any(end in value + self._ends[0][:-1] for end in self._ends):
                    bare.append(self._ended(literal(value)))
            for kind in values.kinds(shape, shape.meant):
                if kind == "string":
                    bare += self._strings(shape)
                else:
                    coded.append(values.of_kind(shape, kind))
        ways = [self._ended(symbol) for symbol in coded if symbol is not None]
        parameter.bare |= bool(bare)
        if ways:
            parameter.coded.append(schemas)
        starts = zip(self._starts, (bare, ways), strict=True)
        whole = [[[*start, *ended] for ended in way] for start, each in starts for way in each]
        more, last = (values.union(way[k] for way in whole) for k in (0, 1))
        return Member(key, [more], [last])

    def _ended(self, symbol: Symbol) -> list[Symbols]:
        if isinstance(symbol, str):
            return [[self._rules.terminal(f"{symbol} {literal(end)}")] for end in self._ends]
        # The first character stands alone, since the rule's last terminal may begin with it too.
        return [[symbol, self._rules.add([literal(e[0])]), literal(e[1:])] for e in self._ends]

    def _strings(self, shape: Shape) -> list[list[Symbols]]:
        rules, bare = self._rules, self._bare
        strings = self._values.strings(shape)
        if shape.grammar:
            body = input_symbol(shape.grammar, bare)
        else:
            body = strings.terminal(bare, self._values.unheld)
        if not isinstance(body, str):
            return [] if body is None else [self._ended(body)]
        plain = not shape.grammar and strings == Strings(length=strings.length)
        text = lacking(body, self._ends, rules)
        try:
            if not (plain or bare.matches_any(text)):
                return []
        except NotRegular:
            self._values.unheld.add("pattern")
            text = lacking(bare.of_length(), self._ends, rules)
        ways = [self._ended(text)]
        if plain:
            most = strings.length.most
            ways.append(self._hint(None if most is None or most > MAX_COUNTED else most))
        return ways

    def _hint(self, most: int | None) -> list[Symbols]:
        """An alternative that never ends, and admits nothing that a string does not. Its form lets
        llguidance admit most tokens at once, which makes a mask ten times quicker."""
        if most is None:
            start = text_without([self._tag], self._rules)
        else:
            start = self._bare.of_length(0, most, without(EVERY, chars_of(self._tag[0])))
        return [[self._rules.add([start]), self._rules.terminal(NOTHING)]] * 2
