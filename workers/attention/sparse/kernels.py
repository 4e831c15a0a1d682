"""The kernels of sparse attention. Each program takes one token, and reads its length from memory.

Caches are [pages, PAGE, DIM], as for latent attention. Padding has a negative row.
"""

import triton
import triton.language as tl

from trunkline.workers.attention.kernels.latent import add_values
from trunkline.workers.attention.kernels.paged import NO_SCORE, PAGE, load_queries

INFINITY = tl.constexpr(0x7F800000)  # as a float32's bits


@triton.jit
def _context(rows: tl.tensor, cache_positions: tl.tensor, token: tl.tensor) -> tl.tuple:
    """A token's row, and how many tokens it could see."""
    row = tl.load(rows + token)
    return row, tl.where(row < 0, 0, tl.load(cache_positions + token) + 1)


@triton.jit
def _ordered(scores: tl.tensor) -> tl.tensor:
    """Integers in the same order. A NaN counts as an infinity."""
    bits = scores.to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, INFINITY)
    return tl.where(bits < 0, -size, size)


@triton.jit(do_not_specialize=["first", "table_width"])
def score_keys(
    qk: tl.tensor,  # [tokens, HEADS + 1, DIM]
    weights: tl.tensor,  # float32 [tokens, HEADS]
    scores: tl.tensor,  # int32 [tokens of this pass, width]
    cache: tl.tensor,
    page_table: tl.tensor,  # [rows, table_width]
    rows: tl.tensor,  # these two as in `ForwardBatch`
    cache_positions: tl.tensor,
    first: int,  # token of this pass
    width: int,
    table_width: int,
    PAGE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TOP: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,  # whole pages
) -> None:
    """The grid is (tokens, pieces of a context), so that neighbours read the same keys."""
    token = first + tl.program_id(0)
    row, length = _context(rows, cache_positions, token)
    piece = tl.cdiv(length, tl.num_programs(1) * BLOCK_N) * BLOCK_N
    start = tl.program_id(1) * piece
    end = tl.minimum(start + piece, length)
    if (length <= TOP) | (start >= end):
        return
    h, n, d = tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_N), tl.arange(0, DIM)[None, :]
    q_rows = qk + ((token.to(tl.int64) * (HEADS + 1) + h) * DIM)[:, None]
    q = load_queries(q_rows + d, (h < HEADS)[:, None], cache)
    weight = tl.load(weights + token * HEADS + h, mask=h < HEADS, other=0.0)
    pages = page_table + row * table_width
    scores += tl.program_id(0).to(tl.int64) * width
    page = tl.load(pages + start // PAGE + n // PAGE, mask=start + n < end, other=0)
    for block in range(start, end, BLOCK_N):
        cells = cache + (page.to(tl.int64) * PAGE_STRIDE + n % PAGE * DIM)[:, None] + d
        present, ahead = block + n < end, block + BLOCK_N
        k = tl.load(cells, mask=present[:, None], other=0.0).to(q.dtype)
        by_head = tl.maximum(tl.dot(k, q.T), 0.0) * weight[None, :]
        page = tl.load(pages + ahead // PAGE + n // PAGE, mask=ahead + n < end, other=0)
        tl.store(scores + block + n, _ordered(tl.sum(by_head, 1)), mask=present)


@triton.jit
def _load_scores(scores: tl.tensor, places: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Past the end, they are lower than any score."""
    # A row is padded to 16, and a mask that is constant over as many lets the loads be wide.
    values = tl.load(scores + places, mask=places < tl.cdiv(length, 16) * 16)
    return tl.where(places < length, values, -INFINITY - 1)


@triton.jit
def _bounds(
    scores: tl.tensor, length: tl.tensor, TOP: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """`low`, `high`, and how many scores reach `high`. Those are among the best TOP.

    The rest of the best reach `low`, and any more that do so are equal to them.
    """
    n = tl.arange(0, BLOCK)
    peaks = tl.full([BLOCK], -INFINITY - 1, tl.int32)
    for block in range(0, length, BLOCK):
        peaks = tl.maximum(peaks, _load_scores(scores, block + n, length))
    # There are at least TOP peaks, so as many scores reach the lowest.
    low, high = tl.min(tl.where(n < length, peaks, INFINITY)), tl.max(peaks) + 1
    reach_low, reach_high = length, length * 0
    while (low + 1 < high) & (reach_low > TOP):
        quarter = ((high.to(tl.int64) - low + 3) // 4).to(tl.int32)
        pivots: tl.tuple = ()
        for i in tl.static_range(1, 4):
            pivots += (tl.minimum(low + quarter.to(tl.int64) * i, high).to(tl.int32),)
        one, two, three = n * 0, n * 0, n * 0
        for block in range(0, length, BLOCK):
            values = _load_scores(scores, block + n, length)
            one += (values >= pivots[0]).to(tl.int32)
            two += (values >= pivots[1]).to(tl.int32)
            three += (values >= pivots[2]).to(tl.int32)
        counts = tl.sum(one), tl.sum(two), tl.sum(three)
        for i in tl.static_range(3):
            if counts[i] >= TOP:
                low, reach_low = pivots[i], counts[i]
            elif pivots[i] < high:
                high, reach_high = pivots[i], counts[i]
    return low, high, reach_high


@triton.jit
def _slots(pages: tl.tensor, places: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(pages + places // PAGE, mask=wanted, other=0) * PAGE + places % PAGE


@triton.jit(do_not_specialize=["first", "table_width"])
def choose_best(
    scores: tl.tensor,  # int32 [tokens of this pass, width]
    chosen: tl.tensor,  # int32 [tokens, TOP] slots, as page * PAGE + the place in it
    page_table: tl.tensor,
    rows: tl.tensor,
    cache_positions: tl.tensor,
    first: int,
    width: int,  # a multiple of 16
    table_width: int,
    TOP: tl.constexpr,
    BLOCK: tl.constexpr,  # from TOP to 2**14
) -> None:
    """Exact: of equal scores, the earliest are taken."""
    token, n = first + tl.program_id(0), tl.arange(0, BLOCK)
    row, length = _context(rows, cache_positions, token)
    pages = page_table + row * table_width
    chosen += token.to(tl.int64) * TOP
    if length <= TOP:
        tl.store(chosen + n, _slots(pages, n, n < length), mask=n < length)
        return
    scores += tl.program_id(0).to(tl.int64) * width
    low, high, reach_high = _bounds(scores, length, TOP, BLOCK)
    room, above_before, between_before = TOP - reach_high, length * 0, length * 0
    for block in range(0, length, BLOCK):
        values = _load_scores(scores, block + n, length)
        is_above, is_between = values >= high, (values >= low) & (values < high)
        flags = is_above.to(tl.int32) + (is_between.to(tl.int32) << 16)  # one scan counts both
        so_far, total = tl.cumsum(flags, 0), tl.sum(flags)
        above, between = above_before + (so_far & 0xFFFF), between_before + (so_far >> 16)
        taken = is_above | (is_between & (between <= room))
        slots = _slots(pages, block + n, block + n < length)
        tl.store(chosen + above + tl.minimum(between, room) - 1, slots, mask=taken)
        above_before += total & 0xFFFF
        between_before += total >> 16


@triton.jit
def attend_chosen(
    qk: tl.tensor,  # [tokens, HEADS + 1, DIM]
    partials: tl.tensor,  # [tokens, pieces, HEADS, LATENT]
    log_totals: tl.tensor,  # [tokens, pieces, HEADS]
    chosen: tl.tensor,
    cache: tl.tensor,
    rows: tl.tensor,
    cache_positions: tl.tensor,
    scale: float,  # of scores, times log2(e)
    PAGE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LATENT: tl.constexpr,
    TOP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The grid is (tokens times groups of heads, pieces of a choice)."""
    GROUPS: tl.constexpr = (HEADS + BLOCK_M - 1) // BLOCK_M
    CHUNK: tl.constexpr = min(LATENT, 128)
    CHUNKS: tl.constexpr = LATENT // CHUNK
    token = (tl.program_id(0) // GROUPS).to(tl.int64)
    row, length = _context(rows, cache_positions, token)
    if row < 0:
        return
    count = tl.minimum(length, TOP)
    piece = tl.cdiv(count, tl.num_programs(1) * BLOCK_N) * BLOCK_N
    start = tl.program_id(1) * piece
    end = tl.minimum(start + piece, count)
    head, n = tl.program_id(0) % GROUPS * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    d, rotated = tl.arange(0, CHUNK)[None, :], LATENT + tl.arange(0, DIM - LATENT)[None, :]
    real = head < HEADS
    chosen += token * TOP
    slot = tl.load(chosen + start + n, mask=start + n < end, other=0)

    q_rows = qk + ((token * (HEADS + 1) + head) * DIM)[:, None]
    q_rotated = load_queries(q_rows + rotated, real[:, None], cache)
    qs: tl.tuple = ()
    weighted: tl.tuple = ()
    for c in tl.static_range(CHUNKS):
        qs += (load_queries(q_rows + c * CHUNK + d, real[:, None], cache),)
        weighted += (tl.zeros([BLOCK_M, CHUNK], tl.float32),)
    peak, total = tl.full([BLOCK_M], NO_SCORE, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    for block in tl.range(start, end, BLOCK_N, num_stages=STAGES):
        keys = cache + ((slot // PAGE).to(tl.int64) * PAGE_STRIDE + slot % PAGE * DIM)[:, None]
        present, ahead = block + n < end, block + BLOCK_N
        k = tl.load(keys + rotated, mask=present[:, None], other=0.0).to(q_rotated.dtype)
        scores = tl.dot(q_rotated, k.T)
        values: tl.tuple = ()
        for c in tl.static_range(CHUNKS):
            cells = keys + c * CHUNK + d
            chunk = tl.load(cells, mask=present[:, None], other=0.0).to(k.dtype)
            scores = tl.dot(qs[c], chunk.T, scores)
            if BLOCK_M < 64:  # as in `attend_latent`
                chunk = tl.load(cells, present[:, None], 0.0, eviction_policy="evict_first")
            values += (chunk.to(k.dtype),)
        slot = tl.load(chosen + ahead + n, mask=ahead + n < end, other=0)
        scores = tl.where(present[None, :], scores * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total, peak = total * decay + tl.sum(weights, 1), new_peak
        weighted = add_values(weighted, decay, weights.to(k.dtype), values)

    total = tl.maximum(total, 1e-30)
    result = (token * tl.num_programs(1) + tl.program_id(1)) * HEADS + head
    for c in tl.static_range(CHUNKS):
        cells = partials + result[:, None] * LATENT + c * CHUNK + d
        tl.store(cells, weighted[c] / total[:, None], mask=real[:, None])
    tl.store(log_totals + result, peak + tl.log2(total), mask=real)


@triton.jit(do_not_specialize=["pieces"])
def merge_pieces(
    out: tl.tensor,  # [tokens, HEADS, LATENT]
    partials: tl.tensor,
    log_totals: tl.tensor,
    rows: tl.tensor,
    pieces: int,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    MOST_PIECES: tl.constexpr,
) -> None:
    """The grid is (tokens, heads)."""
    token, head = tl.program_id(0), tl.program_id(1)
    if tl.load(rows + token) < 0:
        return
    piece, d = tl.arange(0, MOST_PIECES), tl.arange(0, LATENT)
    result, real = (token * pieces + piece) * HEADS + head, piece < pieces
    logs = tl.load(log_totals + result, mask=real, other=NO_SCORE)
    weights = tl.exp2(logs - tl.max(logs))
    values = tl.load(partials + result[:, None] * LATENT + d[None, :], real[:, None], 0.0)
    mean = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (token * HEADS + head) * LATENT + d, mean)
