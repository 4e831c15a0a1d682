"""Llama: grouped-query attention with RoPE, and a SwiGLU MLP."""

from workers.layers.factory import Factory
from workers.layers.parts import Attention
from workers.models.decoder import Mlp
from workers.models.family import Family


class Llama(Family, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False

    def attention(self, make: Factory, index: int) -> Attention:
        return make.attention(
            f"model.layers.{index}.self_attn",
            index,
            self.heads,
            rope=self.rope,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
        )

    def mlp(self, make: Factory, index: int) -> Mlp:
        return make.mlp(f"model.layers.{index}.mlp", self.intermediate_size, bias=self.mlp_bias)
