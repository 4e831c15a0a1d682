"""The request body of OpenAI's Responses API. Optional fields take null."""

from typing import Any, Literal

from msgspec import Struct

Json = dict[str, Any]


class Part(Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Any = None  # once checked, text
    detail: Any = None  # only repeated


class Item(Struct, omit_defaults=True):
    """The fields of every type of input item. Stores hold these, so none may change its meaning."""

    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    execution: str | None = None
    output: str | list[Part] | None = None
    server_label: str | None = None
    error: str | Json | None = None
    tools: list[Json] | None = None
    action: Json | None = None
    results: list[Json] | None = None
    container_id: str | None = None
    code: str | None = None
    outputs: list[Json] | None = None


class Function(Struct):
    type: str = "function"
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class InputFormat(Struct):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ClientTool(Struct):
    """A function, a custom tool, a namespace of those, or a search for more."""

    type: str | None = None
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    tools: list[Json] | None = None
    defer_loading: bool | None = None
    namespace: str | None = None  # in `tool_choice`


class ToolNames(Struct, forbid_unknown_fields=True):
    tool_names: tuple[str, ...] | None = None


class ServerTool(Struct):
    type: str
    server_label: str | None = None
    allowed_tools: tuple[str, ...] | ToolNames | None = None
    name: str | None = None  # in `tool_choice`


class ChosenTools(Struct, omit_defaults=True):
    type: str
    server_label: str | None = None
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[Json] | None = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | None = None


class ReasoningOptions(Struct):
    effort: str | None = None


class ResponsesBody(Struct):
    model: str | None = None
    input: str | list[Item] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    stream: bool | None = None
    store: bool | None = None
    background: bool | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = None
    user: str | None = None

    tools: list[Json] | None = None  # each a `ClientTool` or a `ServerTool`
    max_tool_calls: int | None = None
    tool_choice: Literal["auto", "none", "required"] | ChosenTools | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    max_output_tokens: int | None = None
    top_logprobs: int | None = None
    thinking_budget: int | None = None
    chat_template_kwargs: Json | None = None
