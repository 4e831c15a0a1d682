"""Qwen3-MoE: Qwen3, with a mixture of experts in all its layers or some."""

from trunkline.workers.kernels.interface import Routing
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.moe import Mixture
from trunkline.workers.layers.stacking import OneByOne
from trunkline.workers.models.decoder import Mlp
from trunkline.workers.models.family import Count, Size
from trunkline.workers.models.qwen3 import Qwen3


class Qwen3Moe(Qwen3, kw_only=True):
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None
    num_experts: Count = 128
    num_local_experts: Count | None = None  # its name once transformers 5 has saved it
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def layout(self, name: str) -> OneByOne:
        return OneByOne(name)

    def mlp(self, make: Factory, index: int) -> Mlp:
        experts = self.num_experts if self.num_local_experts is None else self.num_local_experts
        dense = index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step
        if dense or not experts:
            return super().mlp(make, index)
        name = f"model.layers.{index}.mlp"
        return make.moe(
            Mixture(
                experts=experts,
                size=self.moe_intermediate_size,
                layout=self.layout(name),
                routing=Routing(self.num_experts_per_tok, renormalize=self.norm_topk_prob),
                router=f"{name}.gate",
            )
        )
