"""What an encoder is, and what its family is: the fields of config.json, and how they make one."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct
from torch import Tensor

from trunkline.workers.kernels.interface import Sequences
from trunkline.workers.layers.heads import Stage
from trunkline.workers.layers.parts import Projection
from trunkline.workers.layers.products import projection
from trunkline.workers.models.family import Size
from trunkline.workers.weights.allocator import Allocator
from trunkline.workers.weights.checkpoint import Part


class Encoder(Protocol):
    def __call__(
        self, tokens: Tensor, positions: Tensor, types: Tensor, sequences: Sequences
    ) -> Tensor:
        """int32 [tokens] each -> [tokens, hidden]. CUDA graphs capture it."""


class EncoderFamily(Struct, kw_only=True):
    """It names tensors without the prefix that a checkpoint with a head gives them."""

    vocab_size: Size
    hidden_size: Size = 768
    num_attention_heads: Size = 12
    max_position_embeddings: Size = 512

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("the number of heads must divide the hidden size")

    @property
    def padding_id(self) -> int | None:
        """If there is one, positions count on from it, and that token itself has no other."""
        return None

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings - (0 if (id_ := self.padding_id) is None else id_ + 1)

    def build(self, weights: Allocator, length: int) -> Encoder:
        raise NotImplementedError

    def classifier(self, weights: Allocator, labels: int, *, of_tokens: bool) -> list[Stage]:
        raise NotImplementedError


def linear(
    weights: Allocator, names: Sequence[str], outputs: int, inputs: int, *, bias: bool = True
) -> Projection:
    """These layers, of `outputs` each, as one product."""
    parts = [Part(name, (outputs, inputs), range(outputs)) for name in names]
    return projection(weights, parts, bias=bias)


def table(weights: Allocator, name: str, rows: int, size: int) -> Tensor:
    return weights.tensor([Part(f"{name}.weight", (rows, size), range(rows))])
