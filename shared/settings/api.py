"""Settings of the API that gateways serve."""

from dataclasses import dataclass
from typing import Any, Literal

from trunkline.protocol.sampling import MAX_TOP_LOGPROBS
from trunkline.shared.settings.declare import setting

_SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, 2**31),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 10),
    "max_new_tokens": (1, 2**31),
}


@dataclass(frozen=True)
class ApiSettings:
    served_model_name: str | None = setting(None, "The name that clients use. Default: as given.")
    model_aliases: tuple[str, ...] = setting((), "More names that clients may use for the model.")
    chat_template: str | None = setting(None, "A Jinja file, or Jinja text, to render chats with.")
    default_chat_template_kwargs: dict[str, Any] | None = setting(  # noqa: RUF009
        None, "The template's variables that a request omits, such as `enable_thinking`."
    )
    sampling_defaults: Literal["model", "openai"] = setting(
        "model", "Whether values that a request omits come from `generation_config.json`."
    )
    override_generation_config: dict[str, Any] | None = setting(  # noqa: RUF009
        None,
        "Defaults that win over `--sampling-defaults`: "
        + ", ".join(f"`{name}`" for name in _SAMPLING_RANGES)
        + ".",
    )
    request_timeout: float | None = setting(
        None,
        "Seconds after which a request fails with a 408. Its own `timeout` may be shorter. "
        "Default: no deadline.",
        minimum=0.001,
    )
    max_logprobs: int = setting(
        20,
        "The most alternatives that a request may ask for beside each token. -1, or anything above "
        f"it, means {MAX_TOP_LOGPROBS:,}.",
        minimum=-1,
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = setting(
        "raw_logprobs",
        "Whether an answer's logprobs are the model's own, or those of the distribution that was "
        "sampled: after penalties, grammars, temperature, `top_k`, `top_p` and `min_p`.",
    )
    seed: int | None = setting(
        None,
        "Seeds the requests that bring no `seed`, in the order in which they come. Each copy of "
        "`trunkline gateway` adds its host name and port. Default: random.",
        aliases=("--random-seed",),
    )
    enable_force_include_usage: bool = setting(
        False,
        "End every chat and completions stream with its usage, whatever `stream_options` says.",
        aliases=("--stream-response-default-include-usage",),
    )
    return_tokens_as_token_ids: bool = setting(
        False, "The default of the request field of that name: logprobs name tokens `token_id:N`."
    )
    isolate_cache_by_key: bool = setting(
        False, "Keep each API key's prefix cache apart, so that timing reveals no other's prompts."
    )
    escape_special_tokens: bool = setting(
        False, "Tokenize special-token text in messages and tools as ordinary text."
    )
    token_cache_mb: int = setting(
        32, "MiB in each gateway for the token ids of text that it has seen.", minimum=0
    )

    @property
    def top_logprobs(self) -> int:
        return self.max_logprobs if 0 <= self.max_logprobs < MAX_TOP_LOGPROBS else MAX_TOP_LOGPROBS

    def __post_init__(self) -> None:
        for name, value in (self.override_generation_config or {}).items():
            if name not in _SAMPLING_RANGES:
                raise ValueError(
                    f"--override-generation-config has {name!r}, and takes only "
                    + ", ".join(_SAMPLING_RANGES)
                )
            low, high = _SAMPLING_RANGES[name]
            whole = name in ("top_k", "max_new_tokens")
            if type(value) not in ((int,) if whole else (int, float)) or not low <= value <= high:
                raise ValueError(
                    f"{name} in --override-generation-config must be a "
                    f"{'whole ' if whole else ''}number from {low:,} to {high:,}, not {value!r}"
                )
