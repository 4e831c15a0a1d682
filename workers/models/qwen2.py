"""Qwen2 and Qwen2.5: biases on Q, K and V, and optionally a window in the upper layers."""

from trunkline.workers.layers.attention import Attention, self_attention
from trunkline.workers.layers.factory import Factory
from trunkline.workers.models.family import Count, Family, LayerTypes, Size


class Qwen2(Family, kw_only=True):
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32_768
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: int = 28  # despite its name, the first layer with a window
    layer_types: LayerTypes | None = None

    def attention(self, make: Factory, index: int) -> Attention:
        return self_attention(
            make,
            f"model.layers.{index}.self_attn",
            index,
            self.heads,
            rope=self.rope,
            window=self.window(index),
            qkv_bias=True,
        )

    def window(self, index: int) -> int | None:
        if self.layer_types is None:
            slides = index >= self.max_window_layers
        else:
            slides = self.layer_types[index] == "sliding_attention"
        return self.sliding_window if self.use_sliding_window and slides else None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_per_layer("layer_types", self.layer_types)
