"""Renders a conversation in Harmony.

The chat template writes the system and developer messages. The turns are written here, since the
published template drops every call of a message but the first, drops later system messages,
refuses text beside reasoning, quotes results twice, and takes built-in tools for functions.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress

import orjson
from msgspec.structs import replace

from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Conversation, Message, PastCall
from trunkline.gateway.structure.harmony_markup import (
    ANALYSIS,
    ASSISTANT,
    CALL,
    CODE,
    COMMENTARY,
    CONTENT_TYPES,
    END,
    FINAL,
    FUNCTIONS,
    MESSAGE,
    PYTHON,
    START,
    TO,
)

# The model knows low, medium and high.
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def render_harmony(conversation: Conversation, template: Callable[[Conversation], str]) -> str:
    messages, tools = conversation.messages, conversation.tools
    if not messages:
        return template(conversation)  # which refuses that
    built_in = {tool.name for tool in tools if tool.built_in}
    kwargs = dict(conversation.template_kwargs)
    if built_in:
        kwargs["builtin_tools"] = sorted({name.partition(".")[0] for name in built_in})
    if isinstance(effort := kwargs.get("reasoning_effort"), str):
        kwargs["reasoning_effort"] = _EFFORTS.get(effort, effort)
    instructed = messages[0].role in ("system", "developer")
    opening = Conversation(
        (messages[0] if instructed else Message("system"),),
        tuple(replace(t, description=t.description or "") for t in tools if not t.built_in),
        template_kwargs=kwargs,
        add_generation_prompt=False,
    )
    text = template(opening) + "".join(_turns(messages[instructed:], built_in))
    if conversation.continue_final_message:
        return text.removesuffix(END)
    return text + ASSISTANT * conversation.add_generation_prompt


def _turns(messages: tuple[Message, ...], built_in: set[str]) -> Iterator[str]:
    """The model makes one call at a time, so each call goes right before its result."""
    # Reasoning is kept only while it has not yet led to an answer.
    answers = (k for k, m in enumerate(messages) if m.role == "assistant" and not m.calls)
    last_answer = max(answers, default=-1)
    waiting: dict[str, list[PastCall]] = {}  # by id, which a client may repeat or leave empty
    for position, message in enumerate(messages):
        if message.role == "tool":
            yield _exchange(_answered(waiting, message), message.content, built_in)
            continue
        if message.role in ("user", "assistant"):  # instructions may arrive while a call runs
            yield from _unanswered(waiting, built_in)
        if message.role != "assistant":
            author = "user" if message.role == "user" else "developer"
            yield START + author + MESSAGE + message.content + END
        elif not message.calls:
            yield ASSISTANT + FINAL + MESSAGE + message.content + END
        else:
            if message.reasoning and position > last_answer:
                yield ASSISTANT + ANALYSIS + MESSAGE + message.reasoning + END
            if message.content:
                yield ASSISTANT + COMMENTARY + MESSAGE + message.content + END
            for call in message.calls:
                waiting.setdefault(call.id, []).append(call)
    yield from _unanswered(waiting, built_in)


def _answered(waiting: dict[str, list[PastCall]], result: Message) -> PastCall:
    key = next(iter(waiting), "") if result.call_id is None else result.call_id
    if key not in waiting:
        raise ApiError(
            f"`messages` has a result for the tool call {key[:100]!r}, and no such call comes "
            "right before it.",
            param="messages",
        )
    return waiting[key].pop(0) if len(waiting[key]) > 1 else waiting.pop(key)[0]


def _unanswered(waiting: dict[str, list[PastCall]], built_in: set[str]) -> Iterator[str]:
    yield from (_exchange(call, None, built_in) for calls in waiting.values() for call in calls)
    waiting.clear()


def _exchange(call: PastCall, result: str | None, built_in: set[str]) -> str:
    name, channel = FUNCTIONS + call.name, COMMENTARY
    if call.name in built_in:
        name, channel = call.name, ANALYSIS
    kind, body = CONTENT_TYPES[0], call.arguments.strip() or "{}"
    if name == PYTHON:
        with suppress(orjson.JSONDecodeError, KeyError, TypeError):
            kind, body = "", str(orjson.loads(body)[CODE])
    text = ASSISTANT + channel + TO + name + kind + MESSAGE + body + CALL
    if result is None:
        return text
    return text + START + name + TO + "assistant" + channel + MESSAGE + result + END
