"""Joins a request's format and tools into one grammar, and puts the reasoning before it.

A grammar here is an element of xgrammar's structural tags, which can hold a user's own.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from gateway.errors import ApiError
from gateway.request import Format, Tool, ToolChoice
from gateway.structure.calls.formats import CallFormat
from gateway.structure.calls.grammar import CallRules
from gateway.structure.grammar.patterns import NotRegular, pattern_rule
from gateway.structure.grammar.rules import Rule, Rules, literal
from gateway.structure.grammar.work import GrammarError, Work
from gateway.structure.parser import Calls, Layout
from gateway.structure.schema.model import Schema
from gateway.structure.schema.reader import read_schema
from gateway.structure.schema.values import Style, Values
from gateway.structure.thinking import AFTER_THINKING, Thinking

MAX_TOOLS = 512
MAX_WORK = 1_500_000
_TOOL_NAME = re.compile(r"[\w.:/@+ -]{1,128}")
_NO_PARAMETERS = {"type": "object", "properties": {}}

Element = dict[str, Any]


class Wish(NamedTuple):
    """All of a request that decides what follows its reasoning."""

    format: Format | None
    tools: tuple[Tool, ...]
    tool_choice: ToolChoice
    channels: bool = False  # the answer is a run of Harmony's messages


@dataclass(frozen=True)
class Answer:
    element: Element
    layout: Layout
    ambiguous: bool = False  # its text might itself start with a thinking tag


class AnswerWriter:
    def __init__(self, form: CallFormat, style: Style, excludes: tuple[str, ...]) -> None:
        """Free text never holds `excludes`."""
        self._form = form
        self._style = style
        self._excludes = excludes

    def answer(self, wish: Wish) -> Answer:
        work, choice = Work(MAX_WORK), wish.tool_choice
        tools = callable_tools(wish.tools, choice)
        shaped = self.formatted(wish.format, work) if wish.format else None
        if not tools:
            triggers = self._form.triggers([tool.name for tool in wish.tools]) if wish.tools else ()
            text = {"type": "any_text", "excludes": [*self._excludes, *triggers]}
            return shaped or Answer(text, Layout())

        free = shaped is None and choice.mode == "auto"
        in_text = partial(CallRules.text_and_calls, excludes=self._excludes)
        root = in_text if free else CallRules.only_calls
        element, calls = self.calls(tools, work, root, parallel=choice.parallel)
        if shaped is None or choice.mode == "required":
            return Answer(element, Layout(free, calls, calls_only=not free))
        either = {"type": "or", "elements": [element, shaped.element]}
        return Answer(either, Layout(False, calls, shaped.layout.unheld), shaped.ambiguous)

    def calls(
        self, tools: list[Tool], work: Work, root: Callable[[CallRules], Rule], *, parallel: bool
    ) -> tuple[Element, Calls]:
        """`root` puts the markup around the tools' arguments."""
        rules = Rules(work)
        with _blaming("tools"):
            writer = CallRules(self._form, rules, parallel=parallel)
            for tool in tools:
                with _blaming("tools", f"The tool `{tool.name}`"):
                    source = _NO_PARAMETERS if tool.parameters is None else tool.parameters
                    unheld = writer.add_tool(tool.name, read_schema(source, work))
                    _refuse_unheld(unheld if tool.strict else set())
            start = root(writer)
        productive = rules.productive()
        for name, rule in writer.arguments.items():
            if rule not in productive:
                raise ApiError(
                    f"No object obeys the parameters of the tool `{name}`.", param="tools"
                )
        return _ebnf(rules.write(start, productive)), Calls(self._form, writer.signatures)

    def formatted(self, asked: Format, work: Work) -> Answer:
        with _blaming(asked.field):
            return self._formatted(asked, work)

    def _formatted(self, asked: Format, work: Work) -> Answer:
        value, rules = asked.value, Rules(work)
        match asked.kind:
            case "json_schema" | "json_object":
                source = value if asked.kind == "json_schema" else {"type": "object"}
                element, unheld = _json(source, self._style, work, strict=asked.strict)
                return Answer(element, Layout(False, unheld=unheld))
            case "choice":
                if not (isinstance(value, list) and value and all(type(v) is str for v in value)):
                    raise GrammarError("must list at least one string")
                root = rules.add(*([literal(text)] for text in dict.fromkeys(value)))
                return Answer(_written(rules, root), Layout(False))
            case "structural_tag":
                element = self._with_own_schemas(_tag_format(value), work)
            case _ if not isinstance(value, str):
                raise GrammarError("must be a string")
            case "regex":
                element = _written(rules, pattern_rule(value, rules))
            case _:
                element = _ebnf(value)
        return Answer(element, Layout(False), ambiguous=True)

    def _with_own_schemas(self, node: Any, work: Work) -> Any:
        """No parser knows where a tag's JSON lies, so its grammar must hold all of the schema."""
        work.spend(1)
        if isinstance(node, list):
            return [self._with_own_schemas(each, work) for each in node]
        if not isinstance(node, dict):
            return node
        if node.get("type") == "json_schema" and node.get("style", "json") == "json":
            return _json(node.get("json_schema"), self._style, work, strict=True)[0]
        if "json_schema" in node:
            raise GrammarError("has a schema in a `style` other than json, which is not supported")
        return {key: self._with_own_schemas(each, work) for key, each in node.items()}


