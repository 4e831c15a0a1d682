"""Latent attention (MLA) over the paged cache, driven by the same items as the other attention.

One layer's cache is [pages, PAGE, DIM]. All heads share a token's vector: it is their key, and its
first LATENT numbers are their value. Those are taken in chunks, since a whole block of them,
widened, would not fit in the registers.
"""

import triton
import triton.language as tl

from trunkline.workers.attention.kernels.paged import (
    HEADER_SIZE,
    ITEM_SIZE,
    NO_SCORE,
    PAGE,
    QUERIES_AT,
    either,
    load_queries,
)
from trunkline.workers.kernels.pdl import let_next_start, wait


@triton.jit
def add_values(
    weighted: tl.tuple, decay: tl.tensor, weights: tl.tensor, values: tl.tuple
) -> tl.tuple:
    sums: tl.tuple = ()
    for c in tl.static_range(len(values)):
        sums += (tl.dot(weights, values[c], weighted[c] * decay[:, None]),)
    return sums


@triton.jit(do_not_specialize=["table_width"])
def attend_latent(
    qk: tl.tensor,  # [tokens, HEADS + 1, DIM]
    out: tl.tensor,  # [tokens, HEADS, LATENT]
    cache: tl.tensor,
    page_table: tl.tensor,  # [rows, table_width]
    cache_positions: tl.tensor,  # [tokens]
    work: tl.tensor,
    partials: tl.tensor,  # [partials, HEADS, LATENT]
    log_totals: tl.tensor,  # [partials, HEADS]
    table_width: int,
    scale: float,  # of scores, times log2(e)
    LIST: tl.constexpr,  # Header.NARROW or Header.WIDE
    PAGE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    LATENT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,  # whole pages
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
    ALONGSIDE: tl.constexpr,  # as in `attend`
) -> None:
    """A program takes an item and a group of heads. A tile's rows are (query, head)."""
    GROUPS: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    CHUNK: tl.constexpr = min(LATENT, 128)
    CHUNKS: tl.constexpr = LATENT // CHUNK
    program = tl.program_id(0)
    jobs = tl.load(work + LIST) * GROUPS
    items = work + tl.load(work + LIST + 1)
    queries = work + tl.load(work + QUERIES_AT)
    m, n = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    d, rotated = tl.arange(0, CHUNK)[None, :], LATENT + tl.arange(0, DIM - LATENT)[None, :]
    if ALONGSIDE:
        let_next_start(PDL)

    for job in range(program, jobs, tl.num_programs(0)):
        item, head = items + job // GROUPS * ITEM_SIZE, job % GROUPS * GROUP + m % GROUP
        real = (m // GROUP < tl.load(item + 1)) & (head < HEADS)
        token = tl.load(queries + tl.load(item) + tl.where(real, m // GROUP, 0))
        position = tl.load(cache_positions + token)
        pages = page_table + tl.load(item + 2) * table_width
        start, end = tl.load(item + 3), tl.minimum(tl.load(item + 4), tl.max(position) + 1)
        last_seen = tl.minimum(position, end - 1)
        page = tl.load(pages + start // PAGE + n // PAGE, mask=start + n < end, other=0)
        if not ALONGSIDE:
            wait(PDL)
            let_next_start(PDL)

        q_rows = qk + ((token.to(tl.int64) * (HEADS + 1) + head) * DIM)[:, None]
        q_rotated = load_queries(q_rows + rotated, real[:, None], cache)
        qs: tl.tuple = ()
        weighted: tl.tuple = ()
        for c in tl.static_range(CHUNKS):
            qs += (load_queries(q_rows + c * CHUNK + d, real[:, None], cache),)
            weighted += (tl.zeros([BLOCK_M, CHUNK], tl.float32),)
        peak, total = tl.full([BLOCK_M], NO_SCORE, tl.float32), tl.zeros([BLOCK_M], tl.float32)
        for block in tl.range(start, end, BLOCK_N, num_stages=STAGES):
            rows = cache + (page.to(tl.int64) * PAGE_STRIDE + n % PAGE * DIM)[:, None]
            present, ahead = (block + n < end)[:, None], block + BLOCK_N
            k = tl.load(rows + rotated, mask=present, other=0.0).to(q_rotated.dtype)
            scores = tl.dot(q_rotated, k.T)
            values: tl.tuple = ()
            for c in tl.static_range(CHUNKS):
                cells = rows + c * CHUNK + d
                chunk = tl.load(cells, mask=present, other=0.0).to(k.dtype)
                scores = tl.dot(qs[c], chunk.T, scores)
                if BLOCK_M < 64:  # Triton pipelines a load only if one small product reads it
                    chunk = tl.load(cells, present, 0.0, eviction_policy="evict_first").to(k.dtype)
                values += (chunk,)
            page = tl.load(pages + ahead // PAGE + n // PAGE, mask=ahead + n < end, other=0)
            scores = tl.where((block + n)[None, :] <= last_seen[:, None], scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            total, peak = total * decay + tl.sum(weights, 1), new_peak
            weighted = add_values(weighted, decay, weights.to(k.dtype), values)

        total = tl.maximum(total, 1e-30)
        partial = tl.load(work + HEADER_SIZE + token)
        merged = partial >= 0
        slot = (tl.where(merged, partial + tl.load(item + 5), token) * HEADS + head).to(tl.int64)
        results = either(merged, partials + slot * LATENT, out + slot * LATENT)[:, None] + d
        for c in tl.static_range(CHUNKS):
            tl.store(results + c * CHUNK, weighted[c] / total[:, None], mask=real[:, None])
        tl.store(log_totals + slot, peak + tl.log2(total), mask=real & merged)

    if program == 0:
        wait(PDL)
