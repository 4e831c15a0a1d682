"""The text of Idefics3 and SmolVLM: Llama, with a config that may leave out transformers' sizes."""

from typing import Literal

from msgspec import Struct

from trunkline.workers.models.family import Size
from trunkline.workers.models.llama import Llama


class _TextConfig(Struct):
    model_type: Literal["llama"] = "llama"  # transformers would take any family


class Idefics3(Llama, kw_only=True):
    text_config: _TextConfig
    vocab_size: Size = 32_000
    hidden_size: Size = 4096
    intermediate_size: Size = 11_008
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32
