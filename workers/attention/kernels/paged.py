"""Attention over the paged cache, driven by the items that `workers.attention.work` lays out.

One layer's cache is [pages, 2, KV_HEADS, PAGE, DIM]: K then V, a head's page contiguous. Its
pages lie PAGE_STRIDE values apart.
"""

import math

import triton
import triton.language as tl

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.attention import work as layout
from trunkline.workers.attention.kernels.fp8 import load_in_pairs, split_queries
from trunkline.workers.kernels.activations import tanh
from trunkline.workers.kernels.pdl import let_next_start, wait

PAGE = tl.constexpr(PAGE_SIZE)
HEADER_SIZE = tl.constexpr(layout.HEADER_SIZE)
ITEM_SIZE = tl.constexpr(layout.ITEM_SIZE)
MERGE_SIZE = tl.constexpr(layout.MERGE_SIZE)
QUERIES_AT = tl.constexpr(int(layout.Header.QUERIES_AT))
MERGES = tl.constexpr(int(layout.Header.MERGES))

LOG2_E = tl.constexpr(math.log2(math.e))
FLOAT16_MAX = tl.constexpr(65504.0)
NO_SCORE = tl.constexpr(-1e30)  # finite, so that an empty range subtracts to zero and not to NaN


@triton.jit
def load_queries(cells: tl.tensor, real: tl.tensor, cache: tl.tensor) -> tl.tensor:
    """In the type that the cache's values are to be widened to."""
    q = tl.load(cells, mask=real, other=0.0, cache_modifier=".cg")
    if cache.dtype.element_ty.is_fp8():
        # FP8 widens to float16 in one instruction, and to bfloat16 in several.
        q = tl.clamp(q.to(tl.float32), -FLOAT16_MAX, FLOAT16_MAX).to(tl.float16)
    return q


@triton.jit
def either(first: tl.tensor, these: tl.tensor, others: tl.tensor) -> tl.tensor:
    """Pointers into two tensors. Triton for ROCm can choose between those only as integers."""
    if tl.target_info.is_hip():
        chosen = tl.where(first, these.to(tl.int64), others.to(tl.int64)).to(these.dtype)
    else:
        chosen = tl.where(first, these, others)
    return tl.multiple_of(chosen, 16)


