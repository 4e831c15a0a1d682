"""Tells a model of its tools, and of past calls, where the chat template does not or cannot."""

import json
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from typing import Any

from msgspec.structs import replace

from trunkline.gateway.request import Conversation, Message, PastCall, Tool
from trunkline.gateway.structure.calls.formats import Arguments, CallFormat, Tagged
from trunkline.gateway.structure.grammar.quotes import BARE_KEY, DELIMITER
from trunkline.gateway.structure.schema.values import Style


def with_tools_described(conversation: Conversation, form: CallFormat) -> Conversation:
    example = written_calls(form, [PastCall("", "TOOL_NAME", '{"parameter": "value"}')])
    text = "\n".join(
        [
            "You can call these tools:",
            *map(describe_tool, conversation.tools),
            "",
            "To call one, write exactly this, with its name and arguments:",
            example,
        ]
    )
    messages = conversation.messages
    if messages and messages[0].role in ("system", "developer"):
        first = replace(messages[0], content=f"{messages[0].content}\n\n{text}")
        return replace(conversation, messages=(first, *messages[1:]), tools=())
    return replace(conversation, messages=(Message("system", text), *messages), tools=())


def with_calls_as_text(message: Message, form: CallFormat) -> Message:
    text = f"{message.content}\n{written_calls(form, message.calls)}".lstrip("\n")
    return replace(message, content=text, calls=())


def with_numbered_ids(conversation: Conversation, numbered: str) -> Conversation:
    """Such a model reads a past call's name from its id, and goes on counting."""
    ids: dict[str | None, list[str]] = {}  # of the calls that await results; clients reuse ids
    messages, numbers = [], count()
    for message in conversation.messages:
        if message.calls:
            ids |= {call.id: [] for call in message.calls}
            calls = []
            for call in message.calls:
                ids[call.id].append(own := numbered.format(name=call.name, number=next(numbers)))
                calls.append(replace(call, id=own))
            message = replace(message, calls=tuple(calls))
        elif waiting := ids.get(message.call_id):
            message = replace(message, call_id=waiting.pop(0))
        messages.append(message)
    return replace(conversation, messages=tuple(messages))


def describe_tool(tool: Tool) -> str:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return _json({key: value for key, value in fields.items() if value is not None})


def written_calls(form: CallFormat, calls: Iterable[PastCall]) -> str:
    texts = [_call(form, call) for call in calls]
    bodies = texts if form.separator is None else [form.separator.join(texts)]
    return form.joiner.join(form.marker + form.opening + body + form.closing for body in bodies)


def _call(form: CallFormat, call: PastCall) -> str:
    name = call.name
    if (call_id := form.call_id) and call_id.numbered:
        number = call.id.rpartition(call_id.marker)[2]
        name += call_id.marker + (number if number.isdecimal() else "0")
    arguments = call.arguments or "{}"
    if form.arguments is not Arguments.OBJECT or form.style is Style.DELIMITED:
        with suppress(ValueError, AttributeError, RecursionError):  # it may have been cut off
            arguments = _arguments(form, json.loads(arguments))
    return form.before_name + name + form.after_name + arguments + form.after_arguments


def _arguments(form: CallFormat, values: dict[str, Any]) -> str:
    members, style = values.items(), form.style
    match form.arguments:
        case Arguments.OBJECT:
            return _literal(values, style)
        case Arguments.KEYWORDS:
            return ", ".join(f"{key}={_literal(value, style)}" for key, value in members)
        case Tagged() as tagged:
            return "".join(_element(tagged, key, value) for key, value in members)


def _element(tagged: Tagged, key: str, value: Any) -> str:
    bare = isinstance(value, str)
    text = tagged.before_string + value if bare else tagged.before_other + _json(value)
    return tagged.before_key + key + tagged.after_key + text + tagged.after_value


def _literal(value: Any, style: Style) -> str:
    """In Python, whose strings are written as JSON's, or in Gemma's notation."""
    delimited = style is Style.DELIMITED
    comma, colon = (",", ":") if delimited else (", ", ": ")
    if isinstance(value, dict):
        keys = (k if delimited and BARE_KEY.fullmatch(k) else _literal(k, style) for k in value)
        items = (_literal(item, style) for item in value.values())
        return "{" + comma.join(map(colon.join, zip(keys, items, strict=True))) + "}"
    if isinstance(value, list):
        return "[" + comma.join(_literal(item, style) for item in value) + "]"
    if isinstance(value, str):
        return DELIMITER + value + DELIMITER if delimited else _json(value)
    return _json(value) if delimited else repr(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
