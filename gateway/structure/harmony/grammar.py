"""The grammar of an answer in Harmony: reasoning, a preamble, then one call or the final text."""

from functools import partial

from gateway.errors import ApiError
from gateway.request import Tool
from gateway.structure.answers import (
    MAX_WORK,
    Answer,
    AnswerWriter,
    Element,
    Wish,
    callable_tools,
    exactly,
)
from gateway.structure.calls.grammar import CallRules
from gateway.structure.grammar.rules import FreeText, Rule, Rules, Symbols, literal
from gateway.structure.grammar.work import Work
from gateway.structure.harmony.markup import (
    ANALYSIS,
    COMMENTARY,
    CONTENT_TYPES,
    FINAL,
    MARKS,
    MESSAGE,
    NEXT,
    PYTHON,
    TO,
    recipient,
)
from gateway.structure.parser import Layout
from gateway.structure.thinking import Thinking

_TEXT = {"type": "any_text", "excludes": MARKS}


def answer_in_channels(writer: AnswerWriter, wish: Wish) -> Answer:
    work, required = Work(MAX_WORK), wish.tool_choice.mode == "required"
    tools = callable_tools(wish.tools, wish.tool_choice)
    if spaced := [tool.name for tool in tools if " " in tool.name]:
        raise ApiError(
            f"This model cannot name the tool {spaced[0]!r}; remove the spaces.", param="tools"
        )
    text = writer.formatted(wish.format, work) if wish.format else Answer(_TEXT, Layout())
    kinds = CONTENT_TYPES[:2] if wish.format else ()
    header = _any_of([exactly(FINAL + kind + MESSAGE) for kind in ("", *kinds)])
    element, calls = _sequence(header, text.element), None
    if tools:
        call, calls = writer.calls(tools, work, partial(_one_call, tools), parallel=False)
        element = call if required else _any_of([call, element])
        if not (required or wish.format):
            preamble = _sequence(exactly(COMMENTARY + MESSAGE), _TEXT, exactly(NEXT))
            element = _sequence({"type": "optional", "content": preamble}, element)
    return Answer(element, Layout(text.layout.free, calls, text.layout.unheld, channels=True))


def after_analysis(answer: Answer, thinking: Thinking) -> Element:
    """A budget holds for one message, so with a budget there is no second."""
    body = _TEXT | {"max_tokens": thinking.budget}
    message = _sequence(exactly(ANALYSIS + MESSAGE), body, exactly(NEXT))
    repeat = "star" if thinking.budget is None else "optional"
    return _sequence({"type": repeat, "content": message}, answer.element)


def _one_call(tools: list[Tool], calls: CallRules) -> Rule:
    """The model addresses a tool in several ways, and forcing one would only mislead it."""
    rules, arguments = calls.rules, calls.finished()
    channel = _one_of(rules, COMMENTARY, ANALYSIS)
    kind = _one_of(rules, *(kind + MESSAGE for kind in CONTENT_TYPES))

    def addressed(*after_name: Rule) -> Symbols:
        named = rules.add()
        for tool in tools:
            name = recipient(tool)
            body = rules.add([FreeText(MARKS)]) if name == PYTHON else arguments[tool.name]
            rules.extend(named, [[literal(name), *after_name, body]])
        return [literal(TO), named]

    return rules.add([channel, *addressed(kind)], addressed(channel, kind))


def _one_of(rules: Rules, *texts: str) -> Rule:
    return rules.add(*([literal(text)] for text in texts))


def _any_of(elements: list[Element]) -> Element:
    return {"type": "or", "elements": elements}


def _sequence(*elements: Element) -> Element:
    return {"type": "sequence", "elements": elements}
