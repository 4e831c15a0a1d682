"""The causal convolution. Only a span's first piece touches its ring of inputs, so none race."""

import triton
import triton.language as tl

from trunkline.workers.attention.recurrent import layer
from trunkline.workers.attention.recurrent import work as layout
from trunkline.workers.attention.recurrent.kernels.lookup import PIECES, find, item
from trunkline.workers.kernels.pdl import let_next_start, wait

MOST_TAPS = 4
PIECE = tl.constexpr(layout.PIECE)
UNIT_EPS = tl.constexpr(layer.UNIT_EPS)


@triton.jit
def _load(cells: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(cells, mask=mask, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["table_width", "pool"])
def convolve(
    x: tl.tensor,  # [tokens, CHANNELS], rows X_STRIDE apart
    out: tl.tensor,  # [tokens, CHANNELS]
    filters: tl.tensor,  # [TAPS, CHANNELS]
    bias: tl.tensor,  # [CHANNELS] or None
    work: tl.tensor,
    values: tl.tensor,  # the run, in the model's type
    table: tl.tensor,  # [rows, table_width] state pages
    table_width: int,
    pool: int,
    ring_at: int,
    PLANES: tl.constexpr,
    SLOT_BYTES: tl.constexpr,
    X_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    RING: tl.constexpr,
    RING_STRIDE: tl.constexpr,
    SILU: tl.constexpr,
    UNIT: tl.constexpr,  # the channels of Q, and of K, if their heads are scaled to unit length
    LINES: tl.constexpr,
    DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes a piece, and LINES heads of DIM channels."""
    let_next_start(PDL)
    line, d = (tl.program_id(1) * LINES + tl.arange(0, LINES)) * DIM, tl.arange(0, DIM)[None, :]
    channel = line[:, None] + d
    inside = channel < CHANNELS
    in_ring = ring_at + tl.where(line < CHANNELS, line, 0)
    newest = filters + (TAPS - 1) * CHANNELS + channel
    w0, w1 = _load(newest, inside), _load(newest - CHANNELS, inside & (TAPS > 1))
    w2 = _load(newest - 2 * CHANNELS, inside & (TAPS > 2))
    w3 = _load(newest - 3 * CHANNELS, inside & (TAPS > 3))

    for index in range(tl.program_id(0), tl.load(work + PIECES), tl.num_programs(0)):
        first, length, start, row, place = item(work, PIECES, index)
        pages, span = table + row * table_width, x + first * X_STRIDE + channel
        earlier: tl.tuple = ()
        for age in tl.static_range(1, 4):
            lines = in_ring + (start + RING - age) % RING * RING_STRIDE
            cells = find(values, lines, pages, pool, PLANES, SLOT_BYTES)[:, None] + d
            wanted = tl.where((place == 0) & (start >= age), CHANNELS, 0)
            earlier += (_load(cells, channel < wanted),)
        wait(PDL)
        x1, x2, x3 = earlier
        if place > 0:
            x1 = _load(span + (place - 1) * X_STRIDE, inside)
            x2 = _load(span + (place - 2) * X_STRIDE, inside)
            x3 = _load(span + (place - 3) * X_STRIDE, inside)

        for at in range(place, tl.minimum(place + PIECE, length)):
            x0 = _load(span + at * X_STRIDE, inside)
            y = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
            x1, x2, x3 = x0, x1, x2
            if bias is not None:
                y += _load(bias + channel, inside)
            if SILU:
                y *= tl.sigmoid(y)
            if UNIT:
                inverse = tl.rsqrt(tl.sum(y * y, 1) + UNIT_EPS)
                inverse *= tl.where(line < UNIT, DIM**-0.5, 1.0)
                y *= tl.where(line < 2 * UNIT, inverse, 1.0)[:, None]
            tl.store(out + (first + at) * CHANNELS + channel, y, mask=inside)

        if place == 0:
            tl.debug_barrier()  # all threads have read the ring
            for at in range(tl.maximum(length - RING, 0), length):
                kept = in_ring + (start + at) % RING * RING_STRIDE
                slot = find(values, kept, pages, pool, PLANES, SLOT_BYTES)[:, None] + d
                tl.store(slot, tl.load(span + at * X_STRIDE, mask=inside), mask=inside)

    if tl.program_id(0) == 0:
        wait(PDL)
