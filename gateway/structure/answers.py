"""Joins a request's format and tools into grammars, and puts the reasoning before them."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import CUSTOM_INPUT, Format, Tool, ToolChoice
from trunkline.gateway.structure.calls.formats import CallFormat
from trunkline.gateway.structure.calls.grammar import BREAKS, CallRules
from trunkline.gateway.structure.grammar.patterns import NotRegular
from trunkline.gateway.structure.grammar.rules import Repeat, Rule, Rules, literal
from trunkline.gateway.structure.grammar.terminals import Spelling, Terminals
from trunkline.gateway.structure.grammar.text import ANY_TEXT, text_without, texts_through
from trunkline.gateway.structure.grammar.work import GrammarError, Work
from trunkline.gateway.structure.parser import Calls, Layout
from trunkline.gateway.structure.schema.reader import read_schema
from trunkline.gateway.structure.schema.shapes import refuse_unheld
from trunkline.gateway.structure.schema.values import Style, Values
from trunkline.gateway.structure.tags import Element, exactly, tag_grammar
from trunkline.gateway.structure.thinking import AFTER_THINKING, Tags, Thinking

MAX_TOOLS = 512
MAX_WORK = 1_500_000
_JSON_KINDS = ("json_schema", "json_object")
_TOOL_NAME = re.compile(r"[\w.:/@+ -]{1,128}")
_NO_PARAMETERS = {"type": "object", "properties": {}}
_SPACE = r"/[\s\x1c-\x1f]*/"  # what the parser passes over before the reasoning

# Lark that defines the rule `answer`, or an element of xgrammar's structural tags. Free text that
# may follow reasoning also has the rule `unreasoned`, which cannot begin as reasoning does.
Grammar = str | Element


class Wish(NamedTuple):
    """All of a request that decides what follows its reasoning."""

    format: Format | None
    tools: tuple[Tool, ...]
    tool_choice: ToolChoice
    channels: bool = False  # the answer is a run of Harmony's messages


@dataclass(frozen=True)
class Answer:
    grammars: list[Grammar]  # it obeys any one of them
    layout: Layout
    ambiguous: bool = False  # its text might itself start with a thinking tag


class AnswerWriter:
    def __init__(self, form: CallFormat, style: Style, tags: Tags | None) -> None:
        self._form = form
        self._style = style
        self._tags = tags

    def answer(self, wish: Wish) -> Answer:
        rules, choice, asked = Rules(Work(MAX_WORK)), wish.tool_choice, wish.format
        tools = callable_tools(wish.tools, choice)
        with blaming(asked.field if asked and not tools else "tools"):
            if not tools and asked:
                shaped, layout = self.formatted(asked, rules)
                return Answer([written(rules, shaped)], layout, _ambiguous(asked))
            if not tools:
                unwanted = self._form.triggers([t.name for t in wish.tools]) if wish.tools else ()
                return Answer([self._free(rules, None, unwanted)], Layout())
            writer, calls = self.calls(tools, rules, parallel=choice.parallel)
            if asked is None and choice.mode == "auto":
                return Answer([self._free(rules, writer, ())], Layout(True, calls))
            root = writer.only_calls()
            if asked is None or choice.mode == "required":
                if asked:  # it has no effect, but must be well formed
                    self.formatted(asked, Rules(rules.work))
                return Answer([written(rules, root)], Layout(False, calls, calls_only=True))
            # Where a call and the format may begin alike, one lexer cannot follow both.
            apart = asked.kind not in _JSON_KINDS or self._form.unmarked
            own = Rules(rules.work) if apart else rules
            shaped, layout = self.formatted(asked, own)
            if apart or not isinstance(shaped, Rule):
                grammars = [written(own, shaped), written(rules, root)]
            else:
                grammars = [written(rules, rules.add([root], [shaped]))]
            return Answer(grammars, Layout(False, calls, layout.unheld), _ambiguous(asked))

    def calls(self, tools: list[Tool], rules: Rules, *, parallel: bool) -> tuple[CallRules, Calls]:
        writer = CallRules(self._form, rules, parallel=parallel)
        for tool in tools:
            with blaming("tools", f"The tool `{tool.name}`"):
                source = _NO_PARAMETERS if tool.parameters is None else tool.parameters
                schema = read_schema(source, rules.work)
                if tool.grammar and (named := schema.properties) and CUSTOM_INPUT in named:
                    named[CUSTOM_INPUT] = replace(
                        named[CUSTOM_INPUT], grammar=tool.grammar, only_refers=False
                    )
                unheld = writer.add_tool(tool.name, schema)
                refuse_unheld(unheld.refused if tool.strict else {})
        rules.settle()
        for name, rule in writer.arguments.items():
            if not rules.matches_any(rule):
                raise ApiError(
                    f"No object obeys the parameters of the tool `{name}`.", param="tools"
                )
        return writer, Calls(self._form, writer.signatures)

    def formatted(self, asked: Format, rules: Rules) -> tuple[Rule | Element, Layout]:
        with blaming(asked.field):
            root: Rule | Element
            if asked.kind in _JSON_KINDS:
                root, layout = self._json(asked, rules)
            else:
                root, layout = self._text(asked, rules), Layout(False)
            rules.settle()
            if isinstance(root, Rule) and not rules.matches_any(root):
                raise GrammarError(
                    "admits no answer; look for an empty `enum`, bounds that cross, or a "
                    "`required` property that cannot be written"
                )
            return root, layout

    def _json(self, asked: Format, rules: Rules) -> tuple[Rule, Layout]:
        source = asked.value if asked.kind == "json_schema" else {"type": "object"}
        schema, values = read_schema(source, rules.work), Values(rules, self._style, ordered=True)
        root = values.root((schema,))
        values.finish()
        refuse_unheld(values.unheld.refused if asked.strict else {})
        return root, Layout(False, unheld=schema if values.unheld.places else None)

    def _text(self, asked: Format, rules: Rules) -> Rule | Element:
        value = asked.value
        match asked.kind:
            case "choice":
                if not (isinstance(value, list) and value and all(type(v) is str for v in value)):
                    raise GrammarError("must list at least one string")
                return rules.add([rules.any_of(map(literal, value))])
            case "structural_tag":
                return tag_grammar(value, self._style, rules)
            case _ if not isinstance(value, str):
                raise GrammarError("must be a string")
            case "regex":
                terminals = Terminals(rules, Spelling.BARE)
                text = terminals.pattern(value, whole=True)
                return rules.add([text]) if text and terminals.matches_any(text) else rules.add()
        return {"type": "grammar", "grammar": value}

    def _free(self, rules: Rules, calls: CallRules | None, unwanted: Collection[str]) -> str:
        """Text that has any calls in it, and none of the unwanted words."""
        sections = calls.sections() if calls else {}
        text = text_without([*sections, *unwanted], rules)
        leads = list(zip(texts_through(sections, rules), sections.values(), strict=True))
        answer = rules.add()
        onward = [answer] if calls and calls.parallel else []
        if onward:
            rules.extend(answer, [[Repeat(rules.add(*leads), 0, None), text]])
        else:
            rules.extend(answer, [[text], *leads])
        if self._tags is None:
            return rules.write(answer=answer)
        reasoning = rules.terminal(f"{_SPACE} {literal(self._tags.opening)} {ANY_TEXT}")
        unreasoned = rules.add([rules.terminal(f"{text} & ~{reasoning}")])
        for lead, rest in leads:
            rules.extend(unreasoned, [[rules.terminal(f"{lead} & ~{reasoning}"), rest, *onward]])
        return rules.write(answer=answer, unreasoned=unreasoned)


def written(rules: Rules, root: Rule | Element) -> Grammar:
    return rules.write(answer=root) if isinstance(root, Rule) else root


def after_thinking(grammar: Grammar, answer: Answer, thinking: Thinking | None) -> Grammar:
    """The whole grammar. In Lark it starts with the rule `start`."""
    if thinking is None:
        return "start: answer\n" + grammar if isinstance(grammar, str) else grammar
    tags, free = thinking.tags, answer.layout.free
    opening = "" if thinking.opened else tags.opening
    after = "" if free or answer.layout.calls_only else AFTER_THINKING
    optional = not (thinking.opened or answer.ambiguous)
    if not isinstance(grammar, str):
        thought = {"type": "any_text", "excludes": [tags.closing]}
        lead = [*([exactly(opening)] if opening else []), thought, exactly(tags.closing + after)]
        return {"type": "sequence", "elements": [*lead, grammar]}
    rules = Rules(Work(MAX_WORK), "t")
    [thought_through] = texts_through([tags.closing], rules)
    space = "" if after or not opening else _SPACE if free else BREAKS
    reasoning = rules.terminal(f"{space} {literal(opening)} {thought_through}")
    start = rules.add([reasoning, literal(after), "answer"])
    if optional:
        rules.extend(start, [["unreasoned" if free else "answer"]])
    return rules.write(start=start) + grammar


def _ambiguous(asked: Format) -> bool:
    return asked.kind in ("regex", "ebnf", "structural_tag")


def callable_tools(tools: tuple[Tool, ...], choice: ToolChoice) -> list[Tool]:
    if len(tools) > MAX_TOOLS:
        raise ApiError(f"`tools` may hold at most {MAX_TOOLS}.", param="tools")
    names: set[str] = set()
    for tool in tools:
        if not _TOOL_NAME.fullmatch(tool.name):
            raise ApiError(
                f"The tool name {tool.name[:80]!r} must be 1 to 128 letters, digits, spaces or "
                "any of _-.:/@+",
                param="tools",
            )
        if tool.name in names:
            raise ApiError(f"Two tools have the name `{tool.name}`.", param="tools")
        names.add(tool.name)
    if unknown := set(choice.allowed or ()) - names:
        raise ApiError(
            f"`tool_choice` names {min(unknown)[:128]!r}, which is not among `tools`.",
            param="tool_choice",
        )
    allowed = [tool for tool in tools if choice.allowed is None or tool.name in choice.allowed]
    if choice.mode == "required" and not allowed:
        raise ApiError("`tool_choice` requires a call, but allows no tool.", param="tool_choice")
    return [] if choice.mode == "none" else allowed


@contextmanager
def blaming(field: str, subject: str = "") -> Iterator[None]:
    subject = subject or f"`{field}`"
    try:
        yield
    except GrammarError as error:
        raise ApiError(error.sentence(subject), param=field) from None
    except NotRegular as error:
        raise ApiError(f"{subject} uses {error}, which is not supported.", param=field) from None
    except RecursionError:
        raise ApiError(f"{subject} is nested too deeply.", param=field) from None
