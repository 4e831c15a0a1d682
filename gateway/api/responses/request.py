"""Maps a Responses request onto the internal one."""

from typing import Any

import msgspec
from msgspec.structs import replace

from gateway.api.body import convert, refuse_unsupported
from gateway.api.extras import base_request
from gateway.api.naming import required
from gateway.api.responses.items import check_items, to_messages
from gateway.api.responses.server_tools import chosen_name, read_server
from gateway.errors import ApiError
from gateway.request import Caller, Conversation, Format, Reasoning, Request, Tool, ToolChoice
from gateway.sampling import check_range
from protocol.responses import Function, Item, Json, ResponsesBody, TextFormat

FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "logprobs": "top_logprobs",
    "reasoning_effort": "reasoning.effort",
}
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "context_management": ([],),
    "conversation": (),
    "moderation": (),
    "prompt": (),
    "truncation": ("disabled",),
}


class Question:
    """A checked request, which may still lack the history that the store holds."""

    def __init__(self, fields: dict[str, Any], caller: Caller) -> None:
        refuse_unsupported(fields, _UNSUPPORTED)
        self.body = body = convert(fields, ResponsesBody)
        self.stored = body.store is not False
        if body.background and not self.stored:
            raise ApiError("`background` needs `store` to be true.", param="store")
        if not body.input and body.input != "" and not body.previous_response_id:
            raise ApiError("`input` is required.", param="input")
        _check_metadata(body.metadata or {})
        check_range("max_output_tokens", body.max_output_tokens, 1)
        check_range("thinking_budget", body.thinking_budget, 0, 2**31 - 1)
        self.items = check_items(body.input)
        check_range("max_tool_calls", body.max_tool_calls, 1, 2**31 - 1)
        given = {f"tools[{k}]": tool for k, tool in enumerate(body.tools or ())}
        functions = {at: _function(tool, at) for at, tool in given.items() if _is_function(tool)}
        servers = tuple(read_server(tool, at) for at, tool in given.items() if at not in functions)
        if len({(server.kind, server.label) for server in servers}) < len(servers):
            raise ApiError("`tools` names the same tool server twice.", param="tools")
        self._tools = [functions.get(at, tool) for at, tool in given.items()]
        tools = tuple(
            Tool(f.name or "", f.description, f.parameters, bool(f.strict))
            for f in functions.values()
        )
        self._conversation = Conversation(
            (), tools, _tool_choice(body), body.chat_template_kwargs or {}, servers=servers
        )
        self._request = _request(body, fields, caller)

    def request(self, items: list[Item]) -> Request:
        messages = to_messages(self.body.instructions, items)
        return replace(self._request, prompts=(replace(self._conversation, messages=messages),))

    def echo(self, model: str) -> dict[str, Any]:
        """The fields that a response repeats."""
        body, request = self.body, self._request
        fields = {
            "model": model,
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "store": self.stored,
            "background": bool(body.background),
            "metadata": body.metadata or {},
            "user": body.user,
            "tools": self._tools,
            "max_tool_calls": body.max_tool_calls,
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "text": {"format": (body.text and body.text.format) or TextFormat("text")},
            "reasoning": {"effort": request.reasoning.effort, "summary": None},
            "max_output_tokens": request.options.max_tokens,
            "temperature": request.options.temperature,
            "top_p": request.options.top_p,
            "top_logprobs": body.top_logprobs or 0,
            "prompt_cache_key": request.prompt_cache_key,
            "truncation": "disabled",
        }
        return dict(msgspec.to_builtins(fields))


def _request(body: ResponsesBody, fields: dict[str, Any], caller: Caller) -> Request:
    reasoning = Reasoning(body.reasoning.effort if body.reasoning else None, body.thinking_budget)
    asked = _format(body.text.format if body.text else None)
    request = base_request(fields, caller, asked, reasoning)
    scored = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
    options = replace(
        request.options,
        max_tokens=body.max_output_tokens or request.options.max_tokens,
        logprobs=(body.top_logprobs or 0) if scored else None,
    )
    return replace(request, options=options, max_tool_calls=body.max_tool_calls)


def _format(asked: TextFormat | None) -> Format | None:
    if asked is None or asked.type == "text":
        return None
    if asked.type == "json_object":
        return Format("json_object", field="text.format")
    schema = required(asked.schema, "text.format.schema")
    return Format("json_schema", schema, bool(asked.strict), "text.format")


def _is_function(tool: Json) -> bool:
    return tool.get("type") in (None, "function")


def _function(tool: Json, at: str) -> Function:
    function = convert(tool, Function, at)
    required(function.name, f"{at}.name")
    return function


def _chosen(tool: Json, at: str) -> str:
    return (_function(tool, at).name or "") if _is_function(tool) else chosen_name(tool, at)


def _tool_choice(body: ResponsesBody) -> ToolChoice:
    choice, parallel = body.tool_choice or "auto", body.parallel_tool_calls is not False
    if isinstance(choice, str):
        return ToolChoice(choice, parallel=parallel)
    if choice.type != "allowed_tools":
        name = _chosen(msgspec.to_builtins(choice), "tool_choice")
        return ToolChoice("required", (name,), parallel=False)
    at = "tool_choice.tools"
    names = tuple(_chosen(tool, f"{at}[{k}]") for k, tool in enumerate(required(choice.tools, at)))
    return ToolChoice(choice.mode or "auto", names, parallel, lasting=True)


def _check_metadata(metadata: dict[str, str]) -> None:
    if len(metadata) > 16 or any(len(k) > 64 or len(v) > 512 for k, v in metadata.items()):
        raise ApiError(
            "`metadata` holds at most 16 pairs, with keys of up to 64 characters and values of up "
            "to 512.",
            param="metadata",
        )
