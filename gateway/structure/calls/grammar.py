"""The rules of a format's calls."""

import re
from collections.abc import Callable

from trunkline.gateway.structure.calls.elements import Elements
from trunkline.gateway.structure.calls.formats import Arguments, CallFormat, Tagged
from trunkline.gateway.structure.calls.signature import Parameter, Signature
from trunkline.gateway.structure.grammar.members import Markup, Member
from trunkline.gateway.structure.grammar.rules import Repeat, Rule, Rules, Symbols, literal
from trunkline.gateway.structure.grammar.terminals import Spelling, Terminals
from trunkline.gateway.structure.grammar.work import GrammarError
from trunkline.gateway.structure.schema.model import Schema
from trunkline.gateway.structure.schema.objects import Extra, Notation, object_rule
from trunkline.gateway.structure.schema.shapes import Schemas, Unheld
from trunkline.gateway.structure.schema.values import Values

BREAKS = r"/\n{0,3}/"  # templates differ in how many they put before calls
_KEYWORD, _EXTRA_KEYWORD = r"[^=()<>,\n]+", "[A-Za-z_][A-Za-z0-9_]*"


class CallRules:
    """Add every tool that may be called, then take `only_calls`, `sections` or `arguments`."""

    def __init__(self, form: CallFormat, rules: Rules, *, parallel: bool) -> None:
        self._form = form
        self.rules = rules
        self.parallel = parallel
        self._values = Values(rules, form.style, ordered=False)
        self.arguments: dict[str, Rule] = {}  # with the format's `after_arguments`
        self.signatures: dict[str, Signature] = {}

    def add_tool(self, name: str, schema: Schema) -> Unheld:
        values, rules, form = self._values, self.rules, self._form
        values.outliner.unheld = Unheld()
        self.signatures[name] = signature = Signature()
        notation = self._notation(signature)
        after = [literal(form.after_arguments)] if form.arguments is Arguments.OBJECT else []
        if form.trailer:
            after = [rules.terminal(f"/{form.trailer}/? {after[0]}")]
        shapes = [shape for shape in values.shapes.of([schema]) if "object" in shape.kinds]
        outlines = [
            o for s in shapes for o in values.outliner.outlines(s, notation.keys, closed=True)
        ]
        objects = [object_rule(outline, notation, rules, ordered=False) for outline in outlines]
        self.arguments[name] = rules.add([rules.add(*([rule] for rule in objects)), *after])
        values.finish()
        if any(shape.values is not None for shape in shapes):
            values.unheld.add("enum")
        # A parser tells a bare string from other values by the parameter alone.
        parameters = *signature.parameters.values(), signature.extra
        ambiguous = isinstance(form.arguments, Tagged) and (
            len(outlines) > 1
            or any(len(outline.extras) > 1 for outline in outlines)
            or any(parameter.bare and parameter.coded for parameter in parameters)
        )
        if values.unheld.places or ambiguous:
            signature.unheld = schema
        return values.unheld

    def only_calls(self) -> Rule:
        form, add, sections = self._form, self.rules.add, self.sections().items()
        terminal = self.rules.terminal
        section = add(*((terminal(f"{BREAKS} {literal(start)}"), rule) for start, rule in sections))
        if form.separator is not None or not self.parallel:
            return section
        further = add(*((literal(form.joiner + trigger), rule) for trigger, rule in sections))
        # Some models end each call with a line break, which must not commit them to another.
        end = [Repeat(add([literal("\n")]), 0, 1)] if form.joiner == "\n" else []
        return add([section, Repeat(further, 0, None), *end])

    def sections(self) -> dict[str, Rule]:
        """Each text that begins a section, with the rule for the rest of that section."""
        form, add = self._form, self.rules.add

        def call(before: str) -> Rule:
            named = self.arguments.items()
            return add(*((self._head(before + tool), rule) for tool, rule in named))

        end: Symbols = [literal(form.closing)]
        if form.separator is not None and self.parallel:
            end = [Repeat(call(form.separator + form.before_name), 0, None), *end]
        sections = {}
        for trigger, tool in form.triggers(list(self.arguments)).items():
            if tool is not None:
                sections[trigger] = add([literal(form.after_name[1:]), self.arguments[tool], *end])
            elif trigger == form.marker:
                spaces = ("", " ") if form.padded else ("",)
                starts = (space + form.opening + form.before_name for space in spaces)
                sections[trigger] = add(*([call(start), *end] for start in starts))
            else:
                sections[trigger] = add([call(""), *end])
        return sections

    def _head(self, through_name: str) -> str:
        call_id, after = self._form.call_id, self._form.after_name
        if call_id is None:
            return literal(through_name + after)
        id_ = f"({literal(call_id.marker)} /{call_id.pattern}/){'' if call_id.numbered else '?'}"
        return self.rules.terminal(f"{literal(through_name)} {id_} {literal(after)}")

    def _notation(self, signature: Signature) -> Notation:
        form, values, rules = self._form, self._values, self.rules
        write: Callable[[str, Schemas, Parameter], Member]
        match form.arguments:
            case Arguments.OBJECT:
                return values.notation
            case Arguments.KEYWORDS:
                closing = [literal(form.after_arguments)]
                markup, write = Markup(closing, [], ['", "'], closing), self._keyword
                after_key, declared, undeclared = "=", _KEYWORD, _EXTRA_KEYWORD
            case Tagged(after_key=after_key) as tagged:
                elements = Elements(values, tagged, form.after_arguments)
                markup, write = elements.markup, elements.member
                declared = undeclared = rf"[^{after_key[0]}\n]+"

        def member(name: str, schemas: Schemas) -> Member:
            if not re.fullmatch(declared, name):
                raise GrammarError(f"has the parameter {name[:40]!r}, which this model cannot name")
            parameter = signature.parameters.setdefault(name, Parameter())
            return write(literal(name + after_key), schemas, parameter)

        def extra(members: Extra) -> Member | None:
            key = rules.terminal(f"{members.keys} & /{undeclared}/")
            if not keys.matches_any(key):
                return None
            key = rules.terminal(f"{key} {literal(after_key)}")
            return write(key, members.schemas, signature.extra)

        keys = Terminals(rules, Spelling.BARE)
        return Notation(markup, keys, member, extra)

    def _keyword(self, key: str, schemas: Schemas, _parameter: Parameter) -> Member:
        return Member(key, [self._values.symbol(schemas)])
