"""The shapes of unstreamed answers, for `/openapi.json`.

Gateways write answers without these types, for speed; a test holds real answers to them. Every
answer may gain fields.
"""

from typing import Any, Literal

from msgspec import Struct

from trunkline.protocol.anthropic import ContentBlock
from trunkline.protocol.openai import ChatMessage, Json
from trunkline.protocol.responses import Item
from trunkline.protocol.stored import Failure, Status

FinishReason = Literal["stop", "length", "tool_calls", "abort"]


class Problem(Struct):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class Error(Struct):
    error: Problem


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class _TrainersFields(Struct, kw_only=True):
    """Of a choice, and only if they were asked for."""

    token_ids: list[int] = []
    prompt_token_ids: list[int] = []
    meta_info: Json = {}
    routed_experts: str = ""


class ChatChoice(_TrainersFields):
    index: int
    message: ChatMessage
    logprobs: Json | None
    finish_reason: FinishReason
    matched_stop: str | int | None
    weight_version: str = ""
    weight_versions: list[Json] = []  # only if an update came in between


class ChatCompletion(Struct):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    metadata: dict[str, str] = {}


class CompletionChoice(_TrainersFields):
    index: int
    text: str
    logprobs: Json | None
    finish_reason: FinishReason
    matched_stop: str | int | None
    weight_version: str = ""
    weight_versions: list[Json] = []  # only if an update came in between


class Completion(Struct):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage
    metadata: dict[str, str] = {}


class Model(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    routes: list[str] = []  # only of a pooling model


class Models(Struct):
    object: Literal["list"]
    data: list[Model]


class Response(Struct):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    status: Status
    model: str
    output: list[Item]
    usage: Json | None
    error: Failure | None
    incomplete_details: Json | None
    weight_version: str = ""


class InputItems(Struct):
    object: Literal["list"]
    data: list[Item]
    has_more: bool


class Deleted(Struct):
    id: str
    deleted: bool


class InputTokens(Struct):
    input_tokens: int


class Message(Struct):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    stop_reason: str
    stop_sequence: str | None
    usage: Json
    weight_version: str = ""


class Generated(Struct):
    text: str
    output_ids: list[int]
    meta_info: Json


class Tokens(Struct):
    """For a list of prompts, `tokens`, `count` and `token_strs` have an entry for each."""

    tokens: list[Any]
    count: int | list[int]
    max_model_len: int
    token_strs: list[Any] = []


class Detokenized(Struct):
    text: str | list[str]
    prompt: str | list[str]


class Success(Struct):
    success: bool


class Adapters(Struct):
    success: bool
    error_message: str
    loaded_adapters: dict[str, str]  # folders by name


class Healthy(Struct):
    status: Literal["ok", "paused", "updating", "asleep"]


class ServerLoad(Struct):
    server_load: int
    status: Literal["ok", "paused", "updating", "asleep"] = "ok"


class Version(Struct):
    version: str
