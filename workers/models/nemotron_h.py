"""Nemotron-H: each layer is only Mamba-2, attention without RoPE, a squared-ReLU MLP or experts."""

import math
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from trunkline.workers.kernels.interface import Routing
from trunkline.workers.layers.attention import self_attention
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.moe import Mixture, Narrowing
from trunkline.workers.layers.recurrent import ScanShape, mamba
from trunkline.workers.layers.rope import Positive
from trunkline.workers.layers.stacking import OneByOne
from trunkline.workers.models.decoder import Layer, Mixer, MixerBlock, Mlp, MlpBlock, Model
from trunkline.workers.models.family import Count, Family, Size, StepLimits, step_limits
from trunkline.workers.models.predictor import Predictor, prediction_layer

Kind = Literal["mamba", "linear_attention", "attention", "full_attention", "mlp", "moe"]
_SIGNS: dict[str, Kind] = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_ATTENTION = "attention", "full_attention"
Signs = Annotated[str, Meta(pattern=r"^[-M*E]*\Z")]


class NemotronH(Family, kw_only=True):
    embedding_name: ClassVar[str] = "model.embeddings"
    final_norm_name: ClassVar[str] = "model.norm_f"

    num_hidden_layers: Size = 1  # the list of layers overrules it
    layers_block_type: list[Kind] | None = None
    hybrid_override_pattern: Signs = ""  # its older form
    num_nextn_predict_layers: Count = 0
    mtp_layers_block_type: list[Kind] | None = None  # the same two, for the prediction layer
    mtp_hybrid_override_pattern: Signs | None = "*E"
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 4096
    layer_norm_epsilon: Positive = 1e-5
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mlp_bias: bool = False
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    n_groups: Size = 8
    ssm_state_size: Size = 128
    conv_kernel: Size = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: StepLimits | None = (0.0, math.inf)
    n_routed_experts: Size = 8
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.kinds:
            raise ValueError("neither layers_block_type nor hybrid_override_pattern lists a layer")
        if self.mlp_bias:
            raise ValueError("mlp_bias is not supported in Nemotron-H")
        self.num_hidden_layers = len(self.kinds)

    @property
    def kinds(self) -> list[Kind]:
        return self.layers_block_type or [_SIGNS[sign] for sign in self.hybrid_override_pattern]

    def layer(self, make: Factory, index: int, eps: float) -> Layer:
        return self._layer(make, f"model.layers.{index}", index, self.kinds[index])

    def predictor(self, make: Factory, model: Model) -> Predictor:
        signs = self.mtp_hybrid_override_pattern or ""
        kinds = self.mtp_layers_block_type or [_SIGNS[sign] for sign in signs]
        served = kinds and kinds[0] in _ATTENTION and {*kinds} <= {*_ATTENTION, "mlp", "moe"}
        if not (self.num_nextn_predict_layers and served):
            return super().predictor(make, model)
        names = [f"mtp.layers.{index}" for index in range(len(kinds))]
        norms = [f"{names[0]}.{each}" for each in ("enorm", "hnorm", "norm")]
        norms.append(f"{names[-1]}.final_layernorm")
        return prediction_layer(
            model,
            make.whole_linear(f"{names[0]}.eh_proj", self.hidden_size, 2 * self.hidden_size),
            [make.norm(each, self.layer_norm_epsilon) for each in norms],
            self._mixer(make, f"{names[0]}.mixer", 0, kinds[0]),
            [self._layer(make, names[at], at, kinds[at]) for at in range(1, len(kinds))],
        )

    def _layer(self, make: Factory, name: str, index: int, kind: Kind) -> Layer:
        norm = make.norm(f"{name}.norm", self.layer_norm_epsilon)
        if kind in ("mlp", "moe"):
            return MlpBlock(norm, self._mlp(make, f"{name}.mixer", kind))
        return MixerBlock(norm, self._mixer(make, f"{name}.mixer", index, kind))

    def _mixer(self, make: Factory, name: str, index: int, kind: Kind) -> Mixer:
        if kind in _ATTENTION:
            return self_attention(make, name, index, self.heads, rope=None)
        sizes = self.ssm_state_size, self.mamba_head_dim, self.conv_kernel
        return mamba(
            make,
            name,
            index,
            ScanShape(self.mamba_num_heads, self.n_groups, *sizes),
            self.layer_norm_epsilon,
            step_limits=step_limits(self.time_step_limit),
            bias=self.use_bias,
            conv_bias=self.use_conv_bias,
        )

    def _mlp(self, make: Factory, name: str, kind: Kind) -> Mlp:
        if kind == "mlp":
            return make.squared_relu_mlp(name, self.intermediate_size)
        narrowing = None
        if latent := self.moe_latent_size:
            narrowing = Narrowing(latent, f"{name}.fc1_latent_proj", f"{name}.fc2_latent_proj")
        mixture = Mixture(
            experts=self.n_routed_experts,
            size=self.moe_intermediate_size,
            layout=OneByOne(name, gate=None),
            routing=Routing(
                self.num_experts_per_tok,
                score="sigmoid",
                groups=self.n_group,
                top_groups=self.topk_group,
                group_best=2,
                renormalize=self.norm_topk_prob,
                scale=self.routed_scaling_factor,
            ),
            router=f"{name}.gate",
            float32_router=True,
            correction=f"{name}.gate.e_score_correction_bias",
            narrowing=narrowing,
        )
        size = self.moe_shared_expert_intermediate_size
        return make.moe(mixture, make.squared_relu_mlp(f"{name}.shared_experts", size))

    def build(self, make: Factory) -> Model:
        return self.decoder(make, self.layer_norm_epsilon)

    def ignores(self, tensor: str) -> bool:
        return tensor.startswith("mtp.") or super().ignores(tensor)
