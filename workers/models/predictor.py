"""A few layers that read a model's states and the next token, and so look one token further ahead.

Multi-token prediction (MTP) layers and EAGLE's heads are both of this kind.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import torch
from torch import Tensor

from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.layers.attention import Attention
from trunkline.workers.layers.parts import Norm
from trunkline.workers.models.decoder import Layer, Mixer, Model

Transform: TypeAlias = Callable[[Tensor], Tensor]
# From the tokens' embeddings and the states: the first attention's input, and the residual stream.
Join: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def unchanged(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class Projected:
    """Joins a token and a state by one product, with which the stream begins."""

    product: Transform
    token_norm: Transform = unchanged
    state_norm: Transform = unchanged
    input_norm: Transform = unchanged

    def __call__(self, embedded: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        x = self.product(torch.cat([self.token_norm(embedded), self.state_norm(states)], dim=1))
        return self.input_norm(x), x


@dataclass(frozen=True)
class Predictor:
    hidden_size: int
    embed: Transform
    join: Join
    attention: Mixer
    rest: Sequence[Layer]
    logits: Transform  # of the model's whole vocabulary
    final_norm: Transform = unchanged
    hidden_layers: tuple[int, ...] = ()  # whose inputs it reads, or else the last hidden state
    read: Transform = unchanged  # from those to its states

    @property
    def mixers(self) -> Sequence[Mixer]:
        return [self.attention, *(mixer for layer in self.rest for mixer in layer.mixers)]

    def forward(self, states: Tensor, batch: ForwardBatch) -> Tensor:
        """From states and the tokens that came of them, the states after those tokens."""
        x, residual = self.join(self.embed(batch.tokens), states)
        x = self.attention(x, batch)
        for layer in self.rest:
            x, residual = layer(x, residual, batch)
        return self.final_norm(x + residual)

    @property
    def can_store(self) -> bool:
        """Whether its K and V take only a part of `forward`, which needs no attention."""
        plain = isinstance(self.attention, Attention) and self.attention.norm is None
        return plain and len(self.mixers) == 1

    def store(self, states: Tensor, batch: ForwardBatch) -> None:
        """Write the K and V that `forward` would."""
        assert isinstance(self.attention, Attention)
        layer, x = self._storing, self.join(self.embed(batch.tokens), states)[0]
        gate = layer.heads * layer.cache.head_dim if self.attention.gating else 0
        batch.attend(layer, self.attention.qkv(x)[:, gate:])

    @cached_property
    def _storing(self) -> AttentionLayer:
        assert isinstance(self.attention.layer, AttentionLayer)
        return replace(self.attention.layer, attends=False)


def prediction_layer(
    model: Model, product: Transform, norms: Sequence[Norm], attention: Mixer, rest: Sequence[Layer]
) -> Predictor:
    """A checkpoint's own. `norms` are of the token, the state, their product and the output."""
    token, state, joined, final = (norm.apply for norm in norms)
    join, ends = Projected(product, token, state, joined), model.vocabulary
    return Predictor(model.hidden_size, ends.embed, join, attention, rest, ends.logits, final)
