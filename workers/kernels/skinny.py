"""Linear layers for steps of a few tokens, where reading the weights is all the work.

Their gain is in chaining, so they are for Hopper, whose shared memory the tiles also assume.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trunkline.workers.kernels.activations import gelu
from trunkline.workers.kernels.interface import Activation
from trunkline.workers.kernels.pdl import let_next_start, prefetch, wait


class Tiling(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    stages: int


# Chosen by timing whole layers on an H100. Beyond 64 tokens, cuBLAS is as fast.
FEW = Tiling(16, 32, 256, 5)
MANY = Tiling(64, 32, 128, 5)
MANY_WIDE = Tiling(64, 64, 128, 4)  # where there are outputs enough to fill the GPU even so
MANY_DEEP = Tiling(64, 32, 128, 8)  # where there are not, and a program has its SM to itself
WIDE_OUTPUTS, LARGE_WEIGHTS = 6144, 8 << 20
OUTPUTS, WARPS = 32, 4
PREFETCH_BYTES = 8 << 20  # of a weight, pulled into L2 while earlier kernels run
MATVEC_PER_PROGRAM, MATVEC_PER_THREAD, MATVEC_MOST_INPUTS = 4096, 64, 32768


@triton.jit
def _matvec(
    x: tl.tensor,  # [K]
    weight: tl.tensor,  # [N, K], or if GATED [2 * N, K]
    out: tl.tensor,  # [N]
    bias: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program's weights are whole rows, in its registers before its input exists."""
    let_next_start(True)
    n, k = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
    rows = weight + n.to(tl.int64)[:, None] * K + k
    first = tl.load(rows, mask=k < K, other=0.0, eviction_policy="evict_first")
    if GATED:
        second = tl.load(rows + N * K, mask=k < K, other=0.0, eviction_policy="evict_first")
    wait(True)
    values = tl.load(x + k, mask=k < K, other=0.0).to(tl.float32)
    total = tl.sum(first * values, 1)
    if bias is not None:
        total += tl.load(bias + n)
    if GATED:
        up = tl.sum(second * values, 1)
        if bias is not None:
            up += tl.load(bias + N + n)
        total = (gelu(total) if GELU else total * tl.sigmoid(total)) * up
    tl.store(out + n, total)


@triton.jit
def prefetch_rows(
    rows: tl.tensor, K: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, THREADS: tl.constexpr
) -> None:
    """Ask L2 for the first WIDTH 16-bit values of ROWS rows, a piece per thread."""
    PIECES: tl.constexpr = THREADS // ROWS
    thread = tl.arange(0, THREADS)
    pieces = rows + thread // PIECES * K + thread % PIECES * (WIDTH // PIECES)
    prefetch(pieces, tl.full([THREADS], 2 * WIDTH // PIECES, tl.int32))


@triton.jit(do_not_specialize=["tokens"])
def _linear(
    x: tl.tensor,  # [tokens, K]
    weight: tl.tensor,  # [N, K], or if GATED [2 * N, K]
    out: tl.tensor,  # [tokens, N]
    bias: tl.tensor,
    tokens: int,
    N: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH_K: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK_N
    weight += first.to(tl.int64) * K
    let_next_start(True)
    if PREFETCH_K:
        prefetch_rows(weight, K, BLOCK_N, PREFETCH_K, THREADS)
        if GATED:
            prefetch_rows(weight + N * K, K, BLOCK_N, PREFETCH_K, THREADS)
    wait(True)

    m, n, k = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    xs = x + m[:, None] * K + k[None, :]
    ws = weight + n[None, :] * K + k[:, None]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    up = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for offset in range(0, K, BLOCK_K):
        values = tl.load(xs + offset, mask=m[:, None] < tokens, other=0.0)
        total = tl.dot(values, tl.load(ws + offset), total)
        if GATED:
            up = tl.dot(values, tl.load(ws + N * K + offset), up)
    if bias is not None:
        total += tl.load(bias + first + n)[None, :]
        if GATED:
            up += tl.load(bias + N + first + n)[None, :]
    if GATED:
        total = (gelu(total) if GELU else total * tl.sigmoid(total)) * up
    tl.store(out + m[:, None] * N + first + n[None, :], total, mask=m[:, None] < tokens)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, gate: Activation | None
) -> Tensor | None:
    """None for a shape that is better left to cuBLAS."""
    gated, by_gelu = gate is not None, gate == "gelu"
    tokens, (rows, inputs) = len(x), weight.shape
    outputs = rows >> gated
    if outputs % OUTPUTS or inputs % 64:
        return None
    if tokens == 1 and inputs <= MATVEC_MOST_INPUTS:
        block_k = 1 << (inputs - 1).bit_length()
        block_n = min(max(MATVEC_PER_PROGRAM // (block_k << gated), 1), OUTPUTS)
        warps = min(max((block_n * block_k << gated) // (32 * MATVEC_PER_THREAD), 1), 16)
        out = x.new_empty((1, outputs))
        _matvec[(outputs // block_n,)](
            x, weight, out, bias, outputs, inputs, gated, by_gelu, block_n, block_k,
            num_warps=warps, launch_pdl=True,
        )  # fmt: skip
        return out
    tiling = tiling_for(tokens, outputs, inputs, gated)
    if tiling is None:
        return None
    block_k = min(tiling.inputs, inputs & -inputs)
    early = min(inputs, PREFETCH_BYTES // (2 * rows)) // 128 * 128
    out = x.new_empty((tokens, outputs))
    _linear[(outputs // tiling.outputs,)](
        x, weight, out, bias, tokens, outputs, inputs, gated, by_gelu, tiling.tokens,
        tiling.outputs, block_k, early, 32 * WARPS,
        num_warps=WARPS, num_stages=tiling.stages, launch_pdl=True,
    )  # fmt: skip
    return out


def tiling_for(tokens: int, outputs: int, inputs: int, gated: bool) -> Tiling | None:
    if tokens <= FEW.tokens:
        return FEW
    if tokens > MANY.tokens:
        return None
    if outputs * inputs << gated <= LARGE_WEIGHTS:
        return MANY
    if outputs >= WIDE_OUTPUTS and outputs % MANY_WIDE.outputs == 0:
        return MANY_WIDE
    return None if gated or outputs > WIDE_OUTPUTS else MANY_DEEP
