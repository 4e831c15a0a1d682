"""GLM-5: DeepSeek-V3.2 with other sizes. From 5.2, most layers reuse an earlier one's choice."""

import re
from dataclasses import replace
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta

from trunkline.workers.layers.indexer import Indexing
from trunkline.workers.layers.rope import Positive
from trunkline.workers.models.deepseek_v32 import DeepseekV32
from trunkline.workers.models.family import Size

IndexerTypes: TypeAlias = list[Literal["full", "shared"]]


class Glm5(DeepseekV32, kw_only=True):
    num_key_value_heads: Size | None = 64
    max_position_embeddings: Size = 202_752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Size = 2048
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    n_group: Size | None = 1
    topk_group: Size | None = 1
    index_n_heads: Size = 32
    indexer_rope_interleave: bool = True
    # Three ways to say which layers have an indexer. The first that is given counts.
    indexer_types: IndexerTypes | None = None
    index_topk_pattern: IndexerTypes | Annotated[str, Meta(pattern="^[FS]*$")] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_per_layer("indexer_types or index_topk_pattern", self._listed)
        if not self.has_indexer(0):
            raise ValueError("the first layer must have an indexer of its own")
        if not self.indexer_rope_interleave:  # which transformers ignores too
            raise ValueError("indexer_rope_interleave: false is not supported")

    @property
    def indexing(self) -> Indexing:
        return replace(super().indexing, interleaved=True)

    @property
    def _listed(self) -> list[bool] | None:
        kinds = self.index_topk_pattern if self.indexer_types is None else self.indexer_types
        return None if kinds is None else [kind in ("full", "F") for kind in kinds]

    def has_indexer(self, index: int) -> bool:
        if index >= self.num_hidden_layers:  # the prediction layer
            return True
        if listed := self._listed:
            return listed[index]
        return max(index - self.index_skip_topk_offset + 1, 0) % max(self.index_topk_freq, 1) == 0

    def may_begin_stage(self, index: int) -> bool:
        return self.has_indexer(index)

    def ignores(self, tensor: str) -> bool:
        """A layer that reuses a choice may have been stored with an indexer of its own."""
        own = re.match(r"model\.layers\.(\d+)\.self_attn\.indexer\.", tensor)
        return bool(own and not self.has_indexer(int(own[1]))) or super().ignores(tensor)
