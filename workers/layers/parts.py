"""The layers of a model as one rank runs them. Plain classes: `nn.Module` costs time per call."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from workers.attention.interface import Attend, AttentionLayer
from workers.kernels.interface import Kernels
from workers.layers.packed import RoundedInput
from workers.parallel.group import Group


class Projection(Protocol):
    """A linear layer, however its weight is kept. It leaves its input as it was."""

    def __call__(self, x: Tensor) -> Tensor: ...

    def gated(self, x: Tensor) -> Tensor:
        """silu(first half of the output) * second half"""


@dataclass(frozen=True, slots=True)
class Linear:
    kernels: Kernels
    weight: Tensor  # packed
    bias: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.weight, self.bias)

    def gated(self, x: Tensor) -> Tensor:
        return self.kernels.gated_linear(x, self.weight, self.bias)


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
    reader: RoundedInput | None = None  # of its output, once the factory has built that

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
class Attention:
    layer: AttentionLayer
    qkv: Projection
    out: Projection
    group: Group

    def __call__(self, x: Tensor, attend: Attend) -> Tensor:
        return self.group.all_reduce(self.out(attend(self.layer, self.qkv(x))))


@dataclass(frozen=True, slots=True)
class GatedMlp:
    gate_up: Projection
    down: Projection
    group: Group

    def __call__(self, x: Tensor) -> Tensor:
        return self.group.all_reduce(self.down(self.gate_up.gated(x)))


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """The model's two ends: from tokens to vectors, and from vectors to logits."""

    size: int
    share: range  # this rank's tokens
    embedding: Tensor  # [share, hidden]
    head: Projection
    group: Group

    def embed(self, tokens: Tensor) -> Tensor:
        if self.group.size == 1:
            return functional.embedding(tokens, self.embedding)
        rows = tokens - self.share.start
        held = rows.clamp(0, len(self.share) - 1)
        vectors = functional.embedding(held, self.embedding)
        return self.group.all_reduce(vectors.masked_fill_((held != rows)[:, None], 0))

    def logits(self, hidden: Tensor) -> Tensor:
        if self.group.size == 1:
            return self.head(hidden)
        return self.group.all_gather(self.head(hidden))[:, : self.size].contiguous()
