"""GLM-4.7-Flash: DeepSeek-V3 with other sizes, and a list of its dense layers."""

from typing import Literal

from trunkline.workers.layers.rope import Positive
from trunkline.workers.models.deepseek_v3 import DeepseekV3
from trunkline.workers.models.family import Size


class Glm4MoeLite(DeepseekV3, kw_only=True):
    num_key_value_heads: Size | None = 20
    max_position_embeddings: Size = 202_752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Size | None = 768
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    n_routed_experts: Size = 64
    n_group: Size | None = 1
    topk_group: Size | None = 1
    num_experts_per_tok: Size = 4
    routed_scaling_factor: Positive = 1.8

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_per_layer("mlp_layer_types", self.mlp_layer_types)

    def is_dense(self, index: int) -> bool:
        listed = self.mlp_layer_types or ["dense"]
        return index < len(listed) and listed[index] == "dense"
