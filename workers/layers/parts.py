"""The layers of a model as one rank runs them. Plain classes: `nn.Module` costs time per call."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.workers.kernels.interface import Kernels
from trunkline.workers.layers.quant import QuantInput
from trunkline.workers.parallel.group import Group
from trunkline.workers.weights.parameters import Matrix


class Projection(Protocol):
    """A linear layer, however its weight is kept. It leaves its input as it was."""

    def __call__(self, x: Tensor) -> Tensor: ...

    def gated(self, x: Tensor) -> Tensor:
        """silu(first half of the output) * second half"""


@dataclass(frozen=True, slots=True)
class Linear:
    kernels: Kernels
    matrix: Matrix
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.matrix.weight, self.bias)

    def gated(self, x: Tensor) -> Tensor:
        return self.kernels.gated_linear(x, self.matrix.weight, self.bias)


@dataclass(frozen=True, slots=True)
class SideBySide:
    """A fused projection whose parts are quantized too differently for one product."""

    kernels: Kernels
    runs: tuple[Projection, ...]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([run(x) for run in self.runs], dim=1)

    def gated(self, x: Tensor) -> Tensor:
        return self.kernels.gate(self(x))


@dataclass(slots=True)
class Norm:
    kernels: Kernels
    weight: Tensor
    eps: float
    reader: QuantInput | None = None  # the product that takes its output, if that is quantized

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Add `x` to the residual stream. Returns the stream's RMSNorm, and the stream."""
        if residual is None:
            return self.apply(x), x
        if self.reader is not None and self.reader.wanted(len(x)):
            self.reader.add_norm(x, residual, self.weight, self.eps)
            return x, residual
        return self.kernels.add_norm(x, residual, self.weight, self.eps)

    def apply(self, x: Tensor) -> Tensor:
        return self.kernels.norm(x, self.weight, self.eps)


@dataclass(frozen=True, slots=True)
class SandwichNorm:
    """What lies between two branches, where each has a norm on both sides. All is float32."""

    kernels: Kernels
    ending: Tensor
    scale: Tensor | None  # [1] of the stream
    beginning: Tensor
    eps: float

    def __call__(self, x: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
        """From one branch's output: the next one's input, and the stream."""
        weights = self.ending, self.scale, self.beginning
        return self.kernels.sandwich_norm(x, stream, *weights, self.eps)


@dataclass(frozen=True, slots=True)
class GatedMlp:
    gate_up: Projection
    down: Projection
    group: Group
    input: QuantInput | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return self.group.all_reduce(self.down(self.gate_up.gated(x)))


@dataclass(frozen=True, slots=True)
class GeluMlp:
    """Only a plain product applies this gate itself."""

    kernels: Kernels
    gate_up: Projection
    down: Projection
    group: Group
    input: QuantInput | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if isinstance(first := self.gate_up, Linear):
            x = self.kernels.gated_linear(x, first.matrix.weight, first.bias, "gelu")
        else:
            x = self.kernels.gate(first(x), "gelu")
        return self.group.all_reduce(self.down(x))


@dataclass(frozen=True, slots=True)
class SquaredReluMlp:
    up: Projection
    down: Projection
    group: Group
    input: QuantInput | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return self.group.all_reduce(self.down(self.up(x).relu_().square_()))


@dataclass(frozen=True, slots=True)
class VocabLayers:
    """The model's two ends: from tokens to vectors, and from vectors to logits."""

    size: int
    share: range  # this rank's tokens
    embedding: Tensor  # [share, hidden]
    head: Projection
    group: Group

    def embed(self, tokens: Tensor) -> Tensor:
        return look_up(tokens, self.embedding, self.share, self.group)

    def logits(self, hidden: Tensor) -> Tensor:
        if self.group.size == 1:
            return self.head(hidden)
        return self.group.all_gather(self.head(hidden))[:, : self.size].contiguous()


def look_up(tokens: Tensor, embedding: Tensor, share: range, group: Group) -> Tensor:
    """In a table whose rows the ranks divide."""
    if group.size == 1:
        return functional.embedding(tokens, embedding)
    rows = tokens - share.start
    held = rows.clamp(0, len(share) - 1)
    vectors = functional.embedding(held, embedding)
    return group.all_reduce(vectors.masked_fill_((held != rows)[:, None], 0))
