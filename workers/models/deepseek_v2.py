"""DeepSeek-V2: latent attention; after a few dense layers, routed experts beside shared ones."""

from typing import Literal

from trunkline.workers.kernels.interface import Routing
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.moe import Mixture
from trunkline.workers.layers.rope import Positive
from trunkline.workers.layers.stacking import OneByOne
from trunkline.workers.models.decoder import Mlp
from trunkline.workers.models.family import Count, Size
from trunkline.workers.models.latent import LatentFamily


class Deepseek(LatentFamily, kw_only=True):
    """What V3 keeps of V2. They differ in their routing."""

    first_k_dense_replace: Count = 0
    moe_intermediate_size: Size
    n_routed_experts: Size = 64
    n_shared_experts: Count = 2
    n_group: Size | None = None
    topk_group: Size | None = None
    routed_scaling_factor: Positive = 1.0

    def mixture(self, name: str) -> Mixture:
        return Mixture(
            experts=self.n_routed_experts,
            size=self.moe_intermediate_size,
            layout=OneByOne(name),
            routing=self.routing(),
            router=f"{name}.gate",
            float32_router=True,
        )

    def routing(self) -> Routing:
        raise NotImplementedError

    def is_dense(self, index: int) -> bool:
        return index < self.first_k_dense_replace

    def mlp(self, make: Factory, index: int) -> Mlp:
        if self.is_dense(index):
            return super().mlp(make, index)
        return make.moe(self.mixture(f"model.layers.{index}.mlp"))


class DeepseekV2(Deepseek, kw_only=True):
    num_experts_per_tok: Size
    scoring_func: Literal["softmax"] = "softmax"
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    norm_topk_prob: bool = False

    def routing(self) -> Routing:
        grouped = self.topk_method == "group_limited_greedy"
        return Routing(
            self.num_experts_per_tok,
            groups=(self.n_group or 1) if grouped else 1,
            top_groups=(self.topk_group or 1) if grouped else 1,
            scale=self.routed_scaling_factor,
            shared=self.n_shared_experts,
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.norm_topk_prob:  # transformers ignores it, so there is nothing to match
            raise ValueError("norm_topk_prob is not supported in DeepSeek-V2")
