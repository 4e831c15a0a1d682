"""Llama: grouped-query attention with RoPE, and a SwiGLU MLP."""

from trunkline.workers.layers.attention import self_attention
from trunkline.workers.layers.factory import Factory
from trunkline.workers.models.decoder import Mixer, Mlp
from trunkline.workers.models.family import Family


class Llama(Family, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False

    def attention(self, make: Factory, index: int) -> Mixer:
        return self_attention(
            make,
            f"model.layers.{index}.self_attn",
            index,
            self.heads,
            rope=self.rope,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
        )

    def mlp(self, make: Factory, index: int) -> Mlp:
        return make.mlp(f"model.layers.{index}.mlp", self.intermediate_size, bias=self.mlp_bias)
