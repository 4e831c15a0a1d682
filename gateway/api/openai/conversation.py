"""Maps a chat request's messages, tools and reasoning fields onto the internal request."""

import json

from gateway.errors import ApiError
from gateway.request import Conversation, Message, PastCall, Reasoning, Tool, ToolChoice
from gateway.sampling import check_range
from protocol.openai import ChatBody, ChatMessage, ContentPart, Function, FunctionTool, ToolCall

_TEXT_PARTS = ("text", "input_text", "output_text")


def to_conversation(body: ChatBody) -> Conversation:
    if body.continue_final_message and body.add_generation_prompt:
        raise ApiError(
            "`continue_final_message` and `add_generation_prompt` cannot both be true.",
            param="continue_final_message",
        )
    kwargs = body.chat_template_kwargs or {}
    if body.documents is not None:
        kwargs = {**kwargs, "documents": body.documents}
    functions = _functions(body.tools or [], "tools")
    return Conversation(
        tuple([_message(message, k) for k, message in enumerate(body.messages)]),
        tuple([Tool(f.name, f.description, f.parameters, bool(f.strict)) for f in functions]),
        _tool_choice(body),
        kwargs,
        continue_final_message=bool(body.continue_final_message),
        add_generation_prompt=body.add_generation_prompt is not False,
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


def _message(message: ChatMessage, position: int) -> Message:
    content = message.content
    if isinstance(content, list):
        field = f"messages[{position}].content"
        content = "\n".join([_part_text(part, field) for part in content])
    reasoning = message.reasoning_content
    return Message(
        message.role,
        content or message.refusal or "",
        message.reasoning if reasoning is None else reasoning,
        tuple(map(_past_call, message.tool_calls or ())),
        message.tool_call_id,
        message.name,
    )


def _part_text(part: ContentPart | str, field: str) -> str:
    if isinstance(part, str):
        return part
    if part.type == "refusal":
        return part.refusal or ""
    if part.type not in _TEXT_PARTS:
        raise ApiError(
            f"`{field}` has a part of type {part.type[:50]!r}. This server takes text only: no "
            "images, audio or files.",
            param=field,
        )
    if part.text is None:
        raise ApiError(f"`{field}` has a text part without `text`.", param=field)
    return part.text


def _past_call(call: ToolCall) -> PastCall:
    arguments = call.function.arguments
    if isinstance(arguments, dict):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return PastCall(call.id or "", call.function.name, arguments or "")


def _functions(tools: list[FunctionTool], field: str) -> list[Function]:
    functions = [tool.function for tool in tools if tool.function is not None]
    if len(functions) < len(tools):
        raise ApiError(f"Each entry of `{field}` needs a `function`.", param=field)
    return functions


def _tool_choice(body: ChatBody) -> ToolChoice:
    choice, parallel = body.tool_choice or "auto", body.parallel_tool_calls is not False
    if isinstance(choice, str):
        return ToolChoice(choice, parallel=parallel)
    if allowed := choice.allowed_tools:
        functions = _functions(allowed.tools, "tool_choice.allowed_tools.tools")
        return ToolChoice(allowed.mode, tuple(function.name for function in functions), parallel)
    if choice.function is None:
        raise ApiError("`tool_choice` needs `function` or `allowed_tools`.", param="tool_choice")
    return ToolChoice("required", (choice.function.name,), parallel=False)
