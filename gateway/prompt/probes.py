"""Learns what a chat template takes, by rendering short histories and looking for their text."""

import re
from collections.abc import Callable
from itertools import count, pairwise

from msgspec import Struct
from msgspec.structs import replace

from trunkline.gateway.errors import ApiError
from trunkline.gateway.images.marks import mark as image_mark
from trunkline.gateway.request import Conversation, Message, PastCall, Tool

ID_LENGTH = 9  # Mistral's templates refuse any other call id
_MARK = re.compile(r"probe\d+x")
_ROLES = "system", "developer", "user", "assistant", "tool"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
PROBE_TOOLS = (Tool("probe_tool", "A tool", _PARAMETERS | {"required": ["key"]}),)
_BARE_TOOLS = Tool("probe_tool"), Tool("probe_tool", "A tool", {"type": "object"})
_NUMBER_DEFAULT = {"properties": {"key": {"type": "integer", "enum": [1], "default": 1}}}

_SYSTEM, _USER, _ANSWER = Message("system", "."), Message("user", "."), Message("assistant", ".")
_CALL = Message("assistant", calls=(PastCall("a" * ID_LENGTH, "f", "{}"),))
_RESULT = Message("tool", ".", call_id="a" * ID_LENGTH)


class Notation(Struct, frozen=True):
    """How a template wants a message's fields."""

    developer: bool = False  # it knows that role; otherwise it gets `system`
    argument_text: bool = False  # it needs a call's arguments as JSON text
    argument_object: bool = False  # it needs an object, even for a call that was cut off
    null_content: bool = False  # it writes calls only beside null content
    whole_tools: bool = False  # it needs a tool's description and properties, even if empty
    default_text: bool = False  # it needs the `default` beside an `enum` or a `oneOf` as text
    only_parts: bool = False  # it needs even plain text as a list of parts
    image_roles: frozenset[str] = frozenset()  # in which it writes an image's part


class Capabilities(Struct, frozen=True):
    """What a template renders with no error and no text lost."""

    tools: bool = True
    calls: bool = True
    results: bool = True
    any_id: bool = True
    parallel_calls: bool = True
    text_beside_calls: bool = True
    call_without_result: bool = True
    result_without_call: bool = True
    system: bool = True
    system_alone: bool = True
    system_without_last_user: bool = True
    repeated_system: bool = True
    late_system: bool = True
    repeated_user: bool = True
    repeated_assistant: bool = True
    user_after_call: bool = True  # or after its result
    assistant_first: bool = True
    empty_assistant: bool = True


Render = Callable[[Conversation], str]


def keeps_all(render: Render, conversation: Conversation) -> bool:
    """Whether a history of this shape loses nothing, whatever its messages say."""
    numbers = count()

    def mark() -> str:
        return f"probe{next(numbers)}x"

    def marked(message: Message) -> Message:
        calls = tuple(PastCall(c.id, mark(), f'{{"key": "{mark()}"}}') for c in message.calls)
        return replace(message, content=message.content and mark(), calls=calls)

    messages = tuple(map(marked, conversation.messages))
    tools = PROBE_TOOLS if conversation.tools else ()
    text = _text(render, replace(conversation, messages=messages, tools=tools))
    if text is None or any(tool.name not in text for tool in tools):
        return False
    places = {found[0]: found.start() for found in _MARK.finditer(text)}
    # Gemma 4 puts the text beside a call after its result, and then opens no turn for the answer.
    return len(places) >= next(numbers) and all(
        places.get(said.content, 0) < places.get(result.content, len(text))
        for said, result in pairwise(messages)
        if said.calls and result.role == "tool"
    )


