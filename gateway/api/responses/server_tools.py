"""Tools that run on a tool server: how a request asks for them, and the items of their calls."""

import json
from typing import Any

import orjson

from trunkline.gateway.api.base.body import convert, refuse_unsupported
from trunkline.gateway.api.base.errors import required
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import PastCall, ServerKind, ServerTools
from trunkline.gateway.tools.toolbox import BUILT_IN, model_name, result_text
from trunkline.protocol.responses import Item, Json, ServerTool, ToolNames
from trunkline.protocol.stored import Block

SERVER_KINDS: dict[str, ServerKind] = {
    "mcp": "mcp",
    "code_interpreter": "code_interpreter",
    "web_search": "web_search",
    "web_search_2025_08_26": "web_search",
    "web_search_preview": "web_search",
    "web_search_preview_2025_03_11": "web_search",
}
_ADDRESSES = ("server_url", "connector_id", "tunnel_id")
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "authorization": (),
    "container": ("auto", {"type": "auto"}, {"type": "auto", "file_ids": []}),
    "external_web_access": (True,),
    "filters": ({},),
    "headers": ({},),
    "require_approval": ("never",),
    "user_location": (),
}
_ACTIONS = {"search": "search", "open": "open_page", "find": "find_in_page"}


def read_server(fields: Json, at: str) -> ServerTools:
    """`fields` is an entry of `tools` or of `tool_choice` whose type is in `SERVER_KINDS`."""
    tool = convert(fields, ServerTool, at)
    for name in _ADDRESSES:
        if fields.get(name) is not None:
            raise ApiError(
                f"`{at}.{name}` is refused: this server contacts no address that a request gives. "
                "Send only the `server_label` of a server named with --tool-server.",
                param=f"{at}.{name}",
                code="unsupported_parameter",
            )
    refuse_unsupported(
        {f"{at}.{name}": value for name, value in fields.items()},
        {f"{at}.{name}": harmless for name, harmless in _UNSUPPORTED.items()},
    )
    kind = SERVER_KINDS[tool.type]
    if kind in BUILT_IN:
        return ServerTools(kind, *BUILT_IN[kind], field=at)
    names = tool.allowed_tools
    names = names.tool_names if isinstance(names, ToolNames) else names
    return ServerTools(kind, required(tool.server_label, f"{at}.server_label"), names, at)


def chosen_name(fields: Json, at: str) -> str:
    server = read_server(fields, at)
    return model_name(server.kind, server.label, convert(fields, ServerTool, at).name)


def call_fields(block: Block) -> Json:
    """What the item of a call, or of a listing, has besides its type, id and status."""
    arguments, output = "".join(block.deltas), block.output
    match block.type:
        case "mcp_list_tools":
            return {"server_label": block.label, "tools": block.tools}
        case "mcp_call":
            error = {"type": "mcp_tool_execution_error", "content": output}
            return {
                "server_label": block.label,
                "name": block.name,
                "arguments": arguments,
                "output": None if block.failed else output,
                "error": error if block.failed else None,
            }
        case "code_interpreter_call":
            outputs = None if output is None else [{"type": "logs", "logs": output}]
            code = str(_scalars(arguments).get("code", ""))
            return {"container_id": block.label, "code": code, "outputs": outputs}
    # The action keeps the call's own arguments too, so that the model can be shown them again.
    given = _scalars(arguments)
    known = {"pattern": "", "url": ""} if block.name == "find" else {}
    if isinstance(given.get("id"), str):
        known["url"] = given["id"]
    results = None if output is None else [{"type": "text_result", "snippet": output}]
    return {"action": known | given | {"type": _ACTIONS[block.name]}, "results": results}


def arguments_text(item: Item) -> str:
    given = item.arguments or ""
    return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)


def past_call(item: Item, call_id: str) -> tuple[PastCall, str]:
    """The call and its result, as the model is to see them."""
    if item.type == "mcp_call":
        name = model_name("mcp", item.server_label or "", item.name or "")
        arguments, error = arguments_text(item), item.error
        cause = error.get("content", error.get("message")) if isinstance(error, dict) else error
        texts = [item.output if cause is None else cause]
    elif item.type == "code_interpreter_call":
        name, arguments = "python", orjson.dumps({"code": item.code or ""}).decode()
        texts = [output.get("logs") for output in item.outputs or ()]
    else:
        action = dict(item.action or {})
        kind = action.pop("type", None)
        tool = next((tool for tool, known in _ACTIONS.items() if known == kind), "search")
        if action.get("url") in ("", action.get("id")):
            action.pop("url", None)
        name, arguments = model_name("web_search", "", tool), orjson.dumps(action).decode()
        texts = [result.get("snippet") for result in item.results or ()]
    text = "\n".join(str(text) for text in texts if text is not None)
    if item.status == "incomplete":
        text = "The call did not finish."
    failed = item.status in ("failed", "incomplete") or item.error is not None
    return PastCall(call_id, name, arguments), result_text(text, failed=failed)


def _scalars(arguments: str) -> Json:
    try:
        members = orjson.loads(arguments).items()
    except orjson.JSONDecodeError:  # not yet whole, or cut off
        return {}
    return {key: value for key, value in members if isinstance(value, str | int | float)}
