"""The input of a model's forward pass."""

from dataclasses import dataclass
from typing import Protocol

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
class ForwardBatch:
    """A step's tokens, of all its requests end to end. In a graph, padding follows them."""

    tokens: Tensor  # int32 [tokens]
    positions: Tensor  # int32 [tokens] by which RoPE turns each
    rows: Tensor  # int32 [tokens] whose page table each uses; negative for padding
    cache_positions: Tensor  # int32 [tokens] its place in that row, which decides what it sees
    attention: Attend
    embeddings: Tensor | None = None  # [tokens, hidden] in place of the tokens' own
    # Layers whose inputs are wanted too. They follow the last hidden state, side by side.
    hidden_layers: tuple[int, ...] = ()

    def attend(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        """Norm and rotate Q and K, store K and V, then attend. `qkv`'s rows may have gaps.

        All of the step's K and V are stored first: a span may read pages that another writes.
        [tokens, heads * head_dim + cached values] -> [tokens, heads * (latent or head_dim)]
        """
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
