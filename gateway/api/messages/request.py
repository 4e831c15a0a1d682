"""Maps a Messages request onto the internal one."""

import json
from typing import Any

from msgspec.structs import replace

from trunkline.gateway.api.base.body import convert, refuse_unsupported
from trunkline.gateway.api.base.errors import required, unsupported_type
from trunkline.gateway.api.base.fields import base_request
from trunkline.gateway.api.base.media import url_of
from trunkline.gateway.api.base.tools import note_left_out
from trunkline.gateway.api.base.turns import Turns
from trunkline.gateway.api.messages.tools import MessagesTools
from trunkline.gateway.errors import ApiError
from trunkline.gateway.images.marks import ImageSources
from trunkline.gateway.request import (
    UNREADABLE,
    Caller,
    Conversation,
    Format,
    ImageSource,
    Message,
    PastCall,
    Reasoning,
    Request,
)
from trunkline.gateway.sampling import check_range
from trunkline.protocol.anthropic import ContentBlock, MessagesBody, Turn

FIELD_NAMES = {
    "stop": "stop_sequences",
    "reasoning_effort": "output_config.effort",
    "thinking_budget": "thinking.budget_tokens",
}
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {"container": (), "mcp_servers": ([],)}
_BLOCKS = "text, thinking and tool blocks, and images in messages: no documents, video or audio"
# Claude Code opens its system prompt with this line, which differs in each request and would
# keep everything after it out of the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header:"


def read_request(fields: dict[str, Any], caller: Caller) -> tuple[MessagesBody, Request]:
    refuse_unsupported(fields, _UNSUPPORTED)
    body = convert(fields, MessagesBody)
    request = base_request(fields, caller, _format(body), _reasoning(body))
    # Agents ask for more tokens than most open models' contexts hold.
    stop = (*(body.stop_sequences or ()), *request.options.stop)
    options = replace(request.options, stop=stop, fit_context=True)
    tools = MessagesTools(body.tools or [], body.tool_choice)
    images = ImageSources()
    conversation = _conversation(body, tools, images)
    note_left_out(tools.left_out.values(), caller)
    return body, replace(request, prompts=(conversation,), options=options, images=tuple(images))


def _conversation(body: MessagesBody, tools: MessagesTools, images: ImageSources) -> Conversation:
    turns = Turns()
    for k, block in enumerate(_blocks(body.system)):
        text = _text(block, f"system[{k}]")
        if text and ("\n" in text or not text.startswith(_BILLING_LINE)):
            turns.say("system", text)
    for k, turn in enumerate(body.messages):
        _add(turns, tools, images, turn, f"messages[{k}].content")
    messages = turns.messages()
    if messages and messages[-1] == Message("assistant"):  # an empty prefill
        messages = messages[:-1]
    if not body.messages or not messages:
        raise ApiError("`messages` must hold at least one message.", param="messages")
    choice = tools.choice()
    return Conversation(
        messages,
        tuple(tools.tools.values()),
        choice,
        body.chat_template_kwargs or {},
        continue_final_message=messages[-1].role == "assistant" and not messages[-1].calls,
    )


def _add(turns: Turns, tools: MessagesTools, images: ImageSources, turn: Turn, field: str) -> None:
    for k, block in enumerate(_blocks(turn.content) or _blocks("")):
        at = f"{field}[{k}]"
        match turn.role, block.type:
            case "assistant", "thinking":
                turns.think(block.thinking or "")
            case "assistant", "redacted_thinking":
                pass  # only the model that wrote it could read it
            case "assistant", "tool_use":
                call_id, name = required(block.id, f"{at}.id"), required(block.name, f"{at}.name")
                arguments = json.dumps(block.input or {}, ensure_ascii=False)
                turns.call(PastCall(call_id, name, arguments))
            case "user", "tool_result":
                call_id = required(block.tool_use_id, f"{at}.tool_use_id")
                turns.answer(call_id, _result(block, tools, images, f"{at}.content"), at)
            case "system" | "user", "tool_addition" | "tool_removal":
                turns.say(turn.role, tools.change(block, at))
            case "system" | "user", "tool_reference":
                turns.say(turn.role, _result_part(block, tools, images, at))
            case _, "image":
                turns.say(turn.role, images.add(ImageSource(_image_url(block), at)))
            case _, "thinking" | "redacted_thinking" | "tool_use" | "tool_result":
                problem = f"A {turn.role} message cannot hold the {block.type} block `{at}`."
                raise ApiError(problem, param=at)
            case _:
                turns.say(turn.role, _text(block, at))


def _result(block: ContentBlock, tools: MessagesTools, images: ImageSources, at: str) -> str:
    content = block.content
    if not isinstance(content, str):
        blocks = convert(content or [], list[ContentBlock], at)
        texts = [_result_part(b, tools, images, f"{at}[{k}]") for k, b in enumerate(blocks)]
        content = "\n".join(texts)
    failed = block.is_error or block.status == "failed"
    return f"Error: {content}" if failed else content  # templates have no such flag


def _result_part(block: ContentBlock, tools: MessagesTools, images: ImageSources, at: str) -> str:
    match block.type, block.source:
        case "tool_reference", _:
            return tools.load(required(block.tool_name, f"{at}.tool_name"))
        case "image", _ if url := _image_url(block):
            return images.add(ImageSource(url, at, returned=True))
        case ("image", _) | ("document", {"type": "base64" | "url" | "file"}):
            return UNREADABLE
    return _text(block, at)


def _image_url(block: ContentBlock) -> str:
    match block.source:
        case {"data": str(data)}:
            return f"data:;base64,{data}"
    return url_of(block.source)


def _blocks(content: str | list[ContentBlock] | None) -> list[ContentBlock]:
    return [ContentBlock("text", content)] if isinstance(content, str) else content or []


def _text(block: ContentBlock, at: str) -> str:
    if block.type != "text":
        raise unsupported_type(block.type, at, _BLOCKS)
    return required(block.text, f"{at}.text")


def _format(body: MessagesBody) -> Format | None:
    if body.output_config and body.output_config.format:
        return Format("json_schema", body.output_config.format.schema, True, "output_config.format")
    if body.output_format:
        return Format("json_schema", body.output_format.schema, True, "output_format")
    return None


def _reasoning(body: MessagesBody) -> Reasoning:
    thinking = body.thinking
    if thinking is None or thinking.type in ("disabled", "between_tools"):
        return Reasoning("none")
    check_range("thinking.budget_tokens", thinking.budget_tokens, 0, 2**31 - 1)
    effort = body.output_config.effort if body.output_config else None
    return Reasoning(effort or "high", thinking.budget_tokens)
