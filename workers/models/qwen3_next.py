"""Qwen3-Next: sparse Qwen3.5, with the delta rule's projections stored in two tensors."""

from typing import ClassVar

from trunkline.workers.kernels.interface import Routing
from trunkline.workers.layers.factory import Factory
from trunkline.workers.models.decoder import Mlp
from trunkline.workers.models.family import Size
from trunkline.workers.models.qwen3_5_moe import Qwen35Moe


class Qwen3Next(Qwen35Moe, kw_only=True):
    interleaves: ClassVar[bool] = True

    num_experts: Size = 512
    num_experts_per_tok: Size = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def routing(self) -> Routing:
        return Routing(self.num_experts_per_tok, renormalize=self.norm_topk_prob)

    def mlp_of(self, make: Factory, name: str, index: int) -> Mlp:
        if index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return make.mlp(name, self.intermediate_size)
        return super().mlp_of(make, name, index)
