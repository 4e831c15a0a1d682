"""The scan of `workers.attention.recurrent.layer`, for the delta rule and for Mamba-2.

`step` adds the log to the matrix, in registers, and runs a short span's tokens one by one. For a
long span it only stores that sum. `relate` then computes what a chunk's tokens do to each other,
which needs no state, and `scan` carries the matrix through the chunks in order.
"""

import triton
import triton.language as tl

from trunkline.workers.attention.kernels.paged import PAGE
from trunkline.workers.attention.recurrent import work as layout
from trunkline.workers.attention.recurrent.kernels.lookup import (
    CHUNKS,
    LONG,
    SPANS,
    find,
    find_rows,
    item,
)
from trunkline.workers.kernels.pdl import let_next_start, wait

CHUNK = tl.constexpr(layout.CHUNK)
DOUBLINGS = tl.constexpr(layout.CHUNK.bit_length() - 1)


@triton.jit
def load_gates(
    gates: tl.tensor,  # some tokens' rows
    head: tl.tensor,
    constants: tl.tuple,  # rates, the steps' biases, and their two limits
    HEADS: tl.constexpr,
    DELTA: tl.constexpr,
) -> tl.tuple:
    """The logarithms of their decays, and their strengths."""
    rates, step_bias, least, most = constants
    raw = tl.load(gates + head).to(tl.float32) + tl.load(step_bias + head)
    small = tl.exp(-tl.abs(raw))
    softplus = tl.maximum(raw, 0.0) + tl.where(small < 1e-3, small, tl.log(1 + small))
    steps = tl.minimum(tl.maximum(softplus, least), most)
    strengths = steps
    if DELTA:
        strengths = tl.sigmoid(tl.load(gates + HEADS + head).to(tl.float32))
    return steps * tl.load(rates + head), strengths


