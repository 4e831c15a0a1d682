"""Mistral: Llama, with attention over a sliding window."""

from trunkline.workers.layers.attention import Attention, self_attention
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.rope import Temperature
from trunkline.workers.models.family import Family, LayerTypes, Size


class Mistral(Family, kw_only=True):
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    sliding_window: Size | None = 4096
    layer_types: LayerTypes | None = None  # Ministral alternates

    def attention(self, make: Factory, index: int) -> Attention:
        slides = self.layer_types is None or self.layer_types[index] == "sliding_attention"
        return self_attention(
            make,
            f"model.layers.{index}.self_attn",
            index,
            self.heads,
            rope=self.rope,
            temperature=self.temperature(),
            window=self.sliding_window if slides else None,
        )

    def temperature(self) -> Temperature | None:
        return None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_per_layer("layer_types", self.layer_types)
