"""Llama 4: attention within chunks, a layer without RoPE after every three, and experts."""

from typing import Literal

from trunkline.workers.kernels.interface import Routing
from trunkline.workers.layers.attention import Attention, QkNorm, self_attention
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.moe import Mixture
from trunkline.workers.layers.rope import Positive, Temperature
from trunkline.workers.layers.stacking import OneByOne
from trunkline.workers.models.decoder import Mlp
from trunkline.workers.models.family import Count, Family, Size

_LONGEST_DEFAULT = 1 << 20  # Scout has ten times as many positions, and 5 GB of their angles


class Llama4(Family, kw_only=True):
    intermediate_size_mlp: Size = 16_384  # of dense layers
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 131_072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 500_000.0
    attention_bias: bool = False
    use_qk_norm: bool = True
    no_rope_layers: list[int] | None = None  # despite its name, 1 marks a layer with RoPE
    no_rope_layer_interval: Size = 4
    attention_chunk_size: Size | None = 8192
    layer_types: list[Literal["chunked_attention", "full_attention"]] | None = None
    attn_temperature_tuning: bool | int = True
    floor_scale: Size = 8192
    attn_scale: float = 0.1
    num_local_experts: Count = 16
    num_experts_per_tok: Size = 1
    moe_layers: list[int] | None = None
    interleave_moe_layer_step: Count = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_per_layer("no_rope_layers", self.no_rope_layers or None)
        self.check_per_layer("layer_types", self.layer_types)
        if self.moe_layers is None:
            step, layers = self.interleave_moe_layer_step, range(self.num_hidden_layers)
            self.moe_layers = [index for index in layers if step and (index + 1) % step == 0]

    def default_length(self) -> int:
        return min(super().default_length(), _LONGEST_DEFAULT)

    def attention(self, make: Factory, index: int) -> Attention:
        if self.no_rope_layers:
            rotates = bool(self.no_rope_layers[index])
        else:
            rotates = (index + 1) % self.no_rope_layer_interval != 0
        chunked = self.layer_types[index] == "chunked_attention" if self.layer_types else rotates
        normed, tuned = rotates and self.use_qk_norm, self.attn_temperature_tuning and not rotates
        # Its norm follows RoPE and ours precedes it. Only RoPE's amplitude tells the two apart.
        amplitude = self.rope.amplitude() if normed else 1
        return self_attention(
            make,
            f"model.layers.{index}.self_attn",
            index,
            self.heads,
            rope=self.rope if rotates else None,
            interleaved=True,
            temperature=Temperature(self.attn_scale, self.floor_scale, first=1) if tuned else None,
            scale=self.heads.size**-0.5 / amplitude**2,
            window=self.attention_chunk_size if chunked else None,
            chunked=chunked,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            qk_norm=QkNorm(self.rms_norm_eps, name=None) if normed else None,
        )

    def mlp(self, make: Factory, index: int) -> Mlp:
        name = f"model.layers.{index}.feed_forward"
        if index not in (self.moe_layers or ()):
            return make.mlp(name, self.intermediate_size_mlp)
        mixture = Mixture(
            experts=self.num_local_experts,
            size=self.intermediate_size,
            layout=OneByOne(name, transposed="always"),
            routing=Routing(self.num_experts_per_tok, score="sigmoid"),
            router=f"{name}.router",
            scales_input=True,
        )
        return make.moe(mixture, make.mlp(f"{name}.shared_expert", self.intermediate_size))
