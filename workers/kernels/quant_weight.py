"""Quantized matrices and experts as a GPU holds them, whatever format they were stored in."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

Element: TypeAlias = Literal["e4m3", "int8", "uint4", "e2m1", "nvfp4"]  # both last are E2M1
ActivationType: TypeAlias = Literal["e4m3", "int8"]  # what activations may be quantized to
# What each member's rows are. The gate's and up's are apart only if they are not stored alike.
Role: TypeAlias = Literal["gate_up", "gate", "up", "ungated", "down"]

UNIT = 32  # inputs that share a scale, or in NVFP4 two. In 4 bits they are one 16-byte load
NVFP4_GROUP = UNIT // 2
BLOCK = 128  # the side of a square of FP8 weights with one scale
MIDDLE = 8  # the zero point of symmetric 4-bit integers


class QuantActivation(NamedTuple):
    """Activations in 8 bits."""

    values: Tensor  # [tokens, inputs]
    scales: Tensor  # float32 [tokens, groups], column-major
    dtype: torch.dtype  # that they had, and their products have


@dataclass(frozen=True, slots=True)
class QuantWeight:
    """weight = (value - zero point) * scale. A stack of matrices counts as one tall matrix.

    4-bit values are four to an int16, and a unit is eight of those: the unit's input `8 * j + c`
    is in bits `4 * j` and up of its `c`-th. So one mask takes two neighbours out of a 32-bit
    register, and a thread of a matrix instruction finds all its share of the unit in one register.
    """

    element: Element
    values: Tensor  # [outputs, inputs] of e4m3 or int8, or int16 [outputs, inputs / 4]
    group: (
        int  # inputs that share a scale: whole units, or `NVFP4_GROUP`. The last may be cut short
    )
    # [outputs / span, groups]: float32 or the model's 16-bit type. For e2m1, exponents in uint8;
    # for nvfp4, E4M3 in uint8
    scales: Tensor
    zeros: Tensor | None = None  # int8, as the scales. None: `MIDDLE` for uint4, else 0
    # int32 [inputs]: which of the layer's inputs each column takes, or -1 for a zero. Act-order
    # needs it, and so does a share that is not whole units.
    order: Tensor | None = None
    activations: ActivationType | None = None  # None: the checkpoint quantizes only weights
    span: int = 1  # outputs that share a scale: 1, or `BLOCK`
    factors: Tensor | None = None  # float32 [outputs]: NVFP4's second scale, applied to the sums

    def __len__(self) -> int:
        return len(self.values)

    @property
    def inputs(self) -> int:
        return self.values.shape[1] * (4 if self.values.dtype == torch.int16 else 1)

    @property
    def nbytes(self) -> int:
        tensors = self.values, self.scales, self.zeros, self.order, self.factors
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor | None, Element, int, int, int]:
        """What `unpack.load_tile` begins with."""
        if self.element == "nvfp4":  # a unit's two scales are loaded as one
            pairs = self.scales.view(torch.int16)
            return self.values, pairs, None, self.element, self.inputs, UNIT, self.span
        sizes = self.inputs, self.group, self.span
        return self.values, self.scales, self.zeros, self.element, *sizes


@dataclass(frozen=True, slots=True)
class Stack:
    """Matrices that one launch can multiply, one below the other."""

    role: Role
    members: Tensor  # int32: whose they are
    weight: Tensor | QuantWeight  # its `order`, if any, has a row for each member


@dataclass(frozen=True, slots=True)
class Stacks:
    """One matrix of each expert, in place of a tensor of this shape. One stack is the rule."""

    shape: tuple[int, int, int]  # experts, outputs, inputs
    stacks: tuple[Stack, ...]  # gates come before ups

    def __len__(self) -> int:
        return self.shape[0]
