"""GraniteMoE: Granite, with a mixture of experts in place of each MLP."""

from workers.kernels.interface import Routing
from workers.layers.factory import Factory
from workers.layers.moe import Mixture
from workers.layers.stacking import Stacked
from workers.models.decoder import Mlp
from workers.models.family import Size
from workers.models.granite import Granite


class GraniteMoe(Granite, kw_only=True):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def mlp(self, make: Factory, index: int) -> Mlp:
        name = f"model.layers.{index}.block_sparse_moe"
        return make.moe(
            Mixture(
                experts=self.num_local_experts,
                size=self.intermediate_size,
                layout=Stacked(f"{name}.input_linear.weight", f"{name}.output_linear.weight"),
                routing=Routing(self.num_experts_per_tok, renormalize=True),
                router=f"{name}.router.layer",
            )
        )
