"""Maps a Responses request onto the internal one."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from trunkline.gateway.api.base.body import convert, refuse_unsupported
from trunkline.gateway.api.base.errors import required
from trunkline.gateway.api.base.fields import base_request
from trunkline.gateway.api.base.objects import check_metadata
from trunkline.gateway.api.base.tools import note_left_out
from trunkline.gateway.api.responses.items import TOOL_ITEMS, check_items, has_image, to_messages
from trunkline.gateway.api.responses.tools import ResponsesTools, echoed
from trunkline.gateway.errors import ApiError
from trunkline.gateway.images.marks import ImageSources
from trunkline.gateway.request import Caller, Conversation, Format, Reasoning, Request
from trunkline.gateway.sampling import check_range
from trunkline.protocol.responses import Item, ResponsesBody, TextFormat

FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
}
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "context_management": ([],),
    "conversation": (),
    "moderation": (),
    "prompt": (),
    "truncation": ("disabled",),
}


class ResponsesRequest:
    """A checked request, which may still lack the history that the store holds."""

    def __init__(
        self,
        fields: dict[str, Any],
        caller: Caller,
        has_server: Callable[[str], bool] = lambda _: False,
        sees: bool = False,
    ) -> None:
        refuse_unsupported(fields, _UNSUPPORTED)
        self.body = body = convert(fields, ResponsesBody)
        self.fields = fields if body.background else {}  # for a gateway that takes it over
        self.stored = body.store is not False
        if body.background and not self.stored:
            raise ApiError("`background` needs `store` to be true.", param="store")
        if not body.input and body.input != "" and not body.previous_response_id:
            raise ApiError("`input` is required.", param="input")
        check_metadata(body.metadata or {})
        check_range("max_output_tokens", body.max_output_tokens, 1)
        check_range("thinking_budget", body.thinking_budget, 0, 2**31 - 1)
        self.items = check_items(body.input, sees=sees)
        if "mm_processor_kwargs" in fields and any(map(has_image, self.items)):
            refuse_unsupported(fields, {"mm_processor_kwargs": ({},)})
        check_range("max_tool_calls", body.max_tool_calls, 1, 2**31 - 1)
        self.tools = ResponsesTools(has_server)
        self.tools.add(body.tools or [], "tools")
        for k, item in enumerate(self.items):  # checked now, while their places are known
            if item.type in TOOL_ITEMS:
                ResponsesTools(has_server).add(item.tools or [], f"input[{k}].tools")
        self._request = _request(body, fields, caller)

    def request(self, items: list[Item]) -> Request:
        """`tools` gains those that the items declare."""
        body, tools = self.body, self.tools
        images, history = ImageSources(), len(items) - len(self.items)
        messages = to_messages(body.instructions, items, tools, images, history)
        conversation = Conversation(
            messages,
            tuple(tools.tools.values()),
            tools.choice(body),
            body.chat_template_kwargs or {},
            servers=tuple(tools.servers.values()),
        )
        note_left_out(tools.left_out, self._request.caller)
        return replace(self._request, prompts=(conversation,), images=tuple(images))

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
            "tools": echoed(body.tools or []),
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
