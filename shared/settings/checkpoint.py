"""Settings of where a model's files come from, and what is changed in them."""

from dataclasses import dataclass
from typing import Any

from trunkline.shared.settings.declare import setting


@dataclass(frozen=True)
class CheckpointSettings:
    download_dir: str | None = setting(
        None, "The folder for the model and its tokenizer. Default: Hugging Face's cache."
    )
    tokenizer_path: str | None = setting(
        None,
        "A Hub name or a folder to take the tokenizer and chat template from. Default: the model.",
        aliases=("--tokenizer",),
    )
    json_model_override_args: dict[str, Any] | None = setting(  # noqa: RUF009
        None,
        "Fields that replace those of `config.json`, such as `rope_scaling`.",
        aliases=("--hf-overrides",),
    )
    skip_tokenizer_init: bool = setting(
        False,
        "Read no tokenizer: prompts are token ids, and answers have ids but no text. Gateways and "
        "workers both need it.",
    )
