"""The layers of encoders, which see whole sequences both ways and keep no cache."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trunkline.workers.device.transfer import upload
from trunkline.workers.kernels.interface import Kernels, Sequences
from trunkline.workers.layers.parts import Linear, Norm, Projection
from trunkline.workers.weights.allocator import Allocator
from trunkline.workers.weights.checkpoint import Part

# As config.json names them. Its "gelu" is the exact one.
HiddenAct: TypeAlias = Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu"]

_BY_TANH = partial(functional.gelu, approximate="tanh")
_FUNCTIONS: Mapping[HiddenAct, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_new": _BY_TANH,
    "gelu_pytorch_tanh": _BY_TANH,
    "relu": functional.relu,
    "silu": functional.silu,
}


def packed(lengths: Sequence[int], device: torch.device) -> Sequences:
    return Sequences(upload(np.cumsum([0, *lengths], dtype=np.int32), device), max(lengths))


@dataclass(frozen=True, slots=True)
class LayerNorm:
    kernels: Kernels
    weight: Tensor
    bias: Tensor | None
    eps: float

    def __call__(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Add `x` to the residual stream. Returns the stream's norm, and the stream."""
        normed = self.kernels.layer_norm(x, residual, self.weight, self.bias, self.eps)
        return normed, x if residual is None else residual

    def apply(self, x: Tensor) -> Tensor:
        return self(x, None)[0]


def layer_norm(
    weights: Allocator, name: str, size: int, eps: float, *, bias: bool = True
) -> LayerNorm:
    def vector(kind: str) -> Tensor:
        return weights.tensor([Part(f"{name}.{kind}", (size,), range(size))])

    return LayerNorm(weights.kernels, vector("weight"), vector("bias") if bias else None, eps)


@dataclass(frozen=True, slots=True)
class EncoderMlp:
    kernels: Kernels
    up: Projection
    activation: HiddenAct
    down: Projection
    gated: bool = False  # `up` has the gate's rows first

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self._gated(x) if self.gated else self._plain(x))

    def _plain(self, x: Tensor) -> Tensor:
        up, function = self.up, _FUNCTIONS[self.activation]
        if function is _BY_TANH and isinstance(up, Linear) and up.bias is not None:
            return self.kernels.gelu_linear(x, up.matrix.weight, up.bias)
        return function(up(x))

    def _gated(self, x: Tensor) -> Tensor:
        function = _FUNCTIONS[self.activation]
        if function is functional.silu:
            return self.up.gated(x)
        if function is _BY_TANH:
            return self.kernels.gate(self.up(x), "gelu")
        gate, up = self.up(x).chunk(2, dim=1)
        return function(gate).mul_(up)


@dataclass(frozen=True, slots=True)
class EncoderAttention:
    kernels: Kernels
    qkv: Projection
    out: Projection
    heads: int
    window: int | None = None  # how far a token sees to either side
    scale: float | None = None  # of the scores, in place of the usual one

    def __call__(self, x: Tensor, sequences: Sequences, turns: Tensor | None = None) -> Tensor:
        """`turns` has each token's row of a RoPE table."""
        qkv = self.qkv(x).view(len(x), 3 * self.heads, -1)
        if turns is not None:
            self.kernels.rotate(qkv[:, : 2 * self.heads], turns)
        q, k, v = qkv.chunk(3, dim=1)
        scale = self.scale or q.shape[2] ** -0.5
        return self.out(self.kernels.attend_packed(q, k, v, sequences, scale, self.window))


@dataclass(frozen=True, slots=True)
class EncoderBlock:
    """With a norm before each branch."""

    attention_norm: LayerNorm | Norm
    attention: EncoderAttention
    mlp_norm: LayerNorm | Norm
    mlp: EncoderMlp

    def __call__(
        self, x: Tensor, residual: Tensor | None, sequences: Sequences, turns: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The stream comes and goes as two terms, which the next norm adds."""
        x, residual = self.attention_norm(x, residual)
        x, residual = self.mlp_norm(self.attention(x, sequences, turns), residual)
        return self.mlp(x), residual
