"""Input items: checking them, listing them, and the conversation that they make."""

import secrets
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from trunkline.gateway.api.base.errors import required, unsupported_type
from trunkline.gateway.api.base.media import OTHER_MEDIA_PARTS, unsupported_part, url_of
from trunkline.gateway.api.base.tools import announcement, custom_call
from trunkline.gateway.api.base.turns import Turns
from trunkline.gateway.api.responses.server_tools import arguments_text, past_call
from trunkline.gateway.api.responses.tools import SEARCH, ResponsesTools, flat_name
from trunkline.gateway.errors import ApiError
from trunkline.gateway.images.marks import ImageSources
from trunkline.gateway.prompt.builder import MAX_MESSAGES
from trunkline.gateway.request import UNREADABLE, ImageSource, Message, PastCall
from trunkline.protocol.responses import Item, Part

SERVER_ITEMS = {
    "mcp_list_tools": "mcpl",
    "mcp_call": "mcp",
    "web_search_call": "ws",
    "code_interpreter_call": "ci",
}
ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "tool_search_call": "tsc",
    "tool_search_output": "tso",
    "additional_tools": "at",
    **SERVER_ITEMS,
}
CLIENT_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
TOOL_ITEMS = ("additional_tools", "tool_search_output")  # these declare tools
_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_IMAGE = "input_image"
_IMAGE_PLACES = {("content", "message"), *(("output", kind) for kind in _OUTPUTS)}
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")


def check_items(given: str | list[Item] | None, *, sees: bool = False) -> list[Item]:
    """The items of `input`, each with its type and the fields that the type needs.

    Unless the model `sees`, a tool's images are dropped here, and so are never stored.
    """
    if isinstance(given, str):
        return [Item("message", role="user", content=given)]
    if given and len(given) > MAX_MESSAGES:
        raise ApiError(f"`input` may hold at most {MAX_MESSAGES:,} items.", param="input")
    return [_check(item, f"input[{k}]", sees) for k, item in enumerate(given or ())]


def _check(item: Item, at: str, sees: bool) -> Item:
    kind = item.type or ("item_reference" if item.id and not item.role else "message")
    match kind:
        case "message":
            required(item.role, f"{at}.role")
            if item.role == "user":
                required(item.content, f"{at}.content")
        case "function_call" | "custom_tool_call":
            required(item.call_id, f"{at}.call_id")
            required(item.name, f"{at}.name")
        case _ if kind in _OUTPUTS:
            required(item.call_id, f"{at}.call_id")
            if isinstance(item.output, list):
                item = replace(item, output=[_returned(part, sees) for part in item.output])
        case _ if kind in TOOL_ITEMS:
            required(item.tools, f"{at}.tools")
        case "item_reference":
            required(item.id, f"{at}.id")
        case "mcp_call":
            required(item.server_label, f"{at}.server_label")
            required(item.name, f"{at}.name")
        case _ if kind not in ID_PREFIXES:
            raise unsupported_type(kind, at, f"{', '.join(ID_PREFIXES)} and item_reference")
    for field, parts in (
        ("content", item.content),
        ("summary", item.summary),
        ("output", item.output),
    ):
        for k, part in enumerate(parts if isinstance(parts, list) else ()):
            if part.type == _IMAGE and (field, kind) in _IMAGE_PLACES:
                part.image_url = url_of(part.image_url)
            elif part.type == "image_url":
                problem = f"`{at}.{field}[{k}]` has chat's type 'image_url'; write {_IMAGE!r}."
                raise ApiError(problem, param=f"{at}.{field}[{k}]", code="unsupported_value")
            elif part.type not in _TEXT_PARTS:
                raise unsupported_part(part.type, f"{at}.{field}[{k}]")
            elif part.type != "refusal":
                required(part.text, f"{at}.{field}[{k}].text")
    if isinstance(item.arguments, dict) and kind != "tool_search_call":
        item = replace(item, arguments=arguments_text(item))
    return replace(item, type=kind)


def _returned(part: Part, sees: bool) -> Part:
    unseen = part.type == _IMAGE and not (sees and url_of(part.image_url))
    return Part("input_text", UNREADABLE) if unseen or part.type in OTHER_MEDIA_PARTS else part


