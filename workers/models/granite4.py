"""Granite 4: Granite, with Mamba-2 in some layers, and in some models experts beside each MLP."""

import math
from typing import Literal, TypeAlias

from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.recurrent import ScanShape, mamba
from trunkline.workers.models.decoder import Mixer, Mlp
from trunkline.workers.models.family import Count, Size, StepLimits, step_limits
from trunkline.workers.models.granite import Granite
from trunkline.workers.models.granite_moe import granite_mixture

Kinds: TypeAlias = list[Literal["mamba", "linear_attention", "attention", "full_attention"]]


class Granite4(Granite, kw_only=True):
    shared_intermediate_size: Size = 1024
    position_embedding_type: str | None = None
    num_local_experts: Count | None = 8
    num_experts_per_tok: Count | None = 2
    layer_types: Kinds | None = None
    layers_block_type: Kinds | None = None  # another name for it
    mamba_n_heads: Size = 128
    mamba_n_groups: Size = 1
    mamba_d_state: Size = 256
    mamba_d_conv: Size = 4
    mamba_expand: Size = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False
    time_step_limit: StepLimits | None = (0.0, math.inf)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.layer_types = self.layer_types or self.layers_block_type
        self.check_per_layer("layer_types", self.layer_types)
        if self.num_local_experts and not self.num_experts_per_tok:
            raise ValueError("it has experts, but num_experts_per_tok chooses none")

    def attention(self, make: Factory, index: int) -> Mixer:
        if self.layer_types and self.layer_types[index] in ("attention", "full_attention"):
            return super().attention(make, index)
        heads = self.mamba_n_heads
        size = self.mamba_expand * self.hidden_size // heads
        return mamba(
            make,
            f"model.layers.{index}.mamba",
            index,
            ScanShape(heads, self.mamba_n_groups, self.mamba_d_state, size, self.mamba_d_conv),
            self.rms_norm_eps,
            step_limits=step_limits(self.time_step_limit),
            bias=self.mamba_proj_bias,
            conv_bias=self.mamba_conv_bias,
        )

    def mlp(self, make: Factory, index: int) -> Mlp:
        name, size = f"model.layers.{index}.shared_mlp", self.shared_intermediate_size
        shared = make.fused_mlp(f"{name}.input_linear", f"{name}.output_linear", size)
        if not (self.num_local_experts and self.num_experts_per_tok):
            return shared
        sizes = self.num_local_experts, self.intermediate_size, self.num_experts_per_tok
        return make.moe(granite_mixture(index, *sizes), shared)

    def rotates(self) -> bool:
        return self.position_embedding_type == "rope"
