"""Mistral 3: the text of Mistral Small 3, and Ministral 3, whose queries grow with position."""

import msgspec

from trunkline.workers.layers.rope import Positive, Temperature
from trunkline.workers.models.family import Size
from trunkline.workers.models.mistral import Mistral


class Mistral3(Mistral, kw_only=True):
    tie_word_embeddings: bool = True  # unless another head is stored
    kv_lora_rank: Size | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kv_lora_rank:
            raise ValueError("its text model is Mistral 4, with latent attention")
        self.temperature()  # which checks it

    def temperature(self) -> Temperature | None:
        written = (self.rope_parameters or {}) | (self.rope_scaling or {})
        if growth := msgspec.convert(written.get("llama_4_scaling_beta") or 0, float):
            return Temperature(growth, self.rope.original_max_position_embeddings)
        return None


class Ministral3(Mistral3, kw_only=True):
    head_dim: Size | None = 128
    max_position_embeddings: Size = 262_144
    rms_norm_eps: Positive = 1e-5
    sliding_window: Size | None = None
    tie_word_embeddings: bool = False

    def __post_init__(self) -> None:
        if self.rope_parameters is None:
            self.rope_parameters = {
                "rope_type": "yarn",
                "rope_theta": 1_000_000.0,
                "factor": 16.0,
                "original_max_position_embeddings": 16_384,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            }
        super().__post_init__()
