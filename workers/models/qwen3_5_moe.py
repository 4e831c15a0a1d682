"""Sparse Qwen3.5 and 3.6: routed experts in each layer, beside a shared one with its own gate."""

from trunkline.workers.kernels.interface import Routing
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.moe import Mixture
from trunkline.workers.layers.stacking import OneByOne
from trunkline.workers.models.decoder import Mlp
from trunkline.workers.models.family import Size
from trunkline.workers.models.qwen3_5 import Qwen35


class Qwen35Moe(Qwen35, kw_only=True):
    intermediate_size: Size = 5632  # only Qwen3-Next may have dense layers
    num_key_value_heads: Size | None = 2
    num_experts: Size = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512

    def routing(self) -> Routing:
        return Routing(self.num_experts_per_tok, renormalize=True)

    def mlp_of(self, make: Factory, name: str, index: int) -> Mlp:
        mixture = Mixture(
            experts=self.num_experts,
            size=self.moe_intermediate_size,
            layout=OneByOne(name),
            routing=self.routing(),
            router=f"{name}.gate",
            shared_gate=f"{name}.shared_expert_gate",
        )
        shared = make.mlp(f"{name}.shared_expert", self.shared_expert_intermediate_size)
        return make.moe(mixture, shared)
