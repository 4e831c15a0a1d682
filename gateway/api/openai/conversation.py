"""Maps a chat request's messages, tools and reasoning fields onto the internal request."""

import json

from trunkline.gateway.api.base.errors import required
from trunkline.gateway.api.base.media import (
    IMAGE_PARTS,
    OTHER_MEDIA_PARTS,
    unsupported_part,
    url_of,
)
from trunkline.gateway.api.base.tools import custom_call, custom_tool
from trunkline.gateway.errors import ApiError
from trunkline.gateway.images.marks import ImageSources
from trunkline.gateway.request import (
    UNREADABLE,
    Conversation,
    ImageSource,
    InputGrammar,
    Message,
    PastCall,
    Reasoning,
    Tool,
    ToolChoice,
)
from trunkline.gateway.sampling import check_range
from trunkline.protocol.openai import (
    ChatBody,
    ChatMessage,
    ChatTool,
    ContentPart,
    ToolCall,
)

_TEXT_PARTS = ("text", "input_text", "output_text")


def to_conversation(body: ChatBody, images: ImageSources) -> Conversation:
    """Adds its images to `images`."""
    if body.continue_final_message and body.add_generation_prompt:
        raise ApiError(
            "`continue_final_message` and `add_generation_prompt` cannot both be true.",
            param="continue_final_message",
        )
    kwargs = body.chat_template_kwargs or {}
    if body.documents is not None:
        kwargs = {**kwargs, "documents": body.documents}
    return Conversation(
        tuple([_message(message, k, images) for k, message in enumerate(body.messages)]),
        _tools(body.tools or [], "tools"),
        _tool_choice(body),
        kwargs,
        continue_final_message=bool(body.continue_final_message),
        add_generation_prompt=body.add_generation_prompt is not False,
        input_ids=body.input_ids,
    )


def to_reasoning(body: ChatBody) -> Reasoning:
    effort, budget = body.reasoning_effort, body.thinking_budget
    if budget is None:
        budget = body.thinking_token_budget
    if nested := body.reasoning:
        effort = effort or ("none" if nested.enabled is False else nested.effort)
        budget = nested.max_tokens if budget is None else budget
    check_range("thinking_budget", budget, 0, 2**31 - 1)
    return Reasoning(effort, budget)


def _message(message: ChatMessage, position: int, images: ImageSources) -> Message:
    content, role = message.content, message.role
    if isinstance(content, list):
        field = f"messages[{position}].content"
        texts = [_part_text(part, role, field, k, images) for k, part in enumerate(content)]
        content = "\n".join(texts)
    elif content is None and role == "user":
        required(content, f"messages[{position}].content")
    reasoning = message.reasoning_content
    return Message(
        message.role,
        content or message.refusal or "",
        message.reasoning if reasoning is None else reasoning,
        tuple([_past_call(call, position) for call in message.tool_calls or ()]),
        message.tool_call_id,
        message.name,
    )


def _part_text(part: ContentPart | str, role: str, field: str, k: int, images: ImageSources) -> str:
    if isinstance(part, str):
        return part
    if part.type == "refusal":
        return part.refusal or ""
    if part.type in IMAGE_PARTS:
        url = url_of(part.image_url or part.image or part.url)
        if url or role != "tool":
            return images.add(ImageSource(url, f"{field}[{k}]", role == "tool", field))
    if part.type in (*IMAGE_PARTS, *OTHER_MEDIA_PARTS) and role == "tool":
        return UNREADABLE
    if part.type not in _TEXT_PARTS:
        raise unsupported_part(part.type, f"{field}[{k}]", field)
    if part.text is None:
        raise ApiError(f"`{field}` has a text part without `text`.", param=field)
    return part.text


def _past_call(call: ToolCall, position: int) -> PastCall:
    if call.custom and not call.function:
        return custom_call(call.id or "", call.custom.name, call.custom.input or "")
    function = required(call.function, f"messages[{position}].tool_calls.function")
    arguments = function.arguments
    if isinstance(arguments, dict):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return PastCall(call.id or "", function.name, arguments or "")


def _tools(tools: list[ChatTool], field: str) -> tuple[Tool, ...]:
    return tuple([_tool(tool, field, k) for k, tool in enumerate(tools)])


def _tool(tool: ChatTool, field: str, position: int) -> Tool:
    if function := tool.function:
        return Tool(function.name, function.description, function.parameters, bool(function.strict))
    if tool.custom is None:
        raise ApiError(f"Each entry of `{field}` needs a `function` or a `custom`.", param=field)
    form, grammar = tool.custom.format, None
    if form and form.type == "grammar":
        given = required(form.grammar, f"{field}[{position}].custom.format.grammar")
        grammar = InputGrammar(given.syntax, given.definition)
    return custom_tool(tool.custom.name, tool.custom.description, grammar)


def _tool_choice(body: ChatBody) -> ToolChoice:
    choice, parallel = body.tool_choice or "auto", body.parallel_tool_calls is not False
    if isinstance(choice, str):
        return ToolChoice(choice, parallel=parallel)
    if allowed := choice.allowed_tools:
        tools = _tools(allowed.tools, "tool_choice.allowed_tools.tools")
        return ToolChoice(allowed.mode, tuple(tool.name for tool in tools), parallel)
    if (named := choice.function or choice.custom) is None:
        raise ApiError(
            "`tool_choice` needs `function`, `custom` or `allowed_tools`.", param="tool_choice"
        )
    return ToolChoice("required", (named.name,), parallel=False)