def has_image(item: Item) -> bool:
    lists = (parts for parts in (item.content, item.output) if isinstance(parts, list))
    return any(part.type == _IMAGE for parts in lists for part in parts)


def to_messages(
    instructions: str | None,
    items: Iterable[Item],
    tools: ResponsesTools,
    images: ImageSources,
    history: int = 0,
) -> tuple[Message, ...]:
    """Adds what the items declare to `tools` and `images`. `history` of them precede `input`."""

    def marked(content: str | list[Part] | None, position: int, field: str) -> str:
        texts = _texts(content)
        for k, part in enumerate(content if isinstance(content, list) else ()):
            if part.type == _IMAGE:
                at = f"input[{position - history}].{field}[{k}]"
                at = "previous_response_id" if position < history else at
                texts[k] = images.add(ImageSource(part.image_url, at, field == "output"))
        return "\n".join(texts)

    turns, begun = Turns(), False
    if instructions:
        turns.say("system", instructions)
    for position, item in enumerate(items):
        call_id, name = item.call_id or "", flat_name(item.name or "", item.namespace)
        begun |= item.type != "additional_tools" and item.role not in ("system", "developer")
        match item.type:
            case "message":
                turns.say(item.role or "user", marked(item.content, position, "content"))
                if item.role == "user":
                    turns.end_turn()
            case "reasoning":
                turns.think(_text(item.content or item.summary))
            case "function_call":
                turns.call(PastCall(call_id, name, arguments_text(item)))
            case "custom_tool_call":
                turns.call(custom_call(call_id, name, item.input or ""))
            case "function_call_output" | "custom_tool_call_output":
                turns.answer(call_id, marked(item.output, position, "output"), "input")
            case "tool_search_call":
                turns.call(PastCall(call_id, SEARCH, arguments_text(item)))
            case "tool_search_output":
                found = tools.add(item.tools or [], "input", late=True)
                turns.answer(call_id, announcement(found) if found else "No tool matches.", "input")
            case "additional_tools":
                if (added := tools.add(item.tools or [], "input", late=begun)) and begun:
                    turns.say("developer", announcement(added))
            case "mcp_call" | "web_search_call" | "code_interpreter_call":
                call, result = past_call(item, f"call{position:05}")  # Mistral's have 9 characters
                turns.call(call)
                turns.answer(call.id, result, "input")
    return turns.messages()


def with_ids(items: list[Item]) -> list[Item]:
    """Pages are cut at ids, so each item needs one of its own."""
    named: dict[str, Item] = {}
    for item in items:
        name = item.id
        if not name or name in named:
            name = f"{ID_PREFIXES[item.type or '']}_{secrets.token_hex(16)}"
        named[name] = replace(item, id=name)
    return list(named.values())


def describe(item: Item) -> dict[str, Any]:
    status = "incomplete" if item.status == "incomplete" else "completed"
    head = {"type": item.type, "id": item.id, "status": status}
    match item.type:
        case "message" if item.role == "assistant":
            content = _parts(item.content, "output_text", annotations=[])
            return head | {"role": item.role, "content": content}
        case "message":
            return head | {"role": item.role, "content": _parts(item.content, "input_text")}
        case "reasoning":
            content = _parts(item.content, "reasoning_text")
            return head | {"summary": _parts(item.summary, "summary_text"), "content": content}
        case "function_call":
            return head | dict(msgspec.to_builtins(item)) | {"arguments": arguments_text(item)}
        case kind if kind in _OUTPUTS:
            given = item.output
            output = given if isinstance(given, str) else _parts(given, "input_text")
            return head | {"call_id": item.call_id, "output": output}
    return head | dict(msgspec.to_builtins(item))


def _texts(content: str | list[Part] | None) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [part.text or part.refusal or "" for part in content or ()]


def _text(content: str | list[Part] | None) -> str:
    return "\n".join(_texts(content))


def _parts(content: str | list[Part] | None, kind: str, **more: Any) -> list[dict[str, Any]]:
    parts = [{"type": kind, "text": text, **more} for text in _texts(content)]
    for k, part in enumerate(content if isinstance(content, list) else ()):
        if part.type == _IMAGE:
            parts[k] = {
                "type": _IMAGE,
                "image_url": part.image_url,
                "detail": part.detail or "auto",
            }
    return parts
