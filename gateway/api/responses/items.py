"""Input items: checking them, listing them, and the conversation that they make."""

import secrets
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from gateway.api.naming import required, unsupported_type
from gateway.api.responses.server_tools import past_call
from gateway.api.turns import Turns
from gateway.errors import ApiError
from gateway.prompt.builder import MAX_MESSAGES
from gateway.request import Message, PastCall
from protocol.responses import Item, Part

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
    **SERVER_ITEMS,
}
_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")


def check_items(given: str | list[Item] | None) -> list[Item]:
    """The items of `input`, each with its type and the fields that the type needs."""
    if isinstance(given, str):
        return [Item("message", role="user", content=given)]
    if given and len(given) > MAX_MESSAGES:
        raise ApiError(f"`input` may hold at most {MAX_MESSAGES:,} items.", param="input")
    return [_check(item, f"input[{k}]") for k, item in enumerate(given or ())]


def _check(item: Item, at: str) -> Item:
    kind = item.type or ("item_reference" if item.id and not item.role else "message")
    match kind:
        case "message":
            required(item.role, f"{at}.role")
        case "function_call":
            required(item.call_id, f"{at}.call_id")
            required(item.name, f"{at}.name")
        case "function_call_output":
            required(item.call_id, f"{at}.call_id")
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
            if part.type not in _TEXT_PARTS:
                only = "text only: no images, audio or files"
                raise unsupported_type(part.type, f"{at}.{field}[{k}]", only)
            if part.type != "refusal":
                required(part.text, f"{at}.{field}[{k}].text")
    return replace(item, type=kind)


def to_messages(instructions: str | None, items: Iterable[Item]) -> tuple[Message, ...]:
    turns = Turns()
    if instructions:
        turns.say("system", instructions)
    for position, item in enumerate(items):
        match item.type:
            case "message":
                turns.say(item.role or "user", _text(item.content))
                if item.role == "user":
                    turns.end_turn()
            case "reasoning":
                turns.think(_text(item.content or item.summary))
            case "function_call":
                turns.call(PastCall(item.call_id or "", item.name or "", item.arguments or ""))
            case "function_call_output":
                turns.answer(item.call_id or "", _text(item.output), "input")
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
        case kind if kind in SERVER_ITEMS:
            return head | dict(msgspec.to_builtins(item))
        case "message" if item.role == "assistant":
            content = _parts(item.content, "output_text", annotations=[])
            return head | {"role": item.role, "content": content}
        case "message":
            return head | {"role": item.role, "content": _parts(item.content, "input_text")}
        case "reasoning":
            content = _parts(item.content, "reasoning_text")
            return head | {"summary": _parts(item.summary, "summary_text"), "content": content}
        case "function_call":
            arguments = item.arguments or ""
            return head | {"call_id": item.call_id, "name": item.name, "arguments": arguments}
    output = item.output if isinstance(item.output, str) else _parts(item.output, "input_text")
    return head | {"call_id": item.call_id, "output": output}


def _texts(content: str | list[Part] | None) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [part.text or part.refusal or "" for part in content or ()]


def _text(content: str | list[Part] | None) -> str:
    return "\n".join(_texts(content))


def _parts(content: str | list[Part] | None, kind: str, **more: Any) -> list[dict[str, Any]]:
    return [{"type": kind, "text": text, **more} for text in _texts(content)]
