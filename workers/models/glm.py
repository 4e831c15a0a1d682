"""Dense GLM-4: RoPE on neighbours in half of each head, and from 0414 on two more norms a layer."""

from typing import ClassVar

from trunkline.workers.layers.attention import Attention, self_attention
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.rope import Positive
from trunkline.workers.models.decoder import Mlp, Model
from trunkline.workers.models.family import Family, Size
from trunkline.workers.models.sandwich import Norms, Sandwiches, SandwichModel


class Glm(Family, kw_only=True):
    rotates_part: ClassVar[bool] = True

    num_key_value_heads: Size | None = 2
    head_dim: Size | None = 128
    max_position_embeddings: Size = 131_072
    rms_norm_eps: Positive = 1.5625e-7
    partial_rotary_factor: float | None = 0.5
    attention_bias: bool = True

    def attention(self, make: Factory, index: int) -> Attention:
        return self_attention(
            make,
            f"model.layers.{index}.self_attn",
            index,
            self.heads,
            rope=self.rope,
            interleaved=True,
            qkv_bias=self.attention_bias,
        )

    def mlp(self, make: Factory, index: int) -> Mlp:
        name = f"model.layers.{index}.mlp"
        return make.fused_mlp(f"{name}.gate_up_proj", f"{name}.down_proj", self.intermediate_size)


class Glm4(Glm, kw_only=True):
    def build(self, make: Factory) -> Model:
        norms = Norms("post_self_attn_layernorm", "post_attention_layernorm", "post_mlp_layernorm")
        parts = Sandwiches(self, make, norms)
        return SandwichModel(parts, parts.blocks())
