"""The request body of Anthropic's Messages API. Optional fields take null."""

from typing import Any, Literal

from msgspec import Struct

Json = dict[str, Any]


class ContentBlock(Struct):
    """The fields of every type of block."""

    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: Any = None  # of a tool result: `Content`
    is_error: bool | None = None
    status: Any = None  # of a tool result: `failed` is `is_error`
    source: Any = None  # of an image or a document
    tool_name: str | None = None
    tool: Json | None = None  # a `ToolChange`


Content = str | list[ContentBlock]


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content


class ToolDefinition(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChange(Struct):
    type: Literal["tool_reference", "tool_definition"]
    name: str | None = None
    definition: ToolDefinition | None = None


class ChosenTool(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(Struct):
    messages: list[Turn]
    model: str | None = None
    system: Content | None = None
    stream: bool | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[ToolDefinition] | None = None
    tool_choice: ChosenTool | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: Json | None = None
