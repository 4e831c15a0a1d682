"""LFM2: a short convolution between two gates in most layers, and attention in the others."""

from typing import ClassVar, Literal

from trunkline.workers.layers.attention import QkNorm, self_attention
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.recurrent import short_convolution
from trunkline.workers.layers.rope import Positive
from trunkline.workers.models.decoder import Block, Layer, Mixer, Mlp, Model
from trunkline.workers.models.family import Family, Size

MLP_LAYERS = "w1", "w3", "w2"


class Lfm2(Family, kw_only=True):
    final_norm_name: ClassVar[str] = "model.embedding_norm"

    intermediate_size: Size = 12_288
    block_ff_dim: Size | None = None  # its older name
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Size = 256
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 128_000
    rope_theta: Positive = 1_000_000.0
    norm_eps: Positive = 1e-5
    tie_word_embeddings: bool = True
    tie_embedding: bool | None = None  # its older name
    conv_bias: bool = False
    conv_L_cache: Size = 3
    layer_types: list[Literal["conv", "full_attention"]] | None = None
    full_attn_idxs: list[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_per_layer("layer_types", self.layer_types)
        if self.tie_embedding is not None:
            self.tie_word_embeddings = self.tie_embedding

    def attends(self, index: int) -> bool:
        if self.layer_types is None:
            return self.full_attn_idxs is None or index in self.full_attn_idxs
        return self.layer_types[index] == "full_attention"

    def layer(self, make: Factory, index: int, eps: float) -> Layer:
        return Block(
            make.norm(f"model.layers.{index}.operator_norm", eps),
            self.attention(make, index),
            make.norm(f"model.layers.{index}.ffn_norm", eps),
            self.mlp(make, index),
        )

    def attention(self, make: Factory, index: int) -> Mixer:
        name, taps = f"model.layers.{index}", self.conv_L_cache
        if not self.attends(index):
            return short_convolution(make, f"{name}.conv", index, taps, bias=self.conv_bias)
        return self_attention(
            make,
            f"{name}.self_attn",
            index,
            self.heads,
            rope=self.rope,
            qk_norm=QkNorm(self.norm_eps, "layernorm"),
            out_name="out_proj",
        )

    def mlp_size(self) -> int:
        size, unit = self.block_ff_dim or self.intermediate_size, self.block_multiple_of
        if not self.block_auto_adjust_ff_dim:
            return size
        if self.block_ffn_dim_multiplier is None:
            return 2 * size // 3
        return -(-int(2 * size // 3 * self.block_ffn_dim_multiplier) // unit) * unit

    def mlp(self, make: Factory, index: int) -> Mlp:
        return make.mlp(f"model.layers.{index}.feed_forward", self.mlp_size(), layers=MLP_LAYERS)

    def build(self, make: Factory) -> Model:
        return self.decoder(make, self.norm_eps)
