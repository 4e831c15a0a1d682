"""The rules of a format's calls."""

import re
from collections.abc import Callable

from gateway.structure.calls.formats import XML_END, XML_KEY, Arguments, CallFormat
from gateway.structure.calls.signature import Parameter, Signature
from gateway.structure.grammar.automata import TooManyStates, as_rule, intersection
from gateway.structure.grammar.patterns import pattern_automaton
from gateway.structure.grammar.rules import (
    FreeText,
    Repeat,
    Rule,
    Rules,
    Symbols,
    counted,
    literal,
)
from gateway.structure.grammar.work import GrammarError
from gateway.structure.schema.model import Schema
from gateway.structure.schema.objects import Extra, Notation, object_rule
from gateway.structure.schema.shapes import Schemas
from gateway.structure.schema.strings import Strings, must_count
from gateway.structure.schema.values import Style, Values

_BARE_KEY = re.compile(r"[^=()<>,\n]+")
_EXTRA_KEY = r"[A-Za-z_]\w*"
_NO_CLOSING_TAG = r"([^<]|<+[^</])*<*"
_UNTAGGED = "[^<]"
_IN_LINE = r"[^<\n]"  # a counted class that overlaps what follows takes 20 s to compile
_TAG_START = '"<" [^</]'


class CallRules:
    """Add every tool that may be called, then take `only_calls`, `text_and_calls` or `finished`."""

    def __init__(self, form: CallFormat, rules: Rules, *, parallel: bool) -> None:
        self._form = form
        self.rules = rules
        self._parallel = parallel
        style = Style.PYTHON if form.arguments is Arguments.KEYWORDS else Style.ONE_LINE
        self._values = Values(rules, style)
        self.arguments: dict[str, Rule] = {}
        self.signatures: dict[str, Signature] = {}

    def add_tool(self, name: str, schema: Schema) -> set[str]:
        """Returns the keywords that the rules do not hold."""
        values, rules = self._values, self.rules
        values.unheld.clear()
        self.signatures[name] = signature = Signature()
        notation = self._notation(signature)
        shapes = [shape for shape in values.shapes.of([schema]) if "object" in shape.kinds]
        outlines = [values.outliner.outline(shape, closed=True) for shape in shapes]
        self.arguments[name] = rules.add(*([object_rule(o, notation, rules)] for o in outlines))
        values.finish()
        if any(shape.values is not None for shape in shapes):
            values.unheld.add("enum")
        ambiguous = self._form.arguments is Arguments.XML and len(shapes) > 1
        if values.unheld or ambiguous:
            signature.unheld = schema
        return set(values.unheld)

    def finished(self) -> dict[str, Rule]:
        """The rule of each tool's arguments."""
        self._values.fuse_strings()
        return self.arguments

    def only_calls(self) -> Rule:
        form, add = self._form, self.rules.add
        section = add(*((literal(trigger), rule) for trigger, rule in self._triggers()))
        if form.separator is not None or not self._parallel:
            return section
        return add([section, Repeat(add([literal(form.joiner), section]), 0, None)])

    def text_and_calls(self, excludes: tuple[str, ...]) -> Rule:
        return self.rules.add([FreeText(excludes, self._triggers(), resumes=self._parallel)])

    def _triggers(self) -> tuple[tuple[str, Rule], ...]:
        """Each text that begins a section, with the rule for the rest of that section."""
        arguments = self.finished()
        form, add = self._form, self.rules.add
        after = literal(form.after_arguments)
        named = add(*((literal(t + form.after_name), rule) for t, rule in arguments.items()))
        call: Symbols = [literal(form.before_name), named, after]
        end: Symbols = [literal(form.closing)]
        if form.separator is not None and self._parallel:
            end = [Repeat(add([literal(form.separator), *call]), 0, None), *end]
        marked = add(['" "?' if form.padded else '""', literal(form.opening), *call, *end])
        unnamed = {form.other_start: add([named, after, *end]), form.marker: marked}
        head = literal(form.after_name[1:])
        return tuple(
            (trigger, add([head, arguments[tool], after, *end]) if tool else unnamed[trigger])
            for trigger, tool in form.triggers(list(self.arguments)).items()
        )

    def _notation(self, signature: Signature) -> Notation:
        def member(name: str, schemas: Schemas) -> Symbols:
            if not _BARE_KEY.fullmatch(name):
                raise GrammarError(f"has the parameter {name[:40]!r}, which this model cannot name")
            return write(
                [literal(name)], schemas, signature.parameters.setdefault(name, Parameter())
            )

        def extra(members: Extra) -> Symbols:
            keys = pattern_automaton(_EXTRA_KEY, self.rules.work, whole=True)
            try:
                keys = intersection(keys, members.keys, self.rules.work) if members.keys else keys
            except TooManyStates:
                return [self.rules.add()]
            return write([as_rule(keys, self.rules)], members.schemas, signature.extra)

        write: Callable[[Symbols, Schemas, Parameter], Symbols]
        match self._form.arguments:
            case Arguments.JSON:
                return self._values.notation
            case Arguments.KEYWORDS:
                write, separator = self._keyword, ['", "']
            case Arguments.XML:
                write, separator = self._element, []
        return Notation([], [], separator, [], member, extra)

    def _keyword(self, key: Symbols, schemas: Schemas, _parameter: Parameter) -> Symbols:
        return [*key, '"="', self._values.rule(schemas)]

    def _element(self, key: Symbols, schemas: Schemas, parameter: Parameter) -> Symbols:
        values = self._values
        bare: list[Symbols] = []
        coded: list[Symbols] = []
        for shape in values.shapes.of(schemas):
            for value in values.literals(schemas, shape):
                if not isinstance(value, str):
                    coded.append([literal(values.text(value) + XML_END)])
                    if value is None or isinstance(value, bool):  # as the template writes them
                        coded.append([literal(f"{value}{XML_END}")])
                elif XML_END.strip() not in value:
                    bare.append([literal(value + XML_END)])
            for kind in values.kinds(shape):
                if kind == "string":
                    bare.append(self._bare(values.strings(shape)))
                else:
                    coded.append([values.kind_rule(shape, kind), literal(XML_END)])
        parameter.bare |= bool(bare)
        if coded:
            parameter.coded.append(schemas)
        return [literal(XML_KEY[0]), *key, literal(XML_KEY[1]), self.rules.add(*bare, *coded)]

    def _bare(self, strings: Strings) -> Symbols:
        rules, end = self.rules, literal(XML_END)
        free = rules.add([FreeText((XML_END.strip(),))])
        if automaton := strings.automaton(rules.work, self._values.unheld):
            untagged = pattern_automaton(_NO_CLOSING_TAG, rules.work, whole=True)
            try:
                return [as_rule(intersection(automaton, untagged, rules.work), rules, end=[end])]
            except TooManyStates:
                self._values.unheld.add("pattern" if strings.patterns else "format")
                return [free, end]
        least, most = strings.length
        if most is not None and most < least:
            return [rules.add()]
        if must_count(least, most):
            return [counted(_IN_LINE, least, most), end]
        if most is None:
            start = [_UNTAGGED] * max(least - 1, 0)
            return (
                [*start, rules.add([_UNTAGGED], [_TAG_START]), free, end] if least else [free, end]
            )
        rest = rules.add([])
        rules.extend(rest, [[_UNTAGGED, rest], [_TAG_START, rest]])
        # The budget may run out just after a `<`.
        return [rules.add([*[_UNTAGGED] * least, rest], longest=most - 1), end]
