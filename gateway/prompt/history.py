"""Folds a history into one that the chat template takes, keeping every message's text.

Text stays where it was said, so that a growing history keeps its cached prefix.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter

from msgspec.structs import replace

from trunkline.gateway.prompt.probes import ID_LENGTH, Capabilities, keeps_all
from trunkline.gateway.prompt.template import ChatTemplate
from trunkline.gateway.request import Conversation, Message
from trunkline.gateway.structure.calls.formats import HARMONY, CallFormat
from trunkline.gateway.structure.calls.prompting import (
    with_calls_as_text,
    with_numbered_ids,
    with_tools_described,
)
from trunkline.gateway.structure.harmony.prompt import render_harmony

_INSTRUCTING = ("system", "developer")
_FILLER = "..."  # a turn that the template insists on, and that nobody took

History = list[Message]


def render(conversation: Conversation, template: ChatTemplate, form: CallFormat) -> str:
    # With no tool listed, a template would not tell the model how to call one.
    listed = tuple(tool for tool in conversation.tools if not tool.late)
    conversation = replace(conversation, tools=listed or conversation.tools)
    if form is HARMONY:
        return render_harmony(conversation, template.render)
    return template.render(_fit(conversation, template, form))


def _fit(conversation: Conversation, template: ChatTemplate, form: CallFormat) -> Conversation:
    """A conversation that the template takes as it is stays as it is."""
    if conversation.tools and not template.capabilities(conversation).tools:
        conversation = with_tools_described(conversation, form)
    can = template.capabilities(conversation)
    if form.call_id and form.call_id.numbered:
        conversation = with_numbered_ids(conversation, form.call_id.numbered)
        conversation = replace(conversation, messages=tuple(_in_call_order(conversation.messages)))
    elif not can.any_id:
        conversation = replace(conversation, messages=tuple(map(_short_ids, conversation.messages)))
    if not conversation.messages:
        return conversation
    history = _fold_system(list(conversation.messages), can)
    if any(message.calls or message.role == "tool" for message in history):
        history = _fold_calls(history, can, form)
    messages = tuple(_alternate(history, can, conversation.continue_final_message))
    # The probes are few and general, and the template may yet take this very shape.
    if messages == conversation.messages or keeps_all(template.render, conversation):
        return conversation
    return replace(conversation, messages=messages)


def _fold_system(history: History, can: Capabilities) -> History:
    start = next((k for k, m in enumerate(history) if m.role not in _INSTRUCTING), len(history))
    opening, rest = history[:start], history[start:]
    if not can.late_system:
        rest = [_as_user(m, "system") if m.role in _INSTRUCTING else m for m in rest]
    if not rest:
        kept = can.system_alone
    else:
        kept = can.system and (can.system_without_last_user or rest[-1].role == "user")
    if opening and not kept:
        return [replace(_joined(opening), role="user"), *rest]
    return [_joined(opening), *rest] if opening and not can.repeated_system else opening + rest


def _fold_calls(history: History, can: Capabilities, form: CallFormat) -> History:
    if not can.repeated_assistant:  # first, since that may put text beside calls
        history = _join_runs(history, lambda message: message.role == "assistant")
    folded: History = []
    for message, results in _with_results(history):
        if results and not (can.results and (message.calls or can.result_without_call)):
            results = [_joined([_as_user(result, "tool_response") for result in results], "\n")]
        if message.role == "tool" and not can.result_without_call:
            message = _as_user(message, "tool_response")
        if not message.calls:
            folded += message, *results
        elif not can.calls or not (results or can.call_without_result):
            folded += with_calls_as_text(message, form), *results
        else:
            if message.content and results and not can.text_beside_calls:
                # As a turn of its own it would teach the model to announce a call and stop.
                said = f"{_tagged(message.content, 'assistant')}\n{results[0].content}"
                message, results[0] = (
                    replace(message, content=""),
                    replace(results[0], content=said),
                )
            folded += (message, *results) if can.parallel_calls else _one_by_one(message, results)
    return folded


def _in_call_order(history: Sequence[Message]) -> Iterator[Message]:
    """Kimi's templates label the nth result with the nth call's id, whichever call it answers."""
    answered = {message.call_id for message in history}
    for message, results in _with_results(history):
        by_id = {result.call_id: result for result in results}
        ids = [call.id for call in message.calls if call.id in by_id or call.id not in answered]
        if message is not history[-1] and len(by_id.keys() & ids) == len(results):
            results = [by_id.get(id_) or Message("tool", _FILLER, call_id=id_) for id_ in ids]
        yield from (message, *results)


def _with_results(history: Sequence[Message]) -> list[tuple[Message, History]]:
    groups: list[tuple[Message, History]] = []
    for message in history:
        if message.role == "tool" and groups:
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    return groups


def _one_by_one(message: Message, results: History) -> History:
    """Each call becomes a message of its own, followed by its result."""
    places = {call.id: 2 * k for k, call in enumerate(message.calls)}
    first, *later = message.calls
    turns = [(0, replace(message, calls=(first,)))]
    turns += [(2 * k, Message("assistant", calls=(call,))) for k, call in enumerate(later, 1)]
    turns += [(places.get(r.call_id or "", 2 * k) + 1, r) for k, r in enumerate(results)]
    return [turn for _, turn in sorted(turns, key=itemgetter(0))]


def _alternate(history: History, can: Capabilities, continued: bool) -> Iterator[Message]:
    if not can.repeated_user:
        history = _join_runs(history, lambda message: message.role == "user")
    if not can.repeated_assistant:
        history = _join_runs(history, lambda m: m.role == "assistant" and not m.calls)
    previous = None
    for message in history:
        if message.role in _INSTRUCTING:
            yield message
            continue
        after_call = previous is not None and (previous.calls or previous.role == "tool")
        if previous is None and message.role != "user" and not can.assistant_first:
            yield Message("user", _FILLER)
        elif after_call and message.role == "user" and not can.user_after_call:
            yield Message("assistant", _FILLER)
        previous = message
        silent = message.role == "assistant" and not (message.content or message.calls)
        if silent and not can.empty_assistant and not (continued and message is history[-1]):
            message = replace(message, content=_FILLER)
        yield message


def _join_runs(history: History, belongs: Callable[[Message], bool]) -> History:
    joined: History = []
    for together, group in groupby(history, belongs):
        run = list(group)
        joined += [_joined(run)] if together else run
    return joined


def _joined(run: History, separator: str = "\n\n") -> Message:
    if len(run) == 1:
        return run[0]
    return replace(
        run[0],
        content=separator.join(m.content for m in run if m.content),
        reasoning=separator.join(m.reasoning for m in run if m.reasoning) or None,
        calls=tuple(call for message in run for call in message.calls),
    )


def _as_user(message: Message, tag: str) -> Message:
    return Message("user", _tagged(message.content, tag))


def _tagged(text: str, tag: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _short_ids(message: Message) -> Message:
    """Ids that came from another model, or from a tool server's item, get a stand-in."""

    def fitting(given: str) -> str:
        digest = hashlib.sha256(given.encode()).hexdigest()
        return given if len(given) == ID_LENGTH else digest[:ID_LENGTH]

    if message.role == "tool":
        return replace(message, call_id=fitting(message.call_id or ""))
    calls = tuple(replace(call, id=fitting(call.id)) for call in message.calls)
    return replace(message, calls=calls) if calls else message
