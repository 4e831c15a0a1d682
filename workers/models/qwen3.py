"""Qwen3: Qwen2, with an RMSNorm on each query and key head in place of the biases."""

from trunkline.workers.layers.attention import Attention, QkNorm, self_attention
from trunkline.workers.layers.factory import Factory
from trunkline.workers.models.family import Size
from trunkline.workers.models.qwen2 import Qwen2


class Qwen3(Qwen2, kw_only=True):
    head_dim: Size | None = 128
    attention_bias: bool = False

    def attention(self, make: Factory, index: int) -> Attention:
        return self_attention(
            make,
            f"model.layers.{index}.self_attn",
            index,
            self.heads,
            rope=self.rope,
            window=self.window(index),
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            qk_norm=QkNorm(self.rms_norm_eps),
        )
