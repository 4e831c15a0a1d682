"""The functions of one value that kernels apply, and a soft cap on logits."""

import math

import triton
import triton.language as tl
from torch import Tensor

GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))
CAP_BLOCK = 2048


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """Its approximation by tanh."""
    return x * tl.sigmoid((x + 0.044715 * x * x * x) * GELU_SLOPE)


@triton.jit
def _soft_cap(logits: tl.tensor, cap: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells, inside = logits + tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    values = tl.load(cells, mask=inside, other=0.0).to(tl.float32)
    tl.store(cells, cap * tanh(values / cap), mask=inside)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    rows, width = logits.shape
    _soft_cap[rows, triton.cdiv(width, CAP_BLOCK)](logits, float(cap), width, CAP_BLOCK)
    return logits
