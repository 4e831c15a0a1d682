"""The input of a model's forward pass."""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.attention.recurrent.layer import RecurrentLayer


class Attend(Protocol):
    def __call__(self, layer: AttentionLayer, qkv: Tensor, batch: "ForwardBatch") -> Tensor: ...

    def choose(
        self, indexer: AttentionLayer, qk: Tensor, weights: Tensor, batch: "ForwardBatch"
    ) -> None: ...

    def recur(self, layer: RecurrentLayer, x: Tensor) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class ImageInputs:
    """A tower's outputs, for the tokens that stand for them."""

    # [any number, hidden * (1 + deepstack)] in place of a token's embedding, then what its stream
    # gains after each of the first layers
    outputs: Tensor
    index: Tensor  # int32 [tokens] each one's row of `outputs`; negative for text

    def merge(self, embedded: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The stream, and what it gains after each of the first layers: [tokens, hidden] each."""
        text = self.index[:, None] < 0
        rows = self.outputs.index_select(0, self.index.clamp(min=0)).masked_fill_(text, 0)
        first, *deepstack = rows.split(embedded.shape[1], dim=1)
        return torch.where(text, embedded, first), deepstack


@dataclass(frozen=True, slots=True)
class Lookahead:
    """Some tokens see later ones of their span. A window still limits how far back they see."""

    last_seen: Tensor  # int32 [tokens] a cache position, never before the token's own
    windowed_only: bool  # layers without a window stay causal


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    """A step's tokens, of all its requests end to end. In a graph, padding follows them."""

    tokens: Tensor  # int32 [tokens]
    positions: Tensor  # int32 [tokens] by which RoPE turns each
    rows: Tensor  # int32 [tokens] whose page table each uses; negative for padding
    cache_positions: Tensor  # int32 [tokens] its place in that row, which decides what it sees
    attention: Attend
    # [tokens, hidden] in place of the tokens' own. Past a pipeline's first stage: the stream.
    embeddings: Tensor | None = None
    # Layers whose inputs are wanted too. They follow the last hidden state, side by side.
    hidden_layers: tuple[int, ...] = ()
    images: ImageInputs | None = None
    rope: Tensor | None = None  # in place of each layer's table
    lookahead: Lookahead | None = None

    def last_seen(self, layer: AttentionLayer) -> Tensor | None:
        """None if the layer is causal in this step."""
        ahead = self.lookahead
        return ahead.last_seen if ahead and (layer.windowed or not ahead.windowed_only) else None

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        """Norm and rotate Q and K, store K and V, then attend. `qkv`'s rows may have gaps.

        All of the step's K and V are stored first: a span may read pages that another writes.
        [tokens, heads * head_dim + cached values] -> [tokens, heads * (latent or head_dim)]
        """
        if self.rope is not None:
            layer = replace(layer, rope=self.rope)
        return self.attention(layer, qkv, self)

    def choose(self, indexer: AttentionLayer, qk: Tensor, weights: Tensor) -> None:
        """Rotate Q and K, store K, and choose the tokens that the next sparse layers see.

        A key's score is the sum over heads of weight * relu(q . k). Of equals, the earlier wins.
        [tokens, (heads + 1) * head_dim], float32 [tokens, heads]
        """
        self.attention.choose(indexer, qk, weights, self)

    def recur(self, layer: RecurrentLayer, x: Tensor) -> Tensor:
        """Convolve and scan each span, from its row's state. `x`'s rows may have gaps.

        [tokens, channels + gates] -> [tokens, heads * value_dim, or without a scan the channels]
        """
        return self.attention.recur(layer, x)
