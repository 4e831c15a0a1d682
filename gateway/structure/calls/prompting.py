"""Tells a model of its tools, and of past calls, where the chat template does not or cannot."""

import hashlib
import json
from operator import itemgetter
from typing import Any

from msgspec.structs import replace

from gateway.request import Conversation, Message, Tool
from gateway.structure.calls.formats import XML_END, XML_KEY, Arguments, CallFormat
from gateway.structure.schema.values import python_text


def with_tools_described(conversation: Conversation, form: CallFormat) -> Conversation:
    example = _section(form, "TOOL_NAME", '{"parameter": "value"}')
    text = "\n".join(
        [
            "You can call these tools:",
            *map(_describe, conversation.tools),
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


def with_calls_as_text(conversation: Conversation, form: CallFormat) -> Conversation:
    """Results become the user's turn, several in one, since templates want turns to alternate."""
    messages: list[Message] = []
    after_result = False
    for message in conversation.messages:
        if message.calls:
            calls = (_section(form, call.name, call.arguments) for call in message.calls)
            text = f"{message.content}\n{form.joiner.join(calls)}".lstrip("\n")
            messages.append(replace(message, content=text, calls=()))
        elif message.role == "tool":
            earlier = messages.pop().content + "\n" if after_result else ""
            text = f"{earlier}<tool_response>\n{message.content}\n</tool_response>"
            messages.append(Message("user", text))
        else:
            messages.append(message)
        after_result = message.role == "tool"
    return replace(conversation, messages=tuple(messages))


def with_single_calls(conversation: Conversation) -> Conversation:
    """Each call becomes a message of its own, followed by its result."""
    messages: list[Message] = []
    for message, results in _with_results(conversation.messages):
        if len(message.calls) < 2:
            messages += message, *results
            continue
        places = {call.id: 2 * k for k, call in enumerate(message.calls)}
        first, *later = message.calls
        turns = [(0, replace(message, calls=(first,)))]
        turns += [(2 * k, Message("assistant", calls=(call,))) for k, call in enumerate(later, 1)]
        turns += [(places.get(r.call_id or "", 2 * k) + 1, r) for k, r in enumerate(results)]
        messages += (turn for _, turn in sorted(turns, key=itemgetter(0)))
    return replace(conversation, messages=tuple(messages))


def _with_results(messages: tuple[Message, ...]) -> list[tuple[Message, list[Message]]]:
    groups: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message.role == "tool" and groups:
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    return groups


def with_ids_of_length(conversation: Conversation, length: int) -> Conversation:
    """Ids that came from another model, or from a tool server's item, get a stand-in."""

    def fitting(given: str) -> str:
        digest = hashlib.sha256(given.encode()).hexdigest()
        return given if len(given) == length else digest[:length]

    def fitted(message: Message) -> Message:
        if message.role == "tool":
            return replace(message, call_id=fitting(message.call_id or ""))
        calls = tuple(replace(call, id=fitting(call.id)) for call in message.calls)
        return replace(message, calls=calls) if calls else message

    return replace(conversation, messages=tuple(map(fitted, conversation.messages)))


def _describe(tool: Tool) -> str:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return _json({key: value for key, value in fields.items() if value is not None})


def _section(form: CallFormat, name: str, arguments: str) -> str:
    call = form.head(name) + _arguments(form.arguments, arguments or "{}") + form.after_arguments
    return form.marker + form.opening + call + form.closing


def _arguments(notation: Arguments, text: str) -> str:
    if notation is Arguments.JSON:
        return text
    try:
        members = json.loads(text).items()
    except (ValueError, AttributeError, RecursionError):  # a past call may have been cut off
        return text
    if notation is Arguments.KEYWORDS:
        return ", ".join(f"{key}={python_text(value)}" for key, value in members)
    values = ((key, value if isinstance(value, str) else _json(value)) for key, value in members)
    return "".join(key.join(XML_KEY) + value + XML_END for key, value in values)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
