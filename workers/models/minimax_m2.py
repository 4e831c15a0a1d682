"""MiniMax-M2: norms across all query heads and all key heads, and experts by sigmoid scores."""

from typing import ClassVar, Literal

from trunkline.workers.kernels.interface import Routing
from trunkline.workers.layers.attention import Attention, QkNorm, self_attention
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.moe import Mixture
from trunkline.workers.layers.rope import Positive
from trunkline.workers.layers.stacking import OneByOne
from trunkline.workers.models.decoder import Mlp
from trunkline.workers.models.family import Family, Size


class MiniMaxM2(Family, kw_only=True):
    rotates_part: ClassVar[bool] = True

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 196_608
    rope_theta: Positive = 5_000_000.0
    rotary_dim: Size | None = None
    qk_norm_type: Literal["per_layer"] = "per_layer"
    num_local_experts: Size = 256
    num_experts_per_tok: Size = 8
    scoring_func: Literal["sigmoid"] = "sigmoid"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rotary_dim and self.partial_rotary_factor is None:
            self.partial_rotary_factor = self.rotary_dim / self.heads.size

    def attention(self, make: Factory, index: int) -> Attention:
        name, norm = f"model.layers.{index}.self_attn", QkNorm(self.rms_norm_eps, across_heads=True)
        return self_attention(make, name, index, self.heads, rope=self.rope, qk_norm=norm)

    def mlp(self, make: Factory, index: int) -> Mlp:
        name = f"model.layers.{index}.block_sparse_moe"
        return make.moe(
            Mixture(
                experts=self.num_local_experts,
                size=self.intermediate_size,
                layout=OneByOne(name, gate="w1", up="w3", down="w2"),
                routing=Routing(self.num_experts_per_tok, score="sigmoid", renormalize=True),
                router=f"{name}.gate",
                float32_router=True,
                correction=f"{name}.e_score_correction_bias",
            )
        )
