"""The two norms between a model's branches, and the sum between those, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.workers.kernels.pdl import dependent, let_next_start, wait


@triton.jit
def _sandwich_norm(
    x: tl.tensor,  # [tokens, SIZE], becomes the second norm
    stream: tl.tensor,  # [tokens, SIZE], becomes the sum
    ending: tl.tensor,  # [SIZE]
    scale: tl.tensor,  # [1] or None
    beginning: tl.tensor,  # [SIZE]
    eps: float,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    column = tl.arange(0, BLOCK)
    inside, cells = column < SIZE, tl.program_id(0) * SIZE + column
    first = tl.load(ending + column, mask=inside, other=0.0)
    second = tl.load(beginning + column, mask=inside, other=0.0)
    if scale is not None:
        factor = tl.load(scale)
    wait(PDL)
    branch = tl.load(x + cells, mask=inside, other=0.0).to(tl.float32)
    total = tl.load(stream + cells, mask=inside, other=0.0).to(tl.float32)
    total += branch * tl.rsqrt(tl.sum(branch * branch) / SIZE + eps) * first
    if scale is not None:
        total *= factor
    tl.store(stream + cells, total, mask=inside)
    tl.store(x + cells, total * tl.rsqrt(tl.sum(total * total) / SIZE + eps) * second, mask=inside)


def sandwich_norm(
    x: Tensor,
    stream: Tensor,
    ending: Tensor,
    scale: Tensor | None,
    beginning: Tensor,
    eps: float,
    pdl: bool,
) -> tuple[Tensor, Tensor]:
    block = triton.next_power_of_2(len(ending))
    _sandwich_norm[(len(x),)](
        x, stream, ending, scale, beginning, eps, len(ending), block, pdl,
        num_warps=min(max(block // 512, 1), 16), **dependent(pdl),
    )  # fmt: skip
    return x, stream
