"""What a call to `LLM` may ask for, with vLLM's names and defaults."""

from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The shape of an answer. Give one."""

    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: str | None = None


@dataclass(slots=True)
class SamplingParams:
    """Each is the request field of that name. The server checks the values."""

    n: int = 1
    _: KW_ONLY
    max_tokens: int | None = 16  # None, or more than the context holds, fills the context
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None


@dataclass(frozen=True)
class LoRARequest:
    """The PEFT adapter in the folder `lora_path`."""

    lora_name: str
    lora_int_id: int  # vLLM's key; here the name and the path tell adapters apart
    lora_path: str
