"""The grammar of an answer in Harmony: reasoning, a preamble, then one call or the final text."""

from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Tool
from trunkline.gateway.structure.answers import (
    MAX_WORK,
    Answer,
    AnswerWriter,
    Grammar,
    Wish,
    blaming,
    callable_tools,
    written,
)
from trunkline.gateway.structure.calls.grammar import CallRules
from trunkline.gateway.structure.grammar.rules import Repeat, Rule, Rules, Symbols, literal
from trunkline.gateway.structure.grammar.text import text_without, texts_through
from trunkline.gateway.structure.grammar.work import Work
from trunkline.gateway.structure.harmony_markup import (
    ANALYSIS,
    COMMENTARY,
    CONTENT_TYPES,
    END,
    FINAL,
    MARKS,
    MESSAGE,
    NEXT,
    PYTHON,
    TO,
    recipient,
)
from trunkline.gateway.structure.parser import Layout
from trunkline.gateway.structure.tags import exactly
from trunkline.gateway.structure.thinking import Thinking


def answer_in_channels(writer: AnswerWriter, wish: Wish) -> Answer:
    rules, required, asked = Rules(Work(MAX_WORK)), wish.tool_choice.mode == "required", wish.format
    tools = callable_tools(wish.tools, wish.tool_choice)
    if spaced := [tool.name for tool in tools if " " in tool.name]:
        raise ApiError(
            f"This model cannot name the tool {spaced[0]!r}; remove the spaces.", param="tools"
        )
    grammars: list[Grammar] = []
    endings: list[Symbols] = []
    calls = None
    headers = [FINAL + kind + MESSAGE for kind in ("", *(CONTENT_TYPES[:2] if asked else ()))]
    with blaming("tools" if tools or not asked else asked.field):
        body, layout = (
            writer.formatted(asked, rules)
            if asked
            else (rules.add([text_without(MARKS, rules)]), Layout())
        )
        if not isinstance(body, Rule) and not required:
            header = {"type": "or", "elements": list(map(exactly, headers))}
            grammars.append({"type": "sequence", "elements": [header, body]})
        elif isinstance(body, Rule) and not required:
            endings.append([rules.any_of(map(literal, headers)), body])
        if tools:
            call_rules, calls = writer.calls(tools, rules, parallel=False)
            endings.append([_one_call(tools, call_rules)])
        if endings:
            root = rules.add(*endings)
            if tools and not (required or asked):
                root = rules.add([Repeat(_message(COMMENTARY, rules), 0, 1), root])
            grammars.append(written(rules, root))
    return Answer(grammars, Layout(layout.free, calls, layout.unheld, channels=True))


def after_analysis(grammar: Grammar, _answer: Answer, thinking: Thinking | None) -> Grammar:
    """A budget holds for one message, so with a budget there is no second."""
    most = 0 if thinking is None else None if thinking.budget is None else 1
    if isinstance(grammar, str):
        rules = Rules(Work(MAX_WORK), "t")
        start = rules.add([Repeat(_message(ANALYSIS, rules), 0, most), "answer"])
        return rules.write(start=start) + grammar
    if most == 0:
        return grammar
    parts = [exactly(ANALYSIS + MESSAGE), {"type": "any_text", "excludes": MARKS}, exactly(NEXT)]
    messages = {"type": "optional" if most else "star"}
    lead = messages | {"content": {"type": "sequence", "elements": parts}}
    return {"type": "sequence", "elements": [lead, grammar]}


def _message(channel: str, rules: Rules) -> Rule:
    [body] = texts_through([END], rules, [mark for mark in MARKS if mark != END])
    return rules.add([literal(channel + MESSAGE), body, literal(NEXT.removeprefix(END))])


def _one_call(tools: list[Tool], calls: CallRules) -> Rule:
    """The model addresses a tool in several ways, and forcing one would only mislead it."""
    rules, call = calls.rules, calls.rules.add()
    channel = rules.any_of([literal(COMMENTARY), literal(ANALYSIS)])
    kind = rules.any_of(literal(kind + MESSAGE) for kind in CONTENT_TYPES)
    for tool in tools:
        to = literal(TO + (name := recipient(tool)))
        body = text_without(MARKS, rules) if name == PYTHON else calls.arguments[tool.name]
        rules.extend(call, [[rules.terminal(f"({channel} {to} | {to} {channel}) {kind}"), body]])
    return call
