"""BERT, with a norm after each branch. RoBERTa and DistilBERT differ in names and embeddings."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from msgspec import field
from torch import Tensor
from torch.nn import functional

from trunkline.workers.kernels.interface import Sequences
from trunkline.workers.layers.encoder import (
    EncoderAttention,
    EncoderMlp,
    HiddenAct,
    LayerNorm,
    layer_norm,
)
from trunkline.workers.layers.heads import ACTIVATIONS, Stage, dense
from trunkline.workers.layers.rope import Positive
from trunkline.workers.models.encoders.family import Encoder, EncoderFamily, linear, table
from trunkline.workers.models.family import Count, Size
from trunkline.workers.weights.allocator import Allocator


class _Layer(NamedTuple):
    attention: EncoderAttention
    attention_norm: LayerNorm
    mlp: EncoderMlp
    mlp_norm: LayerNorm


@dataclass(frozen=True, slots=True)
class _Model:
    words: Tensor
    positions: Tensor
    types: Tensor | None
    norm: LayerNorm
    layers: list[_Layer]

    def __call__(
        self, tokens: Tensor, positions: Tensor, types: Tensor, sequences: Sequences
    ) -> Tensor:
        x = functional.embedding(tokens, self.words)
        if self.types is not None:
            x += functional.embedding(types, self.types) if len(self.types) > 1 else self.types
        x = self.norm(functional.embedding(positions, self.positions), x)[0]
        for attention, attention_norm, mlp, mlp_norm in self.layers:
            x = attention_norm(attention(x, sequences), x)[0]
            x = mlp_norm(mlp(x), x)[0]
        return x


class Bert(EncoderFamily, kw_only=True):
    layers_name: ClassVar[str] = "encoder.layer"
    # Q, K and V; then the product and the norm that end attention; then the MLP's two and its norm.
    layer_names: ClassVar[tuple[str, ...]] = (
        *("attention.self.query", "attention.self.key", "attention.self.value"),
        *("attention.output.dense", "attention.output.LayerNorm"),
        *("intermediate.dense", "output.dense", "output.LayerNorm"),
    )
    head_names: ClassVar[tuple[str, str, str]] = ("pooler.dense", "Tanh", "classifier")

    num_hidden_layers: Size = 12
    intermediate_size: Size = 3072
    hidden_act: HiddenAct = "gelu"
    layer_norm_eps: Positive = 1e-12
    type_vocab_size: Count = 2
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    def build(self, weights: Allocator, length: int) -> Encoder:
        size, types = self.hidden_size, self.type_vocab_size
        return _Model(
            table(weights, "embeddings.word_embeddings", self.vocab_size, size),
            table(weights, "embeddings.position_embeddings", self.max_position_embeddings, size),
            table(weights, "embeddings.token_type_embeddings", types, size) if types else None,
            layer_norm(weights, "embeddings.LayerNorm", size, self.layer_norm_eps),
            [self._layer(weights, index) for index in range(self.num_hidden_layers)],
        )

    def classifier(self, weights: Allocator, labels: int, *, of_tokens: bool) -> list[Stage]:
        size, (first, activation, last) = self.hidden_size, self.head_names
        if of_tokens:
            return [dense(weights, "classifier", labels, size)]
        inner = dense(weights, first, size, size)
        return [inner, ACTIVATIONS[activation], dense(weights, last, labels, size)]

    def _layer(self, weights: Allocator, index: int) -> _Layer:
        names = (f"{self.layers_name}.{index}.{name}" for name in self.layer_names)
        *qkv, out, attention_norm, up, down, mlp_norm = names
        size, inner, eps = self.hidden_size, self.intermediate_size, self.layer_norm_eps
        products = linear(weights, qkv, size, size), linear(weights, [out], size, size)
        widen, narrow = linear(weights, [up], inner, size), linear(weights, [down], size, inner)
        return _Layer(
            EncoderAttention(weights.kernels, *products, self.num_attention_heads),
            layer_norm(weights, attention_norm, size, eps),
            EncoderMlp(weights.kernels, widen, self.hidden_act, narrow),
            layer_norm(weights, mlp_norm, size, eps),
        )


class Roberta(Bert, kw_only=True):
    """Also XLM-RoBERTa and CamemBERT."""

    head_names = ("classifier.dense", "Tanh", "classifier.out_proj")

    pad_token_id: Count = 1

    @property
    def padding_id(self) -> int:
        return self.pad_token_id


class DistilBert(Bert, kw_only=True):
    layers_name = "transformer.layer"
    layer_names = (
        *("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        *("attention.out_lin", "sa_layer_norm"),
        *("ffn.lin1", "ffn.lin2", "output_layer_norm"),
    )
    head_names = ("pre_classifier", "ReLU", "classifier")

    hidden_size: Size = field(default=768, name="dim")
    num_attention_heads: Size = field(default=12, name="n_heads")
    num_hidden_layers: Size = field(default=6, name="n_layers")
    intermediate_size: Size = field(default=3072, name="hidden_dim")
    hidden_act: HiddenAct = field(default="gelu", name="activation")
    type_vocab_size: Count = 0
