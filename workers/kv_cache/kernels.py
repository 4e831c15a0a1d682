"""A GPU's `PageOperators`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.kv_cache.spec import CacheSpec

BLOCK_BYTES = 8192


@triton.jit(do_not_specialize=["pages"])
def _copy(
    run: tl.tensor, copies: tl.tensor, pages: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """The grid is (copies, planes, blocks of a slot)."""
    plane = tl.program_id(1).to(tl.int64) * pages
    source = plane + tl.load(copies + tl.program_id(0))
    destination = plane + tl.load(copies + tl.num_programs(0) + tl.program_id(0))
    cells = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(run + source * WIDTH + cells, mask=cells < WIDTH)
    tl.store(run + destination * WIDTH + cells, values, mask=cells < WIDTH)


@triton.jit(do_not_specialize=["first"])
def _move(
    run: tl.tensor,
    rows: tl.tensor,
    pages: tl.tensor,
    first: int,
    PLANE_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GATHER: tl.constexpr,
) -> None:
    row, plane = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    page = tl.load(pages + first + row).to(tl.int64)
    cells = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    run += plane * PLANE_STRIDE + page * WIDTH
    rows += row * ROW_STRIDE + plane * WIDTH
    if GATHER:
        tl.store(rows + cells, tl.load(run + cells, mask=cells < WIDTH), mask=cells < WIDTH)
    else:
        tl.store(run + cells, tl.load(rows + cells, mask=cells < WIDTH), mask=cells < WIDTH)


class CudaPageOperators:
    kind = "cuda"

    def page_shape(self, spec: CacheSpec) -> tuple[int, ...]:
        """K then V, each head's page contiguous. Latent attention has just one vector a token."""
        slots = PAGE_SIZE, spec.head_dim
        return slots if spec.latent else (2, spec.kv_heads, *slots)

    def allocate(self, shape: tuple[int, int, int], device: torch.device) -> Tensor:
        # A library's kernel may read past a row's last token, and a masked NaN is still a NaN.
        # A page that held a recurrent state may have any bytes, so a hybrid's kernels must mask
        # their loads.
        return torch.zeros(shape, dtype=torch.uint8, device=device)

    def copy(self, run: Tensor, copies: Tensor) -> None:
        planes, pages, width = run.shape
        grid = copies.shape[1], planes, triton.cdiv(width, BLOCK_BYTES)
        _copy[grid](run, copies, pages, width, BLOCK_BYTES)

    def move(self, run: Tensor, rows: Tensor, pages: Tensor, first: int, *, gather: bool) -> None:
        planes, _, width = run.shape
        grid = len(rows), planes, triton.cdiv(width, BLOCK_BYTES)
        strides = run.stride(0), rows.stride(0)
        _move[grid](run, rows, pages, first, *strides, width, BLOCK_BYTES, gather)
