"""Adds B(A(x)) to a projection's output, where each token may have another adapter.

The host sorts a step's tokens by slot into *segments* of at most `TOKENS`, and both kernels read
that table from memory, so one CUDA graph serves any mix. `_shrink` multiplies by A. Its output is
tiny, so programs divide the inputs among them, and `_expand` sums their shares as it multiplies by
B: no atomics, so the same step gives the same bits. Ranks go in chunks of `RANKS`, and an adapter
pays only for the chunks that it has.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.workers.device.traits import traits_of
from trunkline.workers.features.lora.stack import RANKS, TOKENS, Stack, most_segments
from trunkline.workers.kernels.pdl import dependent, let_next_start, wait


class Tiling(NamedTuple):
    tokens: float  # the most in a step that it is for
    shares: int  # programs that divide the inputs
    inputs: int  # in a block
    stages: int


# Chosen by timing whole layers of an 8B model on an H100.
TILINGS = (Tiling(256, 8, 256, 3), Tiling(float("inf"), 4, 128, 5))
OUTPUTS = 256
LINE = tl.constexpr(64)  # 16-bit values in a cache line


@triton.jit
def _prefetch(lines: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;",
        "=r,l",
        [lines.to(tl.int64)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit(do_not_specialize=["tokens"])
def _shrink(
    x: tl.tensor,  # [tokens, K]
    a: tl.tensor,  # [slots, CHUNKS * RANKS, PARTS, K]
    low: tl.tensor,  # float32 [tokens, CHUNKS, SHARES, PARTS, RANKS]
    segments: tl.tensor,  # [segments, 1 + TOKENS] the slot, then indices of tokens
    chunks: tl.tensor,  # [slots + 1]
    tokens: int,
    K: tl.constexpr,
    PARTS: tl.constexpr,
    CHUNKS: tl.constexpr,
    SHARES: tl.constexpr,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    share, chunk = tl.program_id(0) % SHARES, tl.program_id(0) // SHARES
    segment = segments + tl.program_id(1) * (1 + TOKENS)
    slot, m = tl.load(segment), tl.load(segment + 1 + tl.arange(0, TOKENS))
    if chunk >= tl.load(chunks + slot):
        wait(PDL)
        return

    SPAN: tl.constexpr = (K + SHARES * BLOCK_K - 1) // (SHARES * BLOCK_K) * BLOCK_K
    WIDTH: tl.constexpr = RANKS * (4 if PARTS == 3 else PARTS)
    n = tl.arange(0, WIDTH)
    real = n < PARTS * RANKS
    rank = (slot * CHUNKS + chunk).to(tl.int64) * RANKS + n % RANKS
    rows = a + (rank * PARTS + tl.minimum(n // RANKS, PARTS - 1)) * K
    if PDL:
        for start in range(0, SPAN, 8 * LINE):
            lines = share * SPAN + start + tl.arange(0, 8) * LINE
            _prefetch(rows[:, None] + tl.minimum(lines, K - 1)[None, :])
    wait(PDL)

    live = (m < tokens)[:, None]
    total = tl.zeros([TOKENS, WIDTH], tl.float32)
    for start in range(0, SPAN, BLOCK_K):
        k = share * SPAN + start + tl.arange(0, BLOCK_K)
        values = tl.load(x + m[:, None] * K + k[None, :], mask=live & (k < K)[None, :], other=0.0)
        inside = real[None, :] & (k < K)[:, None]
        total = tl.dot(values, tl.load(rows[None, :] + k[:, None], mask=inside, other=0.0), total)
    cells = ((m * CHUNKS + chunk) * SHARES + share) * (PARTS * RANKS)
    tl.store(low + cells[:, None] + n[None, :], total, mask=live & real[None, :])


@triton.jit
def _add_chunk(
    total: tl.tensor,  # [TOKENS, BLOCK_N]
    low: tl.tensor,  # [TOKENS, RANKS] in the first share
    b: tl.tensor,  # [RANKS, BLOCK_N]
    live: tl.tensor,
    inside: tl.tensor,
    SHARES: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    weights = tl.load(b, mask=inside, other=0.0)
    shares = low[None, :, :] + tl.arange(0, SHARES)[:, None, None] * STRIDE
    values = tl.sum(tl.load(shares, mask=live[None, :, :], other=0.0), 0)
    return tl.dot(values.to(weights.dtype), weights, total)


@triton.jit
def _of_part(
    part: tl.tensor, A: tl.constexpr, B: tl.constexpr, C: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    return tl.where(part < 2, tl.where(part == 0, A, B), tl.where(part == 2, C, D))


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    base: tl.tensor,  # [tokens, N0 + N1 + N2 + N3], the parts side by side
    out: tl.tensor,  # `base` itself, or if GATED [tokens, N0]
    b: tl.tensor,  # [slots, CHUNKS * RANKS, N0 + N1 + N2 + N3]
    low: tl.tensor,
    segments: tl.tensor,
    chunks: tl.tensor,
    tokens: int,
    N0: tl.constexpr,
    N1: tl.constexpr,
    N2: tl.constexpr,
    N3: tl.constexpr,
    GATED: tl.constexpr,
    CHUNKS: tl.constexpr,
    SHARES: tl.constexpr,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    segment = segments + tl.program_id(1) * (1 + TOKENS)
    slot, m = tl.load(segment), tl.load(segment + 1 + tl.arange(0, TOKENS))
    count = tl.load(chunks + slot)
    if not GATED and count == 0:
        wait(PDL)
        return

    # A block lies within one part, since each part has its own A.
    N: tl.constexpr = N0 + N1 + N2 + N3
    STRIDE: tl.constexpr = RANKS * (1 + (N1 > 0) + (N2 > 0) + (N3 > 0))
    END0: tl.constexpr = (N0 + BLOCK_N - 1) // BLOCK_N * BLOCK_N
    END1: tl.constexpr = END0 + (N1 + BLOCK_N - 1) // BLOCK_N * BLOCK_N
    END2: tl.constexpr = END1 + (N2 + BLOCK_N - 1) // BLOCK_N * BLOCK_N
    first = tl.program_id(0) * BLOCK_N
    part = (first >= END0).to(tl.int32) + (first >= END1).to(tl.int32)
    part += (first >= END2).to(tl.int32)
    first -= _of_part(part, 0, END0 - N0, END1 - N0 - N1, END2 - N0 - N1 - N2)
    n, r = first + tl.arange(0, BLOCK_N), tl.arange(0, RANKS)
    inside = (n < _of_part(part, N0, N0 + N1, N0 + N1 + N2, N))[None, :]
    rows = b + (slot.to(tl.int64) * CHUNKS * RANKS + r)[:, None] * N
    if PDL and count > 0:
        lines = tl.minimum(first + tl.arange(0, BLOCK_N // LINE) * LINE, N - GATED * N0 - 1)
        _prefetch(rows + lines[None, :])
        if GATED:
            _prefetch(rows + N0 + lines[None, :])
    wait(PDL)

    live = (m < tokens)[:, None]
    cells = base + m.to(tl.int64)[:, None] * N + n[None, :]
    result = tl.load(cells, mask=live & inside)
    if GATED:
        up = tl.load(cells + N0, mask=live & inside)
    if count > 0:
        lows = low + m[:, None] * (CHUNKS * SHARES * STRIDE) + part * RANKS + r[None, :]
        delta = tl.zeros([TOKENS, BLOCK_N], tl.float32)
        up_delta = tl.zeros([TOKENS, BLOCK_N], tl.float32)
        for chunk in range(count if CHUNKS > 1 else 1):
            at, bs = lows + chunk * SHARES * STRIDE, rows + chunk * RANKS * N + n[None, :]
            delta = _add_chunk(delta, at, bs, live, inside, SHARES, STRIDE)
            if GATED:
                up_delta = _add_chunk(up_delta, at + RANKS, bs + N0, live, inside, SHARES, STRIDE)
        result += delta.to(result.dtype)
        if GATED:
            up += up_delta.to(up.dtype)
    if GATED:
        gate = result.to(tl.float32)
        result = (gate * tl.sigmoid(gate) * up).to(up.dtype)
        cells = out + m.to(tl.int64)[:, None] * N0 + n[None, :]
    tl.store(cells, result, mask=live & inside)


def shrink(x: Tensor, stack: Stack, segments: Tensor, tiling: Tiling, *, pdl: bool) -> Tensor:
    """A(x) for each token that has an adapter, in a form for `expand`."""
    tokens, (slots, ranks, parts, inputs) = len(x), stack.a.shape
    chunks = ranks // RANKS
    low = x.new_empty((tokens, ranks * tiling.shares * parts), dtype=torch.float32)
    _shrink[chunks * tiling.shares, most_segments(tokens, slots)](
        x, stack.a, low, segments, stack.chunks, tokens,
        inputs, parts, chunks, tiling.shares, TOKENS, RANKS, tiling.inputs, pdl,
        num_stages=traits_of(x.device).stages(tiling.stages), **dependent(pdl),
    )  # fmt: skip
    return low


def expand(
    base: Tensor,
    low: Tensor,
    stack: Stack,
    segments: Tensor,
    tiling: Tiling,
    *,
    gated: bool,
    pdl: bool,
) -> Tensor:
    """`base` + B(low), in place; or if `gated`, silu(its first half) * its second half."""
    tokens, (slots, ranks, _) = len(base), stack.b.shape
    widths = stack.widths
    block = OUTPUTS >> gated
    out = base.new_empty((tokens, widths[0])) if gated else base
    blocks = sum(-(-width // block) for width in widths) >> gated
    _expand[blocks, most_segments(tokens, slots)](
        base, out, stack.b, low, segments, stack.chunks, tokens, *widths, *[0] * (4 - len(widths)),
        gated, ranks // RANKS, tiling.shares, TOKENS, RANKS, block, pdl,
        num_stages=1, **dependent(pdl),
    )  # fmt: skip
    return out


def tiling_for(tokens: int) -> Tiling:
    return next(tiling for tiling in TILINGS if tokens <= tiling.tokens)
