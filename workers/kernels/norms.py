"""RMSNorm, for Hopper's small steps and wherever there is no sgl-kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.workers.kernels.pdl import dependent, let_next_start, wait


@triton.jit
def _norm(
    x: tl.tensor,  # [tokens, SIZE]
    residual: tl.tensor,  # None, or [tokens, SIZE], which becomes the sum
    out: tl.tensor,  # None: `x` becomes the norm
    weight: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    column = tl.arange(0, BLOCK)
    inside = column < SIZE
    scale = tl.load(weight + column, mask=inside).to(tl.float32)
    wait(PDL)
    cells = tl.program_id(0) * SIZE + column
    total = tl.load(x + cells, mask=inside, other=0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + cells, mask=inside, other=0.0).to(tl.float32)
        tl.store(residual + cells, total, mask=inside)
    inverse = tl.rsqrt(tl.sum(total * total) / SIZE + eps)
    tl.store((x if out is None else out) + cells, total * inverse * scale, mask=inside)


def norm(x: Tensor, weight: Tensor, eps: float, pdl: bool) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    _launch(x, None, out, weight, eps, pdl)
    return out


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, pdl: bool) -> None:
    """`residual` becomes the sum, and `x` its norm."""
    _launch(x, residual, None, weight, eps, pdl)


def _launch(
    x: Tensor, residual: Tensor | None, out: Tensor | None, weight: Tensor, eps: float, pdl: bool
) -> None:
    size, block = len(weight), triton.next_power_of_2(len(weight))
    _norm[(x.numel() // size,)](
        x, residual, out, weight, eps, size, block, pdl,
        num_warps=min(max(block // 512, 1), 16), **dependent(pdl),
    )  # fmt: skip
