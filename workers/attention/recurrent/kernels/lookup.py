"""How a kernel finds its item of work, and a line of a row's state."""

import triton
import triton.language as tl

from trunkline.workers.attention.recurrent import work as layout

ITEM_SIZE = tl.constexpr(layout.ITEM_SIZE)
SPANS, PIECES, LONG, CHUNKS = (tl.constexpr(int(each)) for each in layout.Header)


@triton.jit
def item(work: tl.tensor, listed: tl.tensor, index: tl.tensor) -> tl.tuple:
    at = work + tl.load(work + listed + 1) + index * ITEM_SIZE
    first = tl.load(at).to(tl.int64)
    return first, tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4)


@triton.jit
def find(
    run: tl.tensor,  # [PLANES, pool, a slot], in the type of the values sought
    at: tl.tensor,  # among the state's values of that type
    pages: tl.tensor,  # the row's state pages
    pool: int,
    PLANES: tl.constexpr,
    SLOT_BYTES: tl.constexpr,
) -> tl.tensor:
    """Pointers. The rest of each one's line follows it in memory."""
    SLOT: tl.constexpr = SLOT_BYTES * 8 // run.dtype.element_ty.primitive_bitwidth
    slot = at // SLOT
    page = tl.load(pages + slot // PLANES)
    return run + (((slot % PLANES).to(tl.int64) * pool + page) * SLOT + at % SLOT)


@triton.jit
def find_rows(
    run: tl.tensor,
    field_at: int,  # at the start of a slot
    tile: tl.tensor,  # of the field's [tiles, ROWS, WIDTH]
    pages: tl.tensor,
    pool: int,
    PLANES: tl.constexpr,
    SLOT_BYTES: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    skip: tl.tensor,  # values of each row
) -> tl.tensor:
    """[ROWS, 1] pointers. One lookup serves, if no tile lies in two slots."""
    TILE_BYTES: tl.constexpr = ROWS * WIDTH * run.dtype.element_ty.primitive_bitwidth // 8
    first, rows = field_at + tile * (ROWS * WIDTH) + skip, tl.arange(0, ROWS) * WIDTH
    if SLOT_BYTES == SLOT_BYTES // TILE_BYTES * TILE_BYTES:
        found = find(run, first, pages, pool, PLANES, SLOT_BYTES) + rows
    else:
        found = find(run, first + rows, pages, pool, PLANES, SLOT_BYTES)
    return tl.multiple_of(found, 16)[:, None]
