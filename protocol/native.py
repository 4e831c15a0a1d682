"""The request bodies of SGLang's native routes."""

from typing import Any

from msgspec import Struct


class GenerateBody(Struct):
    """One prompt's share of a /generate request, beside its `sampling_params`."""

    text: str | None = None
    input_ids: list[int] | None = None
    image_data: Any = None  # a URL or base64, or a list of them
    rid: str | None = None
    stream: bool | None = None
    return_logprob: bool | None = None
    logprob_start_len: int | None = None
    top_logprobs_num: int | None = None
    return_text_in_logprobs: bool | None = None
    token_ids_logprob: list[int] | None = None
    return_routed_experts: bool | None = None
    routed_experts_start_len: int | None = None
    return_prompt_token_ids: bool | None = None
    return_token_ids: bool | None = None  # the answer's always come, so it adds the prompt's
    prompt_logprobs: int | None = None  # vLLM's way to score the whole prompt
    priority: int | None = None
    cache_salt: str | None = None
    extra_key: str | None = None  # SGLang's name for a cache salt
    timeout: float | None = None
    lora_path: str | None = None


class NativeSampling(Struct):
    """The sampling parameters whose names differ from those in chat and completions."""

    max_new_tokens: int | None = 128  # null means as many as the context holds
    min_new_tokens: int | None = None
    sampling_seed: int | None = None


class TokenizeBody(Struct):
    model: str | None = None
    prompt: str | list[str] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Struct):
    tokens: list[Any]
    model: str | None = None
    skip_special_tokens: bool | None = None


class AbortBody(Struct):
    rid: str | None = None
    abort_all: bool | None = None


class LoadAdapterBody(Struct):
    lora_name: str
    lora_path: str
    load_inplace: bool | None = None  # vLLM's: replace any adapter of this name


class UnloadAdapterBody(Struct):
    lora_name: str
