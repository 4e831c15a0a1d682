"""SmolLM3: Llama, with no position embedding (NoPE) in every fourth layer."""

from trunkline.workers.layers.attention import Attention, self_attention
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.rope import Positive
from trunkline.workers.models.family import LayerTypes, Size
from trunkline.workers.models.llama import Llama


class SmolLM3(Llama, kw_only=True):
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32_768
    rope_theta: Positive = 2_000_000.0
    tie_word_embeddings: bool = True
    no_rope_layers: list[int] | None = None  # despite its name, 1 marks a layer with RoPE
    no_rope_layer_interval: Size = 4
    use_sliding_window: bool = False
    sliding_window: Size | None = None
    layer_types: LayerTypes | None = None

    def attention(self, make: Factory, index: int) -> Attention:
        if self.no_rope_layers is None:
            rotates = (index + 1) % self.no_rope_layer_interval != 0
        else:
            rotates = bool(self.no_rope_layers[index])
        if self.layer_types is None:
            slides = self.use_sliding_window and not rotates
        else:
            slides = self.layer_types[index] == "sliding_attention"
        return self_attention(
            make,
            f"model.layers.{index}.self_attn",
            index,
            self.heads,
            rope=self.rope if rotates else None,
            window=self.sliding_window if slides else None,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_per_layer("no_rope_layers", self.no_rope_layers)
        self.check_per_layer("layer_types", self.layer_types)
