"""The functions of one value that kernels apply, an MLP's gate, and a soft cap on logits."""

import math

import triton
import triton.language as tl
from torch import Tensor

from trunkline.workers.kernels.interface import Activation
from trunkline.workers.kernels.pdl import dependent, let_next_start, wait

GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))
GATE_BLOCK, CAP_BLOCK = 1024, 2048


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """Its approximation by tanh."""
    return x * tl.sigmoid((x + 0.044715 * x * x * x) * GELU_SLOPE)


@triton.jit
def _gate(
    x: tl.tensor,  # [tokens, 2 * SIZE]
    out: tl.tensor,  # [tokens, SIZE]
    SIZE: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells, inside = x + token * (2 * SIZE) + column, column < SIZE
    wait(PDL)
    first = tl.load(cells, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(cells + SIZE, mask=inside, other=0.0).to(tl.float32)
    active = gelu(first) if GELU else first * tl.sigmoid(first)
    tl.store(out + token * SIZE + column, active * up, mask=inside)


def gate(x: Tensor, activation: Activation, pdl: bool) -> Tensor:
    tokens, size = len(x), x.shape[1] // 2
    out = x.new_empty((tokens, size))
    _gate[tokens, triton.cdiv(size, GATE_BLOCK)](
        x, out, size, activation == "gelu", GATE_BLOCK, pdl, **dependent(pdl)
    )
    return out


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
