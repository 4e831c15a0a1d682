"""DeepSeek-V3.2: V3, where a token sees only the `index_topk` tokens that an indexer chooses."""

from dataclasses import replace
from typing import Literal

from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.indexer import Indexing, indexer
from trunkline.workers.layers.latent import LatentAttention, latent_attention
from trunkline.workers.models.deepseek_v3 import DeepseekV3
from trunkline.workers.models.family import Size


class DeepseekV32(DeepseekV3, kw_only=True):
    max_position_embeddings: Size = 163_840
    head_dim: Size | None = 64
    q_lora_rank: Size = 1536
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    index_topk: Size = 2048
    index_head_dim: Size = 128
    index_n_heads: Size = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_per_layer("mlp_layer_types", self.mlp_layer_types)
        if self.index_head_dim <= self.qk_rope_head_dim:
            raise ValueError("index_head_dim must be larger than qk_rope_head_dim")
        if not self.rope_interleave:  # transformers ignores it, so there is nothing to match
            raise ValueError("rope_interleave: false is not supported with sparse attention")

    @property
    def indexing(self) -> Indexing:
        return Indexing(
            heads=self.index_n_heads,
            head_dim=self.index_head_dim,
            q_rank=self.q_lora_rank,
            top=self.index_topk,
            rope=self.rope,
            interleaved=False,
        )

    def has_indexer(self, index: int) -> bool:
        return True

    def attention(self, make: Factory, index: int) -> LatentAttention:
        name = f"model.layers.{index}.self_attn"
        dense, own = latent_attention(make, name, index, self.latents), None
        if self.has_indexer(index):
            own = indexer(make, f"{name}.indexer", index, self.indexing)
        layer = replace(dense.layer, top=self.index_topk, indexer=own.layer if own else None)
        return replace(dense, layer=layer, indexer=own)

    def is_dense(self, index: int) -> bool:
        if self.mlp_layer_types is None:
            return super().is_dense(index)
        return self.mlp_layer_types[index : index + 1] == ["dense"]
