"""Gemma 3: Gemma 2, with norms on queries and keys for its caps, and RoPE by the kind of layer."""

from typing import Any

from msgspec.structs import replace

from trunkline.workers.layers.attention import Attention, QkNorm, self_attention
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.rope import LinearRope, Positive, Rope
from trunkline.workers.models.family import Size
from trunkline.workers.models.gemma2 import Gemma2


class Gemma3(Gemma2, kw_only=True):
    vocab_size: Size = 262_208
    max_position_embeddings: Size = 131_072
    rope_theta: Positive = 1_000_000.0
    rope_local_base_freq: Positive = 10_000.0
    rope_parameters: dict[str, dict[str, Any] | None] | None = None
    sliding_window_pattern: Size = 6
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool | str | None = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.attn_logit_softcapping:  # transformers ignores it, so there is nothing to match
            raise ValueError("attn_logit_softcapping is supported only in Gemma 2")
        if set(self.rope_parameters or ()) - {"full_attention", "sliding_attention"}:
            raise ValueError("rope_parameters must be by layer type in this family")
        self.layer_rope(self.heads.size, slides=True)  # which checks it

    def period(self) -> int:
        return self.sliding_window_pattern

    @property
    def rope(self) -> Rope:
        return self.layer_rope(self.heads.size, slides=False)

    def layer_rope(self, head_dim: int, *, slides: bool) -> Rope:
        by_type = self.rope_parameters or {}
        if slides:
            theta = {"rope_theta": self.rope_local_base_freq}
            return self.rope_of(theta | (by_type.get("sliding_attention") or {}), head_dim)
        written = (by_type.get("full_attention") or {}) | (self.rope_scaling or {})
        rope = self.rope_of(written, head_dim)
        if isinstance(rope, LinearRope):  # Gemma's max_position_embeddings is stretched already
            original = int(self.max_position_embeddings / rope.factor)
            return replace(rope, original_max_position_embeddings=original)
        return rope

    def attention(self, make: Factory, index: int) -> Attention:
        return self_attention(
            make,
            f"model.layers.{index}.self_attn",
            index,
            self.heads,
            rope=self.layer_rope(self.heads.size, slides=self.slides(index)),
            scale=self.query_pre_attn_scalar**-0.5,
            window=self.sliding_window if self.slides(index) else None,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            qk_norm=QkNorm(self.rms_norm_eps, offset=1),
        )
