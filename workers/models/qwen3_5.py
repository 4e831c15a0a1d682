"""Qwen3.5 and 3.6: the gated delta rule in most layers, and gated attention in the others."""

from typing import ClassVar, Literal

from trunkline.workers.layers.attention import QkNorm, self_attention
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.parts import Norm
from trunkline.workers.layers.recurrent import ScanShape, delta_rule
from trunkline.workers.models.decoder import Mixer, Mlp, MlpBlock, Model
from trunkline.workers.models.family import Count, Family, Size
from trunkline.workers.models.predictor import Predictor, prediction_layer


class Qwen35(Family, kw_only=True):
    rotates_part: ClassVar[bool] = True
    interleaves: ClassVar[bool] = False  # whether the delta rule's projections go head by head

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32_768
    partial_rotary_factor: float | None = 0.25
    attention_bias: bool = False
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Size = 4
    mtp_num_hidden_layers: Count = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_per_layer("layer_types", self.layer_types)

    def attends(self, index: int) -> bool:
        if self.layer_types is None:
            return (index + 1) % self.full_attention_interval == 0
        return self.layer_types[index] == "full_attention"

    def attention(self, make: Factory, index: int) -> Mixer:
        name = f"model.layers.{index}"
        if not self.attends(index):
            name, eps = f"{name}.linear_attn", self.rms_norm_eps
            return delta_rule(make, name, index, self.scan, eps, interleaved=self.interleaves)
        return self._gated_attention(make, name, index)

    def mlp(self, make: Factory, index: int) -> Mlp:
        return self.mlp_of(make, f"model.layers.{index}.mlp", index)

    def mlp_of(self, make: Factory, name: str, index: int) -> Mlp:
        return make.mlp(name, self.intermediate_size)

    def predictor(self, make: Factory, model: Model) -> Predictor:
        if not self.mtp_num_hidden_layers:
            return super().predictor(make, model)
        name, eps = "mtp.layers.0", self.rms_norm_eps
        norms = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "layers.0.input_layernorm", "norm"
        mlp_norm = self.norm(make, f"{name}.post_attention_layernorm", eps)
        return prediction_layer(
            model,
            make.whole_linear("mtp.fc", self.hidden_size, 2 * self.hidden_size),
            [self.norm(make, f"mtp.{each}", eps) for each in norms],
            self._gated_attention(make, name, 0),
            [MlpBlock(mlp_norm, self.mlp_of(make, f"{name}.mlp", 0))],
        )

    def _gated_attention(self, make: Factory, name: str, index: int) -> Mixer:
        # Its RoPE has a section for each axis of an image. In text, all three are the position.
        return self_attention(
            make,
            f"{name}.self_attn",
            index,
            self.heads,
            rope=self.rope,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            qk_norm=QkNorm(self.rms_norm_eps, offset=1),
            gated=True,
        )

    @property
    def scan(self) -> ScanShape:
        return ScanShape(
            heads=self.linear_num_value_heads,
            key_heads=self.linear_num_key_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
        )

    def norm(self, make: Factory, name: str, eps: float) -> Norm:
        return make.norm(name, eps, offset=1)

    def ignores(self, tensor: str) -> bool:
        return tensor.startswith("mtp.") or super().ignores(tensor)
