"""ModernBERT: a norm before each branch, RoPE, a gated MLP, and a window in most layers."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from msgspec import Struct
from torch import Tensor
from torch.nn import functional

from trunkline.workers.kernels.interface import Sequences
from trunkline.workers.layers.encoder import (
    EncoderAttention,
    EncoderBlock,
    EncoderMlp,
    HiddenAct,
    LayerNorm,
    layer_norm,
)
from trunkline.workers.layers.heads import ACTIVATIONS, Stage, dense, head_norm
from trunkline.workers.layers.rope import Positive, Rope
from trunkline.workers.models.encoders.family import Encoder, EncoderFamily, linear, table
from trunkline.workers.models.family import Size
from trunkline.workers.weights.allocator import Allocator

_Kind: TypeAlias = Literal["full_attention", "sliding_attention"]


class _RopeParameters(Struct):
    rope_theta: Positive | None = None
    rope_type: Literal["default"] = "default"


@dataclass(frozen=True, slots=True)
class _Model:
    words: Tensor
    ropes: dict[_Kind, Tensor]
    blocks: list[tuple[_Kind, EncoderBlock]]
    norm: LayerNorm

    def __call__(
        self, tokens: Tensor, positions: Tensor, types: Tensor, sequences: Sequences
    ) -> Tensor:
        turns = {kind: functional.embedding(positions, rope) for kind, rope in self.ropes.items()}
        (kind, first), *others = self.blocks
        # The first norm is the embedding's, so the stream begins after it.
        x = first.attention_norm.apply(functional.embedding(tokens, self.words))
        x, residual = first.mlp_norm(first.attention(x, sequences, turns[kind]), x)
        x = first.mlp(x)
        for kind, block in others:
            x, residual = block(x, residual, sequences, turns[kind])
        return self.norm(x, residual)[0]


class ModernBert(EncoderFamily, kw_only=True):
    max_position_embeddings: Size = 8192
    num_hidden_layers: Size = 22
    intermediate_size: Size = 1152
    hidden_activation: HiddenAct = "gelu"
    norm_eps: Positive = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Size = 128
    layer_types: list[_Kind] | None = None
    rope_parameters: dict[_Kind, _RopeParameters] | None = None
    classifier_bias: bool = False
    classifier_activation: Literal["gelu", "silu"] = "gelu"
    # Before transformers 5:
    global_attn_every_n_layers: Size = 3
    global_rope_theta: Positive = 160_000.0
    local_rope_theta: Positive | None = 10_000.0
    rope_scaling: None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must list every layer")

    def build(self, weights: Allocator, length: int) -> Encoder:
        kinds = self.layer_types or [
            "sliding_attention" if index % self.global_attn_every_n_layers else "full_attention"
            for index in range(self.num_hidden_layers)
        ]
        return _Model(
            table(weights, "embeddings.tok_embeddings", self.vocab_size, self.hidden_size),
            {kind: self._rope(weights, kind, length) for kind in dict.fromkeys(kinds)},
            [(kind, self._block(weights, index, kind)) for index, kind in enumerate(kinds)],
            self._norm(weights, "final_norm"),
        )

    def classifier(self, weights: Allocator, labels: int, *, of_tokens: bool) -> list[Stage]:
        size = self.hidden_size
        return [
            dense(weights, "head.dense", size, size, bias=self.classifier_bias),
            ACTIVATIONS["GELU" if self.classifier_activation == "gelu" else "SiLU"],
            head_norm(weights, "head.norm", size, self.norm_eps, bias=self.norm_bias),
            dense(weights, "classifier", labels, size),
        ]

    def _rope(self, weights: Allocator, kind: _Kind, length: int) -> Tensor:
        given = (self.rope_parameters or {}).get(kind, _RopeParameters()).rope_theta
        local = self.local_rope_theta if kind == "sliding_attention" else None
        rope = Rope(
            head_dim=self.hidden_size // self.num_attention_heads,
            rope_theta=given or local or self.global_rope_theta,
            max_position_embeddings=length,
            original_max_position_embeddings=length,
        )
        return weights.constant(rope.table(length, weights.device))

    def _norm(self, weights: Allocator, name: str) -> LayerNorm:
        return layer_norm(weights, name, self.hidden_size, self.norm_eps, bias=self.norm_bias)

    def _block(self, weights: Allocator, index: int, kind: _Kind) -> EncoderBlock:
        name, size, inner = f"layers.{index}", self.hidden_size, self.intermediate_size
        attention = EncoderAttention(
            weights.kernels,
            linear(weights, [f"{name}.attn.Wqkv"], 3 * size, size, bias=self.attention_bias),
            linear(weights, [f"{name}.attn.Wo"], size, size, bias=self.attention_bias),
            self.num_attention_heads,
            self.local_attention // 2 if kind == "sliding_attention" else None,
        )
        mlp = EncoderMlp(
            weights.kernels,
            linear(weights, [f"{name}.mlp.Wi"], 2 * inner, size, bias=self.mlp_bias),
            self.hidden_activation,
            linear(weights, [f"{name}.mlp.Wo"], size, inner, bias=self.mlp_bias),
            gated=True,
        )
        before = self._norm(weights, f"{name}.attn_norm" if index else "embeddings.norm")
        return EncoderBlock(before, attention, self._norm(weights, f"{name}.mlp_norm"), mlp)
