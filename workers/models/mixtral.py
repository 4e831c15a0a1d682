"""Mixtral: Mistral, with a mixture of experts in place of each MLP."""

from trunkline.workers.kernels.interface import Routing
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.moe import Mixture
from trunkline.workers.layers.rope import Positive
from trunkline.workers.layers.stacking import OneByOne
from trunkline.workers.models.decoder import Mlp
from trunkline.workers.models.family import Size
from trunkline.workers.models.mistral import Mistral


class Mixtral(Mistral, kw_only=True):
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1_000_000.0
    sliding_window: Size | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def mlp(self, make: Factory, index: int) -> Mlp:
        name = f"model.layers.{index}.block_sparse_moe"
        return make.moe(
            Mixture(
                experts=self.num_local_experts,
                size=self.intermediate_size,
                layout=OneByOne(name, gate="w1", up="w3", down="w2"),
                routing=Routing(self.num_experts_per_tok, renormalize=True),
                router=f"{name}.gate",
            )
        )
