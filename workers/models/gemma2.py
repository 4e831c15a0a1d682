"""Gemma 2: GELU, a norm on both sides of each branch, windows, and caps on scores and logits."""

from typing import Literal

from msgspec import field

from trunkline.workers.layers.attention import Attention, self_attention
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.rope import Positive
from trunkline.workers.models.decoder import Mlp, Model
from trunkline.workers.models.family import Family, LayerTypes, Size
from trunkline.workers.models.sandwich import Norms, Sandwiches, SandwichModel

NORMS = "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"


class Gemma2(Family, kw_only=True):
    vocab_size: Size = 256_000
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_act: Literal["gelu_pytorch_tanh"] = field(  # type: ignore[assignment]
        default="gelu_pytorch_tanh", name="hidden_activation"
    )
    max_position_embeddings: Size = 8192
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: Positive = 256
    sliding_window: Size | None = 4096
    layer_types: LayerTypes | None = None
    attn_logit_softcapping: Positive | None = 50.0
    final_logit_softcapping: Positive | None = 30.0
    use_bidirectional_attention: bool | str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_per_layer("layer_types", self.layer_types)
        if self.use_bidirectional_attention not in (None, False, "vision"):
            raise ValueError("use_bidirectional_attention is for embeddings, and is not supported")

    def period(self) -> int:
        """One in so many layers has no window, unless the config lists them."""
        return 2

    def slides(self, index: int) -> bool:
        if self.layer_types is None:
            return (index + 1) % self.period() != 0
        return self.layer_types[index] == "sliding_attention"

    def attention(self, make: Factory, index: int) -> Attention:
        return self_attention(
            make,
            f"model.layers.{index}.self_attn",
            index,
            self.heads,
            rope=self.rope,
            scale=self.query_pre_attn_scalar**-0.5,
            soft_cap=self.attn_logit_softcapping,
            window=self.sliding_window if self.slides(index) else None,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
        )

    def mlp(self, make: Factory, index: int) -> Mlp:
        return make.gelu_mlp(f"model.layers.{index}.mlp", self.intermediate_size)

    def build(self, make: Factory) -> Model:
        parts, cap = Sandwiches(self, make, Norms(*NORMS, offset=1)), self.final_logit_softcapping
        return SandwichModel(parts, parts.blocks(), self.hidden_size**0.5, cap)
