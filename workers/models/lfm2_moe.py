"""LFM2-MoE: LFM2, with experts chosen by sigmoid scores after its first few layers."""

from trunkline.workers.kernels.interface import Routing
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.moe import Mixture
from trunkline.workers.layers.rope import Positive
from trunkline.workers.layers.stacking import OneByOne
from trunkline.workers.models.decoder import Mlp
from trunkline.workers.models.family import Count, Size
from trunkline.workers.models.lfm2 import MLP_LAYERS, Lfm2


class Lfm2Moe(Lfm2, kw_only=True):
    intermediate_size: Size = 7168
    num_dense_layers: Count = 2
    num_experts: Size = 32
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    def mlp_size(self) -> int:
        return self.intermediate_size

    def mlp(self, make: Factory, index: int) -> Mlp:
        if index < self.num_dense_layers:
            return super().mlp(make, index)
        name = f"model.layers.{index}.feed_forward"
        return make.moe(
            Mixture(
                experts=self.num_experts,
                size=self.moe_intermediate_size,
                layout=OneByOne(name, *MLP_LAYERS),
                routing=Routing(
                    self.num_experts_per_tok,
                    score="sigmoid",
                    renormalize=self.norm_topk_prob,
                    scale=self.routed_scaling_factor,
                ),
                router=f"{name}.gate",
                correction=f"{name}.expert_bias" if self.use_expert_bias else None,
            )
        )