def after_thinking(answer: Answer, thinking: Thinking) -> Element:
    tags, free = thinking.tags, answer.layout.free
    thought = {"type": "any_text", "excludes": [tags.closing], "max_tokens": thinking.budget}
    opening = [] if thinking.opened else [exactly(tags.opening)]
    closing = exactly(tags.closing + ("" if free else AFTER_THINKING))
    lead: Element = {"type": "sequence", "elements": [*opening, thought, closing]}
    if not (thinking.opened or answer.ambiguous):
        lead = {"type": "optional", "content": lead}
    return {"type": "sequence", "elements": [lead, answer.element]}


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


def _json(source: Any, style: Style, work: Work, *, strict: bool) -> tuple[Element, Schema | None]:
    """The grammar, and the schema if a finished answer must still be checked against it."""
    schema, rules = read_schema(source, work), Rules(work)
    values = Values(rules, style)
    root = values.rule((schema,))
    values.finish()
    values.fuse_strings()
    _refuse_unheld(values.unheld if strict else set())
    return _written(rules, root), schema if values.unheld else None


def _tag_format(value: Any) -> Any:
    if isinstance(value, dict) and isinstance(value.get("format"), dict):
        return value["format"]
    try:
        tags = [
            {
                "type": "tag",
                "begin": tag["begin"],
                "content": {"type": "json_schema", "json_schema": tag["schema"]},
                "end": tag["end"],
            }
            for tag in value["structures"]
        ]
        return {"type": "triggered_tags", "triggers": value["triggers"], "tags": tags}
    except (KeyError, TypeError):
        raise GrammarError(
            "needs a `format`, or `triggers` and `structures` with `begin`, `schema` and `end`"
        ) from None


def _refuse_unheld(keywords: set[str]) -> None:
    if keywords:
        listed = " and ".join(f"`{keyword}`" for keyword in sorted(keywords))
        raise GrammarError(
            f"uses {listed} in a way that no grammar can enforce. Simplify the schema, or leave "
            "`strict` off to have the finished value checked instead"
        )


def _written(rules: Rules, root: Rule) -> Element:
    productive = rules.productive()
    if root not in productive:
        raise GrammarError(
            "admits no answer; look for an empty `enum`, bounds that cross, or a `required` "
            "property that cannot be written"
        )
    return _ebnf(rules.write(root, productive))


def _ebnf(grammar: str) -> Element:
    return {"type": "grammar", "grammar": grammar}


def exactly(text: str) -> Element:
    return {"type": "const_string", "value": text}


@contextmanager
def _blaming(field: str, subject: str = "") -> Iterator[None]:
    subject = subject or f"`{field}`"
    try:
        yield
    except GrammarError as error:
        raise ApiError(f"{subject} {error}.", param=field) from None
    except NotRegular as error:
        raise ApiError(f"{subject} uses {error}, which is not supported.", param=field) from None
    except RecursionError:
        raise ApiError(f"{subject} is nested too deeply.", param=field) from None