@triton.jit
def _scores(q: tl.tuple, k: tl.tensor, scale: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """Yet to be scaled."""
    if len(q) == 1:
        scores = tl.dot(q[0], k.to(q[0].dtype).T)
    else:
        scores = tl.dot(q[0], k.T, tl.dot(q[1], k.T))
    if CAP > 0:
        scores = tanh(scores * (scale / CAP)[:, None]) * (CAP / scale)[:, None]
    return scores


@triton.jit
def _fold(
    state: tl.tuple,  # its weighted sums are of all values, or of the even and the odd ones
    q: tl.tuple,  # the terms, [BLOCK_M, BLOCK_D], of which the queries are the sum
    position: tl.tensor,  # [BLOCK_M]
    last: tl.tensor,  # [BLOCK_M] the last position that each sees
    keys: tl.tensor,  # this head's K in page 0
    pages: tl.tensor,  # the row's page table
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,  # [BLOCK_M]
    PAGE_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    MASKED: tl.constexpr,
    ALIGNED: tl.constexpr,  # blocks begin at multiples of BLOCK_N, wherever `start` lies
) -> tl.tuple:
    """Online softmax, in base 2, over KV tokens `start` to `end`."""
    weighted, peak, total = state
    VALUES: tl.constexpr = KV_HEADS * PAGE * DIM
    n, d = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)
    within = (n % PAGE * DIM)[:, None] + d[None, :]
    oldest = start
    if ALIGNED:
        start = start // BLOCK_N * BLOCK_N
    # Pages are looked up a block ahead, so that the pipeline's stages all go to K and V.
    page = tl.load(pages + start // PAGE + n // PAGE, mask=start + n < end, other=0)
    for block in range(start, end, BLOCK_N):
        cells = keys + page.to(tl.int64)[:, None] * PAGE_STRIDE + within
        if MASKED:
            present = block + n < end
            if ALIGNED:  # a window has let go of the pages before
                present &= block + n >= oldest
            real = present[:, None] & (d[None, :] < DIM)
            scores = _scores(q, tl.load(cells, mask=real, other=0.0), scale, CAP)
            seen = (block + n)[None, :] <= tl.minimum(last, end - 1)[:, None]
            if CHUNKED:
                seen &= (block + n)[None, :] >= (position // WINDOW * WINDOW)[:, None]
            elif WINDOW:
                seen &= (block + n)[None, :] > position[:, None] - WINDOW
            scores = tl.where(seen, scores, -float("inf"))
            if len(weighted) == 2:
                rows = keys + page.to(tl.int64) * PAGE_STRIDE + n % PAGE * DIM
                v = load_in_pairs(rows + VALUES, present, DIM, BLOCK_D)
            else:
                v = (tl.load(cells + VALUES, mask=real, other=0.0),)
        else:
            scores = _scores(q, tl.load(cells), scale, CAP)
            v = (tl.load(cells + VALUES),)
        ahead = block + BLOCK_N
        page = tl.load(pages + ahead // PAGE + n // PAGE, mask=ahead + n < end, other=0)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale[:, None] - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        weights = weights.to(tl.float16 if v[0].dtype.is_fp8() else v[0].dtype)
        sums: tl.tuple = ()
        for part in tl.static_range(len(v)):
            sums += (tl.dot(weights, v[part].to(weights.dtype), weighted[part] * decay[:, None]),)
        weighted, peak = sums, new_peak
    return weighted, peak, total


@triton.jit(do_not_specialize=["table_width"])
def attend(
    qkv: tl.tensor,  # [tokens, (HEADS + 2 * KV_HEADS) * DIM], rows QKV_STRIDE apart
    out: tl.tensor,  # [tokens, HEADS, DIM]
    cache: tl.tensor,
    page_table: tl.tensor,  # [rows, table_width]
    cache_positions: tl.tensor,  # [tokens]
    last_seen: tl.tensor,  # [tokens], or None if each token sees none after itself
    work: tl.tensor,
    partials: tl.tensor,  # [partials, HEADS, DIM]
    log_totals: tl.tensor,  # [partials, HEADS]
    sinks: tl.tensor,  # [HEADS] or None
    kv_scales: tl.tensor,  # [2, KV_HEADS] or None
    table_width: int,
    scale: float,  # of scores, times log2(e)
    LIST: tl.constexpr,  # Header.NARROW or Header.WIDE
    QKV_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    CAP: tl.constexpr,  # of scaled scores, times log2(e); 0 for none
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    HOPPER_FP8: tl.constexpr,  # the cache is in FP8, and the GPU is Hopper
    PDL: tl.constexpr,
    ALONGSIDE: tl.constexpr,  # the previous kernel is the other list's, which began after Q and KV
    INVARIANT: tl.constexpr,  # a query takes the same blocks through the same loop, in any tile
) -> None:
    """A program takes an item and a KV head. A tile's rows are (query, head of the group)."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    PAIRED: tl.constexpr = HOPPER_FP8 and BLOCK_M < 64
    program = tl.program_id(0)
    jobs = tl.load(work + LIST) * KV_HEADS
    items = work + tl.load(work + LIST + 1)
    queries = work + tl.load(work + QUERIES_AT)
    m, d = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    if ALONGSIDE:
        let_next_start(PDL)

    for job in range(program, jobs, tl.num_programs(0)):
        item, kv_head = items + job // KV_HEADS * ITEM_SIZE, job % KV_HEADS
        real = m // GROUP < tl.load(item + 1)
        token = tl.load(queries + tl.load(item) + tl.where(real, m // GROUP, 0))
        position = tl.load(cache_positions + token)
        last = position if last_seen is None else tl.load(last_seen + token)
        partial = tl.load(work + HEADER_SIZE + token)
        pages = page_table + tl.load(item + 2) * table_width
        start, end, part = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
        end = tl.minimum(end, tl.max(last) + 1)
        head = kv_head * GROUP + m % GROUP
        cells = real[:, None] & (d[None, :] < DIM)
        if not ALONGSIDE:
            wait(PDL)
            let_next_start(PDL)

        q_rows = qkv + token * QKV_STRIDE + head * DIM
        q = load_queries(q_rows[:, None] + d[None, :], cells, cache)
        terms, factor = (q,), tl.full([BLOCK_M], scale, tl.float32)
        if HOPPER_FP8 and BLOCK_M >= 64 and BLOCK_D >= 32:  # the tensor cores take K as it is
            terms, q_scale = split_queries(q)
            factor *= q_scale
        if kv_scales is not None:
            factor *= tl.load(kv_scales + kv_head)
        keys = cache + kv_head * (PAGE * DIM)
        zeros = tl.zeros([BLOCK_M, BLOCK_D >> PAIRED], tl.float32)
        state = (
            (zeros, zeros) if PAIRED else (zeros,),
            tl.full([BLOCK_M], NO_SCORE, tl.float32),
            tl.zeros([BLOCK_M], tl.float32),
        )
        if CHUNKED:
            start = tl.maximum(start, tl.min(position) // WINDOW * WINDOW // PAGE * PAGE)
        elif WINDOW:
            start = tl.maximum(start, (tl.min(position) - WINDOW + 1) // PAGE * PAGE)
        elif BLOCK_M >= 64 and BLOCK_D == DIM and not INVARIANT:
            # Bound by arithmetic, so masks are worth avoiding.
            seen_by_all = tl.minimum(end, tl.min(position) + 1)
            clear = start + tl.maximum(seen_by_all - start, 0) // BLOCK_N * BLOCK_N
            state = _fold(
                state, terms, position, last, keys, pages, start, clear, factor,
                PAGE_STRIDE, KV_HEADS, DIM, WINDOW, CHUNKED, CAP, BLOCK_N, BLOCK_D, MASKED=False,
                ALIGNED=False,
            )  # fmt: skip
            start = clear
        sums, peak, total = _fold(
            state, terms, position, last, keys, pages, start, end, factor,
            PAGE_STRIDE, KV_HEADS, DIM, WINDOW, CHUNKED, CAP, BLOCK_N, BLOCK_D, MASKED=True,
            ALIGNED=INVARIANT and WINDOW > 0,
        )  # fmt: skip
        weighted = tl.interleave(sums[0], sums[1]) if PAIRED else sums[0]

        if kv_scales is not None:
            weighted *= tl.load(kv_scales + KV_HEADS + kv_head)
        if sinks is not None:  # once for each token, in its first part
            sink = tl.where(part == 0, tl.load(sinks + head) * LOG2_E, NO_SCORE)
            new_peak = tl.maximum(peak, sink)
            decay = tl.exp2(peak - new_peak)
            weighted, total = weighted * decay[:, None], total * decay + tl.exp2(sink - new_peak)
            peak = new_peak
        total = tl.maximum(total, 1e-30)
        merged = partial >= 0
        slot = (partial + part) * HEADS + head
        rows = either(merged, partials + slot * DIM, out + (token * HEADS + head) * DIM)
        tl.store(rows[:, None] + d[None, :], weighted / total[:, None], mask=cells)
        tl.store(log_totals + slot, peak + tl.log2(total), mask=real & merged)

    if program == 0:
        wait(PDL)


@triton.jit
def merge(
    out: tl.tensor,
    work: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Average each token's partial results, weighted by their softmax totals."""
    let_next_start(PDL)
    count, merges = tl.load(work + MERGES), work + tl.load(work + MERGES + 1)
    cells = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = cells < HEADS * DIM
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        entry = merges + index * MERGE_SIZE
        token, first, parts = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        results = partials + first.to(tl.int64) * (HEADS * DIM) + cells
        logs = log_totals + first * HEADS + cells // DIM
        wait(PDL)
        weighted, total = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        peak = tl.full([BLOCK], NO_SCORE, tl.float32)
        for some in range(0, parts, 8):
            for offset in tl.static_range(8):  # unrolled, so that the loads are in flight together
                part = some + offset
                real = inside & (tl.full([BLOCK], part, tl.int32) < parts)
                log = tl.load(logs + part * HEADS, mask=real, other=2 * NO_SCORE)
                values = tl.load(results + part * (HEADS * DIM), mask=real, other=0.0)
                new_peak = tl.maximum(peak, log)
                weight, decay = tl.exp2(log - new_peak), tl.exp2(peak - new_peak)
                weighted, total = weighted * decay + values * weight, total * decay + weight
                peak = new_peak
        tl.store(out + token.to(tl.int64) * (HEADS * DIM) + cells, weighted / total, mask=inside)
    if tl.program_id(0) == 0:
        wait(PDL)
