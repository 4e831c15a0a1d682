"""Qwen3: Qwen2, with an RMSNorm on each query and key head in place of the biases."""

from workers.layers.factory import Factory
from workers.layers.parts import Attention
from workers.models.family import Size
from workers.models.qwen2 import Qwen2


class Qwen3(Qwen2, kw_only=True):
    head_dim: Size | None = 128
    attention_bias: bool = False

    def attention(self, make: Factory, index: int) -> Attention:
        return make.attention(
            f"model.layers.{index}.self_attn",
            index,
            self.heads,
            rope=self.rope,
            window=self.window(index),
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            qk_norm_eps=self.rms_norm_eps,
        )
