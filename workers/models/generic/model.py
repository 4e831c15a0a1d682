"""A model of transformers' as a worker runs it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.attention.recurrent.layer import RecurrentLayer
from trunkline.workers.kernels.interface import Experts, Kernels
from trunkline.workers.layers.attention import Attention
from trunkline.workers.models.generic import skeleton
from trunkline.workers.models.generic.outline import Outline
from trunkline.workers.models.generic.skeleton import Asked, Halves
from trunkline.workers.models.interface import Declared
from trunkline.workers.parallel.group import Group


def by_rows(layer: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """One of our layers, which take a contiguous matrix, for a tensor of any shape."""

    def forward(x: Tensor) -> Tensor:
        return layer(x.reshape(-1, x.shape[-1]).contiguous()).view(*x.shape[:-1], -1)

    return forward


@dataclass(frozen=True, slots=True)
class RoutedExperts:
    """With the signature of transformers' interface. Each rank has a slice of every expert."""

    kernels: Kernels
    experts: Experts
    group: Group
    dtype: torch.dtype

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = hidden_states.to(self.dtype).contiguous()
        ids, weights = top_k_index.int().contiguous(), top_k_weights.float().contiguous()
        out = self.group.all_reduce(self.kernels.experts(x, ids, weights, self.experts))
        return out.to(hidden_states.dtype)


class GenericModel:
    def __init__(
        self, halves: Halves, outline: Outline, context_length: int, dtype: torch.dtype
    ) -> None:
        self.vocab_size = outline.vocab_size
        self.hidden_size = outline.hidden.shape[2]
        self.context_length = context_length
        self.dtype = dtype
        self.attention_layers: list[AttentionLayer] = []
        self.recurrent_layers: list[RecurrentLayer] = []
        self.all_layers = Declared(self.attention_layers, self.recurrent_layers)
        self._halves = halves
        self._hidden_dtype = outline.hidden.dtype
        self._behind_interface: list[AttentionLayer] = []
        self._batch: ForwardBatch | None = None

    def add_attention(self, layer: AttentionLayer) -> None:
        """For the next call of the attention interface."""
        self.attention_layers.append(layer)
        self._behind_interface.append(layer)

    def add_fused_attention(self, attention: Attention) -> Callable[..., tuple[Tensor, None]]:
        """Returns the `forward` of the module that it replaces."""
        self.attention_layers.append(attention.layer)

        def forward(hidden_states: Tensor, *_: object, **__: object) -> tuple[Tensor, None]:
            assert self._batch is not None
            return attention(hidden_states[0].contiguous(), self._batch)[None], None

        return forward

    def forward(self, batch: ForwardBatch) -> Tensor:
        self._batch, layers = batch, iter(self._behind_interface)
        positions = batch.positions.clamp(min=0).long()  # a graph's padding has negative ones
        with skeleton.attending(lambda asked: self._attend(next(layers), asked, batch)):
            return self._halves.hidden(batch.tokens.long(), positions).to(self.dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._halves.logits(hidden.to(self._hidden_dtype)).contiguous()

    def _attend(self, layer: AttentionLayer, asked: Asked, batch: ForwardBatch) -> Tensor:
        size, v = layer.cache.head_dim, asked.v
        heads = [each[0].transpose(0, 1) for each in (asked.q, asked.k, v)]  # [tokens, heads, any]
        heads = [
            x if x.shape[2] == size else functional.pad(x, (0, size - x.shape[2])) for x in heads
        ]
        out = batch.attend(layer, torch.cat(heads, dim=1).flatten(1).to(self.dtype))
        return out.view(1, -1, layer.heads, size)[..., : v.shape[3]].to(v.dtype).contiguous()
