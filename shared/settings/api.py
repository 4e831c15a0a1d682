"""Settings of the API that gateways serve."""

from dataclasses import dataclass
from typing import Literal

from shared.settings.declare import setting


@dataclass(frozen=True)
class ApiSettings:
    served_model_name: str | None = setting(None, "The name that clients use. Default: as given.")
    chat_template: str | None = setting(None, "A Jinja file, or Jinja text, to render chats with.")
    sampling_defaults: Literal["model", "openai"] = setting(
        "model", "Whether values that a request omits come from `generation_config.json`."
    )
    request_timeout: float | None = setting(
        None,
        "Seconds after which a request fails with a 408. Its own `timeout` may be shorter. "
        "Default: no deadline.",
        minimum=0.001,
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
