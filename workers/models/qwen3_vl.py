"""The text of Qwen3-VL: Qwen3 or Qwen3-MoE, with other defaults.

Its RoPE has a section for each axis of an image. In text, all three are the position.
"""

from trunkline.workers.layers.rope import Positive
from trunkline.workers.layers.stacking import OneByOne
from trunkline.workers.models.family import Count, Size
from trunkline.workers.models.qwen3 import Qwen3
from trunkline.workers.models.qwen3_moe import Qwen3Moe


class Qwen3Vl(Qwen3, kw_only=True):
    max_position_embeddings: Size = 128_000
    rope_theta: Positive = 500_000.0


class Qwen3VlMoe(Qwen3Moe, kw_only=True):
    num_key_value_heads: Size | None = 16
    max_position_embeddings: Size = 128_000
    rope_theta: Positive = 500_000.0
    tie_word_embeddings: bool = True
    num_experts: Count = 60
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1408
    norm_topk_prob: bool = True

    def layout(self, name: str) -> OneByOne:
        """Its stacks were published transposed, and transformers saves them upright."""
        return OneByOne(name, transposed="by shape")
