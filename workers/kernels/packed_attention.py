"""Attention within packed sequences, for the vision towers' heads of 72 and 80 values.

A head is taken in two parts, each a power of two. FlashAttention 2 would pad it to 96.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from trunkline.workers.kernels.interface import Sequences

PARTS = 64, 16
HEAD_DIMS = range(PARTS[0] + 1, sum(PARTS) + 1)
QUERIES, KEYS = 128, 64  # of a tile; chosen on an H100


@triton.jit
def _rows(
    start: tl.tensor, rows: tl.tensor, length: tl.tensor, STRIDE: tl.constexpr,
    FIRST: tl.constexpr, COUNT: tl.constexpr, DIM: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """These values of each row's head. Zeros follow the head, and if RAGGED the sequence."""
    column = FIRST + tl.arange(0, COUNT)[None, :]
    inside = (column < DIM) | (FIRST + COUNT <= DIM)
    if RAGGED:
        inside &= rows[:, None] < length
    return tl.load(start + rows[:, None] * STRIDE + column, mask=inside, other=0.0)


@triton.jit
def _attend(
    q: tl.tensor,  # [tokens, heads, DIM], with STRIDE between tokens; k and v likewise
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,  # [tokens, heads * DIM]
    bounds: tl.tensor,
    scale: float,  # for powers of two
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    MAIN: tl.constexpr,  # the two parts of a head
    REST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    head, first = tl.program_id(1), tl.load(bounds + tl.program_id(2))
    length = tl.load(bounds + tl.program_id(2) + 1) - first
    if tl.program_id(0) * BLOCK_M >= length:
        return
    start = first.to(tl.int64) * STRIDE + head * DIM
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    q_main = _rows(q + start, m, length, STRIDE, 0, MAIN, DIM, True)
    q_rest = _rows(q + start, m, length, STRIDE, MAIN, REST, DIM, True)
    main, rest = tl.zeros([BLOCK_M, MAIN], tl.float32), tl.zeros([BLOCK_M, REST], tl.float32)
    top, total = tl.full([BLOCK_M], float("-inf"), tl.float32), tl.zeros([BLOCK_M], tl.float32)
    whole = length // BLOCK_N * BLOCK_N
    for RAGGED in tl.static_range(2):
        for offset in range(whole if RAGGED else 0, length if RAGGED else whole, BLOCK_N):
            n = offset + tl.arange(0, BLOCK_N)
            scores = tl.dot(q_main, _rows(k + start, n, length, STRIDE, 0, MAIN, DIM, RAGGED).T)
            k_rest = _rows(k + start, n, length, STRIDE, MAIN, REST, DIM, RAGGED)
            scores = tl.dot(q_rest, k_rest.T, scores)
            if RAGGED:
                scores = tl.where(n[None, :] < length, scores, float("-inf"))
            highest = tl.maximum(top, tl.max(scores, 1) * scale)
            weights, fade = tl.exp2(scores * scale - highest[:, None]), tl.exp2(top - highest)
            top, total = highest, total * fade + tl.sum(weights, 1)
            weights = weights.to(q_main.dtype)
            v_main = _rows(v + start, n, length, STRIDE, 0, MAIN, DIM, RAGGED)
            v_rest = _rows(v + start, n, length, STRIDE, MAIN, REST, DIM, RAGGED)
            main = tl.dot(weights, v_main, main * fade[:, None])
            rest = tl.dot(weights, v_rest, rest * fade[:, None])
    cells = out + ((first + m).to(tl.int64)[:, None] * HEADS + head) * DIM
    live, column = m[:, None] < length, MAIN + tl.arange(0, REST)[None, :]
    tl.store(cells + tl.arange(0, MAIN)[None, :], main / total[:, None], mask=live)
    tl.store(cells + column, rest / total[:, None], mask=live & (column < DIM))


def attend(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Tensor:
    tokens, heads, dim = q.shape
    out = q.new_empty((tokens, heads * dim))
    grid = triton.cdiv(sequences.longest, QUERIES), heads, len(sequences.bounds) - 1
    _attend[grid](
        q, k, v, out, sequences.bounds, scale * math.log2(math.e), q.stride(0), heads, dim,
        *PARTS, QUERIES, KEYS, num_warps=4, num_stages=3,
    )  # fmt: skip
    return out
