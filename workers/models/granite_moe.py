"""GraniteMoE: Granite, with a mixture of experts in place of each MLP."""

from trunkline.workers.kernels.interface import Routing
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.moe import Mixture
from trunkline.workers.layers.stacking import Stacked
from trunkline.workers.models.decoder import Mlp
from trunkline.workers.models.family import Size
from trunkline.workers.models.granite import Granite


def granite_mixture(index: int, experts: int, size: int, top_k: int) -> Mixture:
    name = f"model.layers.{index}.block_sparse_moe"
    return Mixture(
        experts=experts,
        size=size,
        layout=Stacked(f"{name}.input_linear.weight", f"{name}.output_linear.weight"),
        routing=Routing(top_k, renormalize=True),
        router=f"{name}.router.layer",
    )


class GraniteMoe(Granite, kw_only=True):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def mlp(self, make: Factory, index: int) -> Mlp:
        sizes = self.num_local_experts, self.intermediate_size, self.num_experts_per_tok
        return make.moe(granite_mixture(index, *sizes))
