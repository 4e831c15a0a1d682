"""Kernels that write the KV cache. `workers.attention.kernels.paged` gives its layout."""

import triton
import triton.language as tl

from trunkline.workers.attention.kernels.paged import PAGE
from trunkline.workers.kernels.pdl import let_next_start, wait


@triton.jit
def _norm(
    low: tl.tensor,  # [heads, BLOCK] one half of each head
    high: tl.tensor,
    weight: tl.tensor,  # [DIM] or None
    halves: tl.tuple,  # where in a head the two lie, and which of those places exist
    eps: float,
    DIM: tl.constexpr,
) -> tl.tuple:
    low, high = low.to(tl.float32), high.to(tl.float32)
    if weight is not None:
        lows, highs, inside = halves
        inverse = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        low *= inverse * tl.load(weight + lows, mask=inside)
        high *= inverse * tl.load(weight + highs, mask=inside)
    return low, high


@triton.jit
def _unit_norm(low: tl.tensor, high: tl.tensor, eps: float, DIM: tl.constexpr) -> tl.tuple:
    low, high = low.to(tl.float32), high.to(tl.float32)
    inverse = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
    return low * inverse, high * inverse


@triton.jit
def _rotate(low: tl.tensor, high: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tuple:
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _stored(values: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """What is too large for an FP8 cache saturates."""
    if STORED.is_fp8():
        MOST: tl.constexpr = 448.0 if tl.float8e4nv == STORED else 57344.0
        values = tl.clamp(values.to(tl.float32), -MOST, MOST)
    return values


@triton.jit(do_not_specialize=["table_width"])
def rotate_and_store(
    qkv: tl.tensor,  # [tokens, (HEADS + 2 * KV_HEADS) * DIM], rows QKV_STRIDE apart; Q changes
    out: tl.tensor,  # [tokens, HEADS, DIM] attention's
    cache: tl.tensor,
    page_table: tl.tensor,  # [rows, table_width]
    rows: tl.tensor,  # these three as in `ForwardBatch`
    cache_positions: tl.tensor,
    positions: tl.tensor,
    rope: tl.tensor,  # [positions, ROTATED] or None
    q_norm: tl.tensor,  # [DIM] or None
    k_norm: tl.tensor,
    kv_scales: tl.tensor,  # [2, KV_HEADS] or None
    q_scales: tl.tensor,  # [positions] or None
    table_width: int,
    eps: float,
    QKV_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    V_NORM: tl.constexpr,
    STORES: tl.constexpr,  # else `qkv` has only Q
    BLOCK_Q: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes a token: the norm and RoPE of its Q and K, and the write of its K and V."""
    HALF: tl.constexpr = DIM // 2
    PAIRS: tl.constexpr = ROTATED // 2
    let_next_start(PDL)
    token = tl.program_id(0)
    row, place = tl.load(rows + token), tl.load(cache_positions + token)
    position = tl.load(positions + token)
    if row < 0:  # it pads a graph. Zeroed, so that all such tokens go to the same few experts
        wait(PDL)
        each = tl.arange(0, BLOCK_Q * BLOCK_HALF * 2)
        tl.store(out + token * (HEADS * DIM) + each, 0.0, mask=each < HEADS * DIM)
        return
    page = tl.load(page_table + row * table_width + place // PAGE).to(tl.int64)
    d = tl.arange(0, BLOCK_HALF)[None, :]
    lows, highs = d, d + HALF
    if ROTATED < DIM:  # the values that do not turn are paired too, at an angle of 0
        lows, highs = tl.where(d < PAIRS, d, d + PAIRS), tl.where(d < PAIRS, d + PAIRS, highs)
    if rope is not None:
        cos = tl.load(rope + position * ROTATED + d, mask=d < PAIRS, other=1.0)
        sin = tl.load(rope + position * ROTATED + PAIRS + d, mask=d < PAIRS, other=0.0)
    else:
        cos = tl.full([1, BLOCK_HALF], 1, tl.float32)
        sin = tl.zeros([1, BLOCK_HALF], tl.float32)
    if q_scales is not None:
        q_scale = tl.load(q_scales + position)
    wait(PDL)

    head, kv_head = tl.arange(0, BLOCK_Q)[:, None], tl.arange(0, BLOCK_KV)[:, None]
    in_q, in_kv = (head < HEADS) & (d < HALF), (kv_head < KV_HEADS) & (d < HALF)
    if not STORES:
        in_kv = tl.zeros([BLOCK_KV, BLOCK_HALF], tl.int1)
    qkv += token * QKV_STRIDE
    q, k = qkv + head * DIM, qkv + (HEADS + kv_head) * DIM
    q_low, q_high = tl.load(q + lows, in_q, other=0.0), tl.load(q + highs, in_q, other=0.0)
    k_low, k_high = tl.load(k + lows, in_kv, other=0.0), tl.load(k + highs, in_kv, other=0.0)
    v = k + KV_HEADS * DIM + d
    v_low, v_high = tl.load(v, mask=in_kv), tl.load(v + HALF, mask=in_kv)
    if V_NORM:
        v_low, v_high = tl.where(in_kv, v_low, 0.0), tl.where(in_kv, v_high, 0.0)
        v_low, v_high = _unit_norm(v_low, v_high, eps, DIM)
    q_low, q_high = _norm(q_low, q_high, q_norm, (lows, highs, d < HALF), eps, DIM)
    k_low, k_high = _norm(k_low, k_high, k_norm, (lows, highs, d < HALF), eps, DIM)
    q_low, q_high = _rotate(q_low, q_high, cos, sin)
    k_low, k_high = _rotate(k_low, k_high, cos, sin)
    if q_scales is not None:
        q_low, q_high = q_low * q_scale, q_high * q_scale
    if kv_scales is not None:
        k_scale = tl.load(kv_scales + kv_head, mask=kv_head < KV_HEADS, other=1.0)
        v_scale = tl.load(kv_scales + KV_HEADS + kv_head, mask=kv_head < KV_HEADS, other=1.0)
        k_low, k_high = k_low / k_scale, k_high / k_scale
        v_low, v_high = v_low / v_scale, v_high / v_scale
    STORED: tl.constexpr = cache.dtype.element_ty
    k_low, k_high = _stored(k_low, STORED), _stored(k_high, STORED)
    v_low, v_high = _stored(v_low, STORED), _stored(v_high, STORED)

    # With few heads, several warps hold one value, and all must read it before one rewrites it.
    tl.debug_barrier()
    tl.store(q + lows, q_low, mask=in_q)
    tl.store(q + highs, q_high, mask=in_q)
    VALUES: tl.constexpr = KV_HEADS * PAGE * DIM
    cells = cache + page * PAGE_STRIDE + (kv_head * PAGE + place % PAGE) * DIM
    tl.store(cells + lows, k_low, mask=in_kv)
    tl.store(cells + highs, k_high, mask=in_kv)
    tl.store(cells + VALUES + d, v_low, mask=in_kv)
    tl.store(cells + VALUES + HALF + d, v_high, mask=in_kv)


@triton.jit(do_not_specialize=["table_width"])
def rotate_and_store_latent(
    qk: tl.tensor,  # [tokens, HEADS + 1, DIM]; Q is rewritten in place
    cache: tl.tensor,  # [pages, PAGE, DIM]
    page_table: tl.tensor,  # [rows, table_width]
    rows: tl.tensor,  # these three as in `ForwardBatch`
    cache_positions: tl.tensor,
    positions: tl.tensor,
    rope: tl.tensor,  # [positions, DIM - LATENT]
    table_width: int,
    PAGE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LATENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    HALF: tl.constexpr = (DIM - LATENT) // 2
    STORED: tl.constexpr = cache.dtype.element_ty
    token = tl.program_id(0)
    row, place = tl.load(rows + token), tl.load(cache_positions + token)
    position = tl.load(positions + token)
    if row < 0:
        return
    page = tl.load(page_table + row * table_width + place // PAGE).to(tl.int64)
    qk += token.to(tl.int64) * (HEADS + 1) * DIM
    cache += page * PAGE_STRIDE + place % PAGE * DIM
    column = tl.arange(0, LATENT)
    tl.store(cache + column, _stored(tl.load(qk + HEADS * DIM + column), STORED))

    head, d = tl.arange(0, BLOCK)[:, None], tl.arange(0, HALF)[None, :]
    cos = tl.load(rope + 2 * HALF * position + d)
    sin = tl.load(rope + 2 * HALF * position + HALF + d)
    q, k, in_q = qk + head * DIM + LATENT + d, qk + HEADS * DIM + LATENT + d, head < HEADS
    q_low, q_high = tl.load(q, mask=in_q), tl.load(q + HALF, mask=in_q)
    q_low, q_high = _rotate(q_low, q_high, cos, sin)
    k_low, k_high = _rotate(tl.load(k), tl.load(k + HALF), cos, sin)
    tl.debug_barrier()  # as above
    tl.store(q, q_low, mask=in_q)
    tl.store(q + HALF, q_high, mask=in_q)
    tl.store(cache + LATENT + d, _stored(k_low, STORED))
    tl.store(cache + LATENT + HALF + d, _stored(k_high, STORED))