def learn_notation(
    render: Callable[[Notation], Render], base: Conversation, *, with_images: bool
) -> Notation:
    """`base` has the tools and the template's variables."""

    def text(notation: Notation, *messages: Message) -> str:
        return _text(render(notation), replace(base, messages=messages)) or ""

    def call_text(notation: Notation, arguments: str) -> str:
        call = replace(_CALL.calls[0], arguments=arguments)
        return text(notation, _USER, replace(_CALL, calls=(call,)), _RESULT)

    def writes_calls(notation: Notation) -> bool:
        written = call_text(notation, '{"key": "probe0x"}')
        return "probe0x" in written and "{'key': 'probe0x'}" not in written  # not Python's `repr`

    def refuses(tool: Tool) -> bool:
        asked = replace(base, messages=(_USER,), tools=(tool,))
        return bool(base.tools) and not _text(render(notation), asked)

    def opened_by(role: str) -> str:
        opening = replace(_SYSTEM, role=role, content="probe0x")
        return text(Notation(developer=True, only_parts=parts), opening, _USER).replace(role, "")

    def shows_image(role: str) -> bool:
        shown = f"probe0x{image_mark(0)}probe1x"
        histories = {
            "user": (Message("user", shown),),
            "assistant": (_USER, Message("assistant", shown), _USER),
            "tool": (_USER, _CALL, replace(_RESULT, content=shown)),
        }
        history = histories.get(role, (replace(_SYSTEM, role=role, content=shown), _USER))
        trial = replace(notation, developer=True, image_roles=frozenset({role}))
        written = text(trial, *history)  # in any order: Gemma 4 puts a result's images after it
        return all(piece in written for piece in ("probe0x", image_mark(0), "probe1x"))

    said = Message("user", "probe0x")
    parts = "probe0x" not in text(Notation(), said)
    parts = parts and "probe0x" in text(Notation(only_parts=True), said)
    candidates = [
        Notation(argument_text=as_text, null_content=null, only_parts=parts)
        for null in (False, True)
        for as_text in (False, True)
    ]
    notation = next(filter(writes_calls, candidates), candidates[0])
    # A template that prints any role's name does not thereby know it.
    instructed = opened_by("developer")
    return replace(
        notation,
        image_roles=frozenset(filter(shows_image, _ROLES if with_images else ())),
        whole_tools=any(map(refuses, _BARE_TOOLS)),
        default_text=refuses(replace(PROBE_TOOLS[0], parameters=_PARAMETERS | _NUMBER_DEFAULT)),
        developer="probe0x" in instructed and instructed != opened_by("stranger"),
        argument_object="probe0x" not in call_text(notation, '{"key": "probe0x'),
    )


def learn_capabilities(render: Render, base: Conversation) -> Capabilities:
    """`base` has the tools and the template's variables."""

    def takes(*messages: Message) -> bool:
        return keeps_all(render, replace(base, messages=messages))

    def instructs(*messages: Message) -> bool:
        twin = (replace(m, role="developer") if m is _SYSTEM else m for m in messages)
        return takes(*messages) and takes(*twin)

    if not takes(_USER):
        # If not even without tools, nothing can be learned, and its own errors say the most.
        return Capabilities(tools=not keeps_all(render, replace(base, messages=(_USER,), tools=())))
    other = replace(_CALL.calls[0], id="b" * ID_LENGTH)
    both = replace(_CALL, calls=(*_CALL.calls, other))
    foreign = replace(_CALL, calls=(replace(other, id="b"),))
    calls = takes(_USER, _CALL, replace(_RESULT, content=""))
    caller = _CALL if calls else _ANSWER
    results = takes(_USER, caller, _RESULT, _ANSWER, _USER)
    opening = (_SYSTEM,) if (system := instructs(_SYSTEM, _USER)) else ()
    return Capabilities(
        calls=calls and results,
        results=results,
        any_id=not calls or takes(_USER, foreign, replace(_RESULT, call_id="b")),
        parallel_calls=takes(_USER, both, _RESULT, replace(_RESULT, call_id=other.id)),
        text_beside_calls=takes(_USER, replace(_CALL, content="."), _RESULT),
        call_without_result=takes(_USER, replace(_CALL, content=".")),
        result_without_call=takes(_USER, _RESULT) and takes(_USER, _ANSWER, _RESULT, _ANSWER),
        system=system,
        system_alone=instructs(_SYSTEM),
        system_without_last_user=instructs(_SYSTEM, _USER, _ANSWER),
        repeated_system=instructs(_SYSTEM, _SYSTEM, _USER),
        late_system=instructs(*opening, _USER, _SYSTEM, _ANSWER, _SYSTEM, _USER, _SYSTEM),
        repeated_user=takes(_USER, _USER),
        repeated_assistant=takes(_USER, _ANSWER, _ANSWER, _USER),
        user_after_call=not results or takes(_USER, caller, _RESULT, _USER),
        assistant_first=takes(_ANSWER) and takes(caller, *[_RESULT] * results, _USER),
        empty_assistant=takes(_USER, Message("assistant"), _USER),
    )


def sample_with_tools(render: Render, base: Conversation) -> str:
    """What the template says of its tools, and how it writes a call."""
    call = replace(_CALL, calls=(replace(_CALL.calls[0], arguments='{"key": "."}'),))
    histories = (_USER,), (_USER, call, _RESULT)
    return "".join(_text(render, replace(base, messages=each)) or "" for each in histories)


def _text(render: Render, conversation: Conversation) -> str | None:
    try:
        return render(conversation)
    except ApiError:
        return None