@triton.jit(do_not_specialize=["table_width", "pool"])
def step(
    mixed: tl.tensor,  # [tokens, Q, K and V] from the convolution
    gates: tl.tensor,  # [tokens, steps and strengths], rows GATE_STRIDE apart
    out: tl.tensor,  # [tokens, HEADS, V]
    rates: tl.tensor,
    step_bias: tl.tensor,
    least_step: float,
    most_step: float,
    skip: tl.tensor,  # [HEADS] or None
    work: tl.tensor,
    floats: tl.tensor,  # the run, in float32
    values: tl.tensor,  # and in the model's type
    table: tl.tensor,  # [rows, table_width] state pages
    table_width: int,
    pool: int,
    matrix_at: int,  # the fields of `StateLayout`, each among the values of its type
    keys_at: int,
    updates_at: int,
    decays_at: int,
    PLANES: tl.constexpr,
    SLOT_BYTES: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    DELTA: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A job is a span, and BLOCK rows of one head's matrix."""
    BLOCKS: tl.constexpr = V // BLOCK
    SHARERS: tl.constexpr = HEADS // KEY_HEADS
    let_next_start(PDL)
    n, d, b = tl.arange(0, PAGE), tl.arange(0, K), tl.arange(0, BLOCK)
    jobs = tl.load(work + SPANS) * HEADS * BLOCKS
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        first, length, start, row, _ = item(work, SPANS, job // (HEADS * BLOCKS))
        tile, head, top = job % (HEADS * BLOCKS), job // BLOCKS % HEADS, job % BLOCKS * BLOCK
        key_head, pages = head // SHARERS, table + row * table_width

        # Only earlier steps wrote the state, so it is read before the wait.
        logged = tl.where(start > 0, (start + PAGE - 1) % PAGE + 1, 0)
        side = (start + 2 * PAGE - 1) // PAGE % 2
        present, key_tile = n < logged, side * KEY_HEADS + key_head
        cells = find_rows(floats, matrix_at, tile, pages, pool, PLANES, SLOT_BYTES, BLOCK, K, 0)
        key_rows = find_rows(values, keys_at, key_tile, pages, pool, PLANES, SLOT_BYTES, PAGE, K, 0)
        rows = find_rows(values, updates_at, head, pages, pool, PLANES, SLOT_BYTES, PAGE, V, top)
        sum_line = decays_at + (side * HEADS + head) * PAGE
        sum_row = find(floats, sum_line, pages, pool, PLANES, SLOT_BYTES)
        matrix = tl.load(cells + d[None, :], mask=tl.zeros_like(b)[:, None] < start, other=0.0)
        keys = tl.load(key_rows + d[None, :], mask=present[:, None], other=0.0)
        updates = tl.load(rows + b[None, :], mask=present[:, None], other=0.0)
        sums = tl.load(sum_row + n, mask=present, other=0.0)
        total = tl.load(sum_row + logged - 1, mask=start > 0, other=0.0)
        faded = (updates * tl.exp(total - sums)[:, None]).to(keys.dtype)
        matrix = tl.dot(faded.T, keys, matrix * tl.exp(total))
        wait(PDL)

        place, side = start % PAGE, start // PAGE % 2
        long = place + length > PAGE
        if long | (place == 0):
            tl.store(cells + d[None, :], matrix)
            total = 0.0
        for at in range(tl.where(long, 0, length)):
            qkv = mixed + (first + at) * (2 * KEY_HEADS * K + HEADS * V)
            q = tl.load(qkv + key_head * K + d)
            k = tl.load(qkv + (KEY_HEADS + key_head) * K + d)
            v = tl.load(qkv + 2 * KEY_HEADS * K + head * V + top + b).to(tl.float32)
            constants = rates, step_bias, least_step, most_step
            own = gates + (first + at) * GATE_STRIDE
            decay, strength = load_gates(own, head, constants, HEADS, DELTA)
            total += decay
            fading, u = tl.exp(decay), strength * v
            if DELTA:
                u -= strength * fading * tl.sum(matrix * k[None, :], 1)
            overlap = tl.sum(q.to(tl.float32) * k)
            result = fading * tl.sum(matrix * q[None, :], 1) + overlap * u
            if at + 1 < length:
                matrix = fading * matrix + u[:, None] * k[None, :]
            if skip is not None:
                result += v * tl.load(skip + head)
            tl.store(out + ((first + at) * HEADS + head) * V + top + b, result)

            line = updates_at + (head * PAGE + place + at) * V + top
            tl.store(find(values, line, pages, pool, PLANES, SLOT_BYTES) + b, u)
            if top == 0:
                line = decays_at + (side * HEADS + head) * PAGE + place + at
                tl.store(find(floats, line, pages, pool, PLANES, SLOT_BYTES), total)
                if head % SHARERS == 0:
                    line = keys_at + ((side * KEY_HEADS + key_head) * PAGE + place + at) * K
                    tl.store(find(values, line, pages, pool, PLANES, SLOT_BYTES) + d, k)

    if tl.program_id(0) == 0:
        wait(PDL)


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """Of the identity plus `lower`. Each round joins the diagonal's inverted blocks in pairs."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where(i ^ j == 1, lower, 0.0)
    for level in tl.static_range(1, DOUBLINGS):
        # No entry is much above 1, so float16 is as exact as TF32.
        blocks = inverse.to(tl.float16)
        corners = tl.where((i ^ j) >> level == 1, -lower, 0.0).to(tl.float16)
        inverse = tl.dot(tl.dot(blocks, corners).to(tl.float16), blocks, inverse)
    return inverse


@triton.jit
def relate(
    mixed: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    step_bias: tl.tensor,
    least_step: float,
    most_step: float,
    work: tl.tensor,
    scalars: tl.tensor,  # float32 [tokens, HEADS, 2] decays summed within the chunk, and strengths
    scores: tl.tensor,  # [tokens, HEADS, CHUNK] how much of each update an output takes
    solved: tl.tensor,  # the same: how much of each token's error an update takes; or None
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    DELTA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A job is a chunk and a head."""
    let_next_start(PDL)
    c, d = tl.arange(0, CHUNK), tl.arange(0, K)
    for job in range(tl.program_id(0), tl.load(work + CHUNKS) * HEADS, tl.num_programs(0)):
        first, length, _, _, place = item(work, CHUNKS, job // HEADS)
        head, real = job % HEADS, (place + c >= 0) & (place + c < length)
        token = first + tl.where(real, place + c, 0)
        wait(PDL)
        rows = mixed + token * (2 * KEY_HEADS * K + HEADS * V) + head // (HEADS // KEY_HEADS) * K
        q = tl.load(rows[:, None] + d[None, :], mask=real[:, None], other=0.0)
        k = tl.load(rows[:, None] + KEY_HEADS * K + d[None, :], mask=real[:, None], other=0.0)
        constants = rates, step_bias, least_step, most_step
        decays, strengths = load_gates(gates + token * GATE_STRIDE, head, constants, HEADS, DELTA)
        sums = tl.cumsum(tl.where(real, decays, 0.0), 0)
        own = token * HEADS + head
        tl.store(scalars + 2 * own, sums, mask=real)
        tl.store(scalars + 2 * own + 1, strengths, mask=real)

        gaps = tl.where(c[:, None] >= c[None, :], sums[:, None] - sums[None, :], -float("inf"))
        between, cells = tl.exp(gaps), own[:, None] * CHUNK + c[None, :]
        tl.store(scores + cells, tl.dot(q, k.T) * between, mask=real[:, None])
        if DELTA:
            overlaps = tl.dot(k, k.T) * between * strengths[:, None]
            inverse = _invert(tl.where(c[:, None] > c[None, :], overlaps, 0.0))
            tl.store(solved + cells, inverse, mask=real[:, None])

    if tl.program_id(0) == 0:
        wait(PDL)


@triton.jit(do_not_specialize=["table_width", "pool"])
def scan(
    mixed: tl.tensor,  # all as for `step` and `relate`
    out: tl.tensor,
    scalars: tl.tensor,
    scores: tl.tensor,
    solved: tl.tensor,
    skip: tl.tensor,
    work: tl.tensor,
    floats: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    table_width: int,
    pool: int,
    matrix_at: int,
    keys_at: int,
    updates_at: int,
    decays_at: int,
    PLANES: tl.constexpr,
    SLOT_BYTES: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    DELTA: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A job is a long span, and BLOCK rows of one head's matrix, which it holds transposed."""
    BLOCKS: tl.constexpr = V // BLOCK
    SHARERS: tl.constexpr = HEADS // KEY_HEADS
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    NARROW: tl.constexpr = mixed.dtype.element_ty
    let_next_start(PDL)
    c, d, b = tl.arange(0, CHUNK), tl.arange(0, K), tl.arange(0, BLOCK)
    for job in range(tl.program_id(0), tl.load(work + LONG) * HEADS * BLOCKS, tl.num_programs(0)):
        first, length, start, row, begin = item(work, LONG, job // (HEADS * BLOCKS))
        head, top = job // BLOCKS % HEADS, job % BLOCKS * BLOCK
        key_head, pages = head // SHARERS, table + row * table_width
        lines = matrix_at + (head * V + top + b) * K
        cells = find(floats, lines, pages, pool, PLANES, SLOT_BYTES)[None, :] + d[:, None]
        last_page = (start + length - 1) // PAGE
        folded = last_page * PAGE - start  # the span's tokens before that page
        wait(PDL)
        matrix = tl.load(cells)
        u, since = tl.zeros([CHUNK, BLOCK], NARROW), tl.zeros([CHUNK], tl.float32)

        for place in range(begin, length, CHUNK):
            real, token = (place + c >= 0) & (place + c < length), first + place + c
            rows, own = mixed + token[:, None] * CHANNELS, token * HEADS + head
            square, mask = own[:, None] * CHUNK + c[None, :], real[:, None]
            q = tl.load(rows + key_head * K + d[None, :], mask=mask, other=0.0)
            k = tl.load(rows + (KEY_HEADS + key_head) * K + d[None, :], mask=mask, other=0.0)
            v = tl.load(rows + 2 * KEY_HEADS * K + head * V + top + b[None, :], mask, other=0.0)
            sums = tl.load(scalars + 2 * own, mask=real, other=0.0)
            strengths = tl.load(scalars + 2 * own + 1, mask=real, other=0.0)[:, None]
            before, faded = matrix.to(NARROW), tl.exp(sums)[:, None]
            if DELTA:
                errors = (strengths * (v - faded * tl.dot(k, before))).to(NARROW)
                exact = tl.dot(tl.load(solved + square, mask=mask, other=0.0), errors)
            else:
                exact = strengths * v
            u = exact.to(NARROW)
            taken = tl.load(scores + square, mask=mask, other=0.0)
            result = tl.dot(taken, u, faded * tl.dot(q, before))
            if skip is not None:
                result += v * tl.load(skip + head)
            tl.store(out + own[:, None] * V + top + b[None, :], result, mask=mask)

            end = tl.minimum(place + CHUNK, folded) - 1
            total = tl.load(scalars + 2 * ((first + end) * HEADS + head), end >= place, other=0.0)
            since = sums - total
            fading = tl.exp(tl.where(real & (place + c < folded), -since, -float("inf")))
            matrix = tl.dot(k.T, (exact * fading[:, None]).to(NARROW), matrix * tl.exp(total))
        tl.store(cells, matrix)

        # The last page lies within the last chunk, and becomes the log.
        places = begin + (length - 1 - begin) // CHUNK * CHUNK + c
        logged, side, n = (places >= folded) & (places < length), last_page % 2, c % PAGE
        log = find(
            values, updates_at + (head * PAGE + n) * V + top, pages, pool, PLANES, SLOT_BYTES
        )
        tl.store(log[:, None] + b[None, :], u, mask=logged[:, None])
        if top == 0:
            line = decays_at + (side * HEADS + head) * PAGE
            tl.store(find(floats, line, pages, pool, PLANES, SLOT_BYTES) + n, since, mask=logged)
            if head % SHARERS == 0:
                p = tl.arange(0, PAGE)
                kept = (folded + p < length)[:, None]
                source = mixed + (first + folded + p) * CHANNELS + (KEY_HEADS + key_head) * K
                key_lines = keys_at + ((side * KEY_HEADS + key_head) * PAGE + p) * K
                target = find(values, key_lines, pages, pool, PLANES, SLOT_BYTES)
                keys = tl.load(source[:, None] + d[None, :], mask=kept)
                tl.store(target[:, None] + d[None, :], keys, mask=kept)

    if tl.program_id(0) == 0:
        wait(PDL)
