"""Kernels that write the KV cache. `workers.kernels.attention` gives its layout."""

import triton
import triton.language as tl

from workers.kernels.attention import HEADER_SIZE, PAGE, TOKEN_SIZE, TOKENS
from workers.kernels.chain import let_next_start, wait


@triton.jit
def _norm_and_rotate(
    low: tl.tensor,  # [heads, BLOCK] the first half of each head
    high: tl.tensor,
    norm: tl.tensor,
    eps: float,
    cos: tl.tensor,
    sin: tl.tensor,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    low, high = low.to(tl.float32), high.to(tl.float32)
    if norm is not None:
        d = tl.arange(0, BLOCK)[None, :]
        inverse = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= inverse * tl.load(norm + d, mask=d < HALF)
        high *= inverse * tl.load(norm + HALF + d, mask=d < HALF)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _stored(values: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """What is too large for an FP8 cache saturates."""
    if STORED.is_fp8():
        MOST: tl.constexpr = 448.0 if tl.float8e4nv == STORED else 57344.0
        values = tl.clamp(values.to(tl.float32), -MOST, MOST)
    return values


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,  # [tokens, (HEADS + 2 * KV_HEADS) * DIM]; Q is rewritten in place
    cache: tl.tensor,
    work: tl.tensor,
    rope: tl.tensor,  # [positions, DIM] or None
    q_norm: tl.tensor,  # [DIM] or None
    k_norm: tl.tensor,
    kv_scales: tl.tensor,  # [2, KV_HEADS] or None
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    CHAIN: tl.constexpr,
) -> None:
    """A program takes a token: the norm and RoPE of its Q and K, and the write of its K and V."""
    HALF: tl.constexpr = DIM // 2
    let_next_start(CHAIN)
    token = tl.program_id(0)
    if token >= tl.load(work + TOKENS):  # it pads a graph
        wait(CHAIN)
        return
    position = tl.load(work + HEADER_SIZE + token * TOKEN_SIZE)
    slot = tl.load(work + HEADER_SIZE + token * TOKEN_SIZE + 1)
    d = tl.arange(0, BLOCK_HALF)[None, :]
    if rope is not None:
        cos = tl.load(rope + position * DIM + d, mask=d < HALF)
        sin = tl.load(rope + position * DIM + HALF + d, mask=d < HALF)
    else:
        cos = tl.full([1, BLOCK_HALF], 1, tl.float32)
        sin = tl.zeros([1, BLOCK_HALF], tl.float32)
    wait(CHAIN)

    head, kv_head = tl.arange(0, BLOCK_Q)[:, None], tl.arange(0, BLOCK_KV)[:, None]
    in_q, in_kv = (head < HEADS) & (d < HALF), (kv_head < KV_HEADS) & (d < HALF)
    qkv += token * (HEADS + 2 * KV_HEADS) * DIM
    q, k = qkv + head * DIM + d, qkv + (HEADS + kv_head) * DIM + d
    q_low, q_high = tl.load(q, mask=in_q, other=0.0), tl.load(q + HALF, mask=in_q, other=0.0)
    k_low, k_high = tl.load(k, mask=in_kv, other=0.0), tl.load(k + HALF, mask=in_kv, other=0.0)
    v = k + KV_HEADS * DIM
    v_low, v_high = tl.load(v, mask=in_kv), tl.load(v + HALF, mask=in_kv)
    q_low, q_high = _norm_and_rotate(q_low, q_high, q_norm, eps, cos, sin, HALF, BLOCK_HALF)
    k_low, k_high = _norm_and_rotate(k_low, k_high, k_norm, eps, cos, sin, HALF, BLOCK_HALF)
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
    tl.store(q, q_low, mask=in_q)
    tl.store(q + HALF, q_high, mask=in_q)
    VALUES: tl.constexpr = KV_HEADS * PAGE * DIM
    page = cache + (slot // PAGE).to(tl.int64) * (2 * VALUES)
    cells = page + (kv_head * PAGE + slot % PAGE) * DIM + d
    tl.store(cells, k_low, mask=in_kv)
    tl.store(cells + HALF, k_high, mask=in_kv)
    tl.store(cells + VALUES, v_low, mask=in_kv)
    tl.store(cells + VALUES + HALF, v_high, mask=in_kv)


@triton.jit
def rotate_and_store_latent(
    qk: tl.tensor,  # [tokens, HEADS + 1, DIM]; Q is rewritten in place
    cache: tl.tensor,  # [slots, DIM]
    work: tl.tensor,  # of which only the tokens' count, positions and slots are read
    rope: tl.tensor,  # [positions, DIM - LATENT]
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LATENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    HALF: tl.constexpr = (DIM - LATENT) // 2
    STORED: tl.constexpr = cache.dtype.element_ty
    token = tl.program_id(0)
    if token >= tl.load(work + TOKENS):
        return
    position = tl.load(work + HEADER_SIZE + token * TOKEN_SIZE)
    slot = tl.load(work + HEADER_SIZE + token * TOKEN_SIZE + 1)
    qk += token.to(tl.int64) * (HEADS + 1) * DIM
    cache += slot.to(tl.int64) * DIM
    column = tl.arange(0, LATENT)
    tl.store(cache + column, _stored(tl.load(qk + HEADS * DIM + column), STORED))

    head, d = tl.arange(0, BLOCK)[:, None], tl.arange(0, HALF)[None, :]
    cos = tl.load(rope + 2 * HALF * position + d)
    sin = tl.load(rope + 2 * HALF * position + HALF + d)
    q, k, in_q = qk + head * DIM + LATENT + d, qk + HEADS * DIM + LATENT + d, head < HEADS
    q_low, q_high = tl.load(q, mask=in_q), tl.load(q + HALF, mask=in_q)
    q_low, q_high = _norm_and_rotate(q_low, q_high, None, 0.0, cos, sin, HALF, HALF)
    k_low, k_high = _norm_and_rotate(tl.load(k), tl.load(k + HALF), None, 0.0, cos, sin, HALF, HALF)
    tl.debug_barrier()  # as above
    tl.store(q, q_low, mask=in_q)
    tl.store(q + HALF, q_high, mask=in_q)
    tl.store(cache + LATENT + d, _stored(k_low, STORED))
    tl.store(cache + LATENT + HALF + d, _stored(k_high, STORED))


@triton.jit(do_not_specialize=["pages"])
def copy_pages(
    caches: tl.tensor,  # [layers, pages, SIZE]
    copies: tl.tensor,  # [2, copies] sources, destinations
    pages: int,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The grid is (copies, layers, blocks of a page)."""
    layer = tl.program_id(1).to(tl.int64) * pages
    source = layer + tl.load(copies + tl.program_id(0))
    destination = layer + tl.load(copies + tl.num_programs(0) + tl.program_id(0))
    cells = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(caches + source * SIZE + cells, mask=cells < SIZE)
    tl.store(caches + destination * SIZE + cells, values, mask=cells < SIZE)
