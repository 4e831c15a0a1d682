"""Phi-3 and Phi-4: Mistral with fused projections, and RoPE that may be partial or long."""

from typing import Any, ClassVar

from trunkline.workers.layers.attention import Attention, self_attention
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.rope import Positive, Rope
from trunkline.workers.models.decoder import Mlp
from trunkline.workers.models.family import Family, Size


class Phi3(Family, kw_only=True):
    rotates_part: ClassVar[bool] = True

    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size | None = 4096
    rms_norm_eps: Positive = 1e-5
    sliding_window: Size | None = None

    def rope_of(self, written: dict[str, Any], head_dim: int) -> Rope:
        if written.get("rope_type", written.get("type")) in ("su", "yarn"):  # its older names
            written = written | {"rope_type": "longrope"}
        return super().rope_of(written, head_dim)

    def attention(self, make: Factory, index: int) -> Attention:
        return self_attention(
            make,
            f"model.layers.{index}.self_attn",
            index,
            self.heads,
            rope=self.rope,
            window=self.sliding_window,
            fused=True,
        )

    def mlp(self, make: Factory, index: int) -> Mlp:
        name = f"model.layers.{index}.mlp"
        return make.fused_mlp(f"{name}.gate_up_proj", f"{name}.down_proj", self.intermediate_size)
