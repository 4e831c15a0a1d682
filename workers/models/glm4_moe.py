"""GLM-4.5 to 4.7: DeepSeek-V3's experts and prediction layer, with grouped-query attention."""

from typing import ClassVar

from trunkline.workers.layers.attention import Attention, Heads, QkNorm, self_attention
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.rope import Positive
from trunkline.workers.models.deepseek_v3 import DeepseekV3
from trunkline.workers.models.family import Count, Size


class Glm4Moe(DeepseekV3, kw_only=True):
    rotates_part: ClassVar[bool] = True

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    rms_norm_eps: Positive = 1e-5
    partial_rotary_factor: float | None = 0.5
    use_qk_norm: bool = False
    first_k_dense_replace: Count = 1
    n_routed_experts: Size = 128
    n_group: Size | None = 1
    topk_group: Size | None = 1
    routed_scaling_factor: Positive = 1.0

    @property
    def heads(self) -> Heads:
        query = self.num_attention_heads
        size = self.head_dim or self.hidden_size // query
        return Heads(query, self.num_key_value_heads or query, size)

    def attention(self, make: Factory, index: int) -> Attention:
        return self_attention(
            make,
            f"model.layers.{index}.self_attn",
            index,
            self.heads,
            rope=self.rope,
            qkv_bias=self.attention_bias,
            qk_norm=QkNorm(self.rms_norm_eps) if self.use_qk_norm else None,
        )
