"""DeepSeek-V3: V2, with sigmoid scores and a bias that corrects the choice of experts."""

from dataclasses import replace
from typing import Literal

from trunkline.workers.kernels.interface import Routing
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.latent import Latents
from trunkline.workers.layers.moe import Mixture
from trunkline.workers.layers.rope import Positive
from trunkline.workers.models.decoder import MlpBlock, Model
from trunkline.workers.models.deepseek_v2 import Deepseek
from trunkline.workers.models.family import Count, Size
from trunkline.workers.models.predictor import Predictor, prediction_layer


class DeepseekV3(Deepseek, kw_only=True):
    num_key_value_heads: Size | None = 128
    max_position_embeddings: Size = 4096
    rope_interleave: bool = True
    first_k_dense_replace: Count = 3
    n_routed_experts: Size = 256
    n_shared_experts: Count = 1
    n_group: Size | None = 8
    topk_group: Size | None = 4
    num_experts_per_tok: Size = 8
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5
    num_nextn_predict_layers: Count = 1

    @property
    def latents(self) -> Latents:
        return replace(super().latents, interleaved=self.rope_interleave)

    def mixture(self, name: str) -> Mixture:
        return replace(super().mixture(name), correction=f"{name}.gate.e_score_correction_bias")

    def routing(self) -> Routing:
        return Routing(
            self.num_experts_per_tok,
            score="sigmoid",
            groups=self.n_group or 1,
            top_groups=self.topk_group or 1,
            group_best=2,
            renormalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            shared=self.n_shared_experts,
        )

    def predictor(self, make: Factory, model: Model) -> Predictor:
        """The first of the layers after the model's own. Its embedding and head are copies."""
        if not self.num_nextn_predict_layers:
            return super().predictor(make, model)
        index, eps = self.num_hidden_layers, self.rms_norm_eps
        name = f"model.layers.{index}"
        attention = self.attention(make, index)
        alone = replace(attention, layer=replace(attention.layer, index=0))  # in its own cache
        norms = "enorm", "hnorm", "input_layernorm", "shared_head.norm"
        return prediction_layer(
            model,
            make.whole_linear(f"{name}.eh_proj", self.hidden_size, 2 * self.hidden_size),
            [make.norm(f"{name}.{each}", eps) for each in norms],
            alone,
            [MlpBlock(make.norm(f"{name}.post_attention_layernorm", eps), self.mlp(make, index))],
        )

    def ignores(self, tensor: str) -> bool:
        """Layers that predict further tokens are stored after the model's own."""
        extra = range(self.num_nextn_predict_layers)
        names = tuple(f"model.layers.{self.num_hidden_layers + each}." for each in extra)
        return tensor.startswith(names) or super().ignores(tensor)
