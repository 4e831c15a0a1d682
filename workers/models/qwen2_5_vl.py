"""The text of Qwen2.5-VL: Qwen2, with other defaults.

Its RoPE has a section for each axis of an image. In text, all three are the position.
"""

from typing import Any

from trunkline.workers.layers.rope import Positive, Rope
from trunkline.workers.models.family import Size
from trunkline.workers.models.qwen2 import Qwen2


class Qwen25Vl(Qwen2, kw_only=True):
    num_key_value_heads: Size | None = 8
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1_000_000.0
    max_window_layers: int = 80

    def rope_of(self, written: dict[str, Any], head_dim: int) -> Rope:
        if written.get("rope_type", written.get("type")) == "mrope":  # which scales nothing
            written = written | {"rope_type": "default"}
        return super().rope_of(written, head_dim)
