"""The request bodies of OpenAI's chat and completions APIs, with SGLang's and vLLM's extras.

Every optional field takes null, and unknown fields are ignored.
"""

from typing import Any, Literal

from msgspec import Struct

Json = dict[str, Any]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: Json | bool | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    schema: Json | None = None


class StructuredOutputs(Struct):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: Json | str | None = None


class GenerationBody(Struct, kw_only=True):
    """The fields that chat and completions share."""

    model: str | None = None
    lora_path: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    n: int | None = None
    best_of: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    truncate_prompt_tokens: int | None = None

    response_format: Json | None = None  # a `ResponseFormat`; a structural tag is passed on whole
    json_schema: Json | str | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: Json | str | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    structured_outputs: StructuredOutputs | None = None

    priority: int | None = None
    cache_salt: str | None = None
    prompt_cache_key: str | None = None
    timeout: float | None = None
    rid: str | None = None
    request_id: str | None = None


class RolloutBody(GenerationBody, kw_only=True):
    """And those for trainers, which Responses and Messages have no place for."""

    input_ids: list[int] | None = None
    return_token_ids: bool | None = None
    return_prompt_token_ids: bool | None = None
    return_meta_info: bool | None = None
    prompt_logprobs: int | None = None
    token_ids_logprob: list[int] | None = None
    return_routed_experts: bool | None = None
    routed_experts_start_len: int | None = None
    routed_experts_prompt_start: int | None = None  # vLLM's name


class CompletionBody(RolloutBody, kw_only=True):
    prompt: str | list[Any]
    echo: bool | None = None
    logprobs: int | bool | None = None
    add_special_tokens: bool | None = None


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Any = None  # a URL, or an object with one under `url`
    image: Any = None  # likewise, as Qwen's examples have it
    url: Any = None  # and transformers'


class CalledFunction(Struct):
    name: str
    arguments: str | Json | None = None


class CalledCustomTool(Struct):
    name: str
    input: str | None = None


class ToolCall(Struct):
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None
    id: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart | str] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Grammar(Struct):
    syntax: Literal["lark", "regex"]
    definition: str


class InputFormat(Struct):
    type: Literal["text", "grammar"]
    grammar: Grammar | None = None


class CustomTool(Struct):
    name: str
    description: str | None = None
    format: InputFormat | None = None


class ChatTool(Struct):
    type: Literal["function", "custom"] | None = None
    function: Function | None = None
    custom: CustomTool | None = None


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[ChatTool]


class ChosenTools(Struct):
    type: Literal["function", "custom", "allowed_tools"] | None = None
    function: Function | None = None
    custom: CustomTool | None = None
    allowed_tools: AllowedTools | None = None


class ReasoningOptions(Struct):
    effort: str | None = None
    max_tokens: int | None = None
    enabled: bool | None = None


class ChatBody(RolloutBody, kw_only=True):
    messages: list[ChatMessage]
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[ChatTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChosenTools | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions | None = None
    thinking_budget: int | None = None
    thinking_token_budget: int | None = None
    chat_template_kwargs: Json | None = None
    documents: list[Json] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
