"""The experts' MLPs as two grouped matrix products, with shapes that depend on no routing.

A pair is a token and one of its experts. Pairs are listed by expert, and each program of a product
finds its own tile from the lists' lengths. A pair's result does not depend on its place in a list.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.kernels.interface import Experts
from workers.kernels.tiles import Tile

LIST_BLOCK, SUM_BLOCK = 256, 1024


@triton.jit(do_not_specialize=["pairs", "tokens"])
def _list_pairs(
    ids: tl.tensor,  # [pairs]
    counts: tl.tensor,  # [experts] zeros
    lists: tl.tensor,  # [experts, tokens]
    pairs: int,
    tokens: int,
    experts: int,
    BLOCK: tl.constexpr,
) -> None:
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(ids + pair, mask=pair < pairs, other=-1)
    ours = (expert >= 0) & (expert < experts)
    place = tl.atomic_add(counts + expert, 1, mask=ours, sem="relaxed")
    tl.store(lists + expert * tokens + place, pair, mask=ours)


@triton.jit(do_not_specialize=["tokens", "experts", "width"])
def _grouped_product(
    x: tl.tensor,  # [pairs // width, K]
    weight: tl.tensor,  # [experts, N, K], or if GATED [experts, 2 * N, K]
    bias: tl.tensor,
    out: tl.tensor,  # [pairs, N]
    counts: tl.tensor,
    lists: tl.tensor,
    tokens: int,
    experts: int,
    width: int,
    N: int,
    K: int,
    alpha: float,
    up_offset: float,
    limit: float,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    # An expert's programs are neighbours, and those that read one block of its weights adjacent.
    each = tl.arange(0, BLOCK_E)
    jobs = tl.cdiv(tl.load(counts + each, mask=each < experts, other=0), BLOCK_M) * tl.cdiv(
        N, BLOCK_N
    )
    before = tl.cumsum(jobs) <= tl.program_id(0)
    expert = tl.sum(before.to(tl.int32))
    if expert >= experts:
        return
    job, count = tl.program_id(0) - tl.sum(tl.where(before, jobs, 0)), tl.load(counts + expert)
    tiles = tl.cdiv(count, BLOCK_M)
    m = job % tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    n, k = job // tiles * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    pair = tl.load(lists + expert * tokens + m, mask=m < count, other=0).to(tl.int64)

    rows = expert.to(tl.int64) * (N << GATED) + tl.minimum(n, N - 1)
    xs = x + (pair // width * K)[:, None] + k[None, :]
    ws = weight + (rows * K)[None, :] + k[:, None]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    up = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for offset in range(0, K, BLOCK_K):
        inside = k < K - offset
        values = tl.load(xs + offset, mask=(m < count)[:, None] & inside[None, :], other=0.0)
        total = tl.dot(values, tl.load(ws + offset, mask=inside[:, None], other=0.0), total)
        if GATED:
            up = tl.dot(values, tl.load(ws + N * K + offset, mask=inside[:, None], other=0.0), up)
    if bias is not None:
        total += tl.load(bias + rows)[None, :]
        if GATED:
            up += tl.load(bias + rows + N)[None, :]
    if GATED:
        gate, up = tl.minimum(total, limit), tl.minimum(tl.maximum(up, -limit), limit)
        total = gate * tl.sigmoid(alpha * gate) * (up + up_offset)
    cells = out + (pair * N)[:, None] + n[None, :]
    tl.store(cells, total, mask=(m < count)[:, None] & (n < N)[None, :])


@triton.jit
def _weighted_sum(
    results: tl.tensor,  # [tokens, WIDTH, HIDDEN]
    ids: tl.tensor,  # [tokens, WIDTH]
    weights: tl.tensor,
    out: tl.tensor,
    experts: int,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for k in tl.static_range(WIDTH):
        pair = token * WIDTH + k
        expert = tl.load(ids + pair)
        columns = tl.where((expert >= 0) & (expert < experts), HIDDEN, 0)
        values = tl.load(results + pair * HIDDEN + column, mask=column < columns, other=0.0)
        total += values * tl.load(weights + pair)
    tl.store(out + token * HIDDEN + column, total, mask=column < HIDDEN)


class Pairs:
    """A step's pairs, listed by expert."""

    def __init__(self, ids: Tensor, experts: Experts) -> None:
        self._ids, self._experts = ids, experts
        count = len(experts.down)
        self._counts = ids.new_zeros(count)
        self._lists = ids.new_empty((count, len(ids)))
        _list_pairs[(triton.cdiv(ids.numel(), LIST_BLOCK),)](
            ids, self._counts, self._lists, ids.numel(), len(ids), count, LIST_BLOCK
        )

    def up(self, x: Tensor, tile: Tile) -> Tensor:
        """[tokens, hidden] -> [pairs, size], activated."""
        return self._product(x, self._experts.gate_up, self._experts.gate_up_bias, tile, gated=True)

    def down(self, x: Tensor, tile: Tile) -> Tensor:
        """[pairs, size] -> [pairs, hidden]"""
        return self._product(x, self._experts.down, self._experts.down_bias, tile, gated=False)

    def combine(self, results: Tensor, weights: Tensor) -> Tensor:
        (tokens, width), hidden = self._ids.shape, results.shape[1]
        out = results.new_empty((tokens, hidden))
        _weighted_sum[(tokens, triton.cdiv(hidden, SUM_BLOCK))](
            results, self._ids, weights, out, len(self._counts), width, hidden, SUM_BLOCK
        )
        return out

    def _product(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, tile: Tile, *, gated: bool
    ) -> Tensor:
        (count, rows, inputs), experts = weight.shape, self._experts
        outputs, pairs = rows >> gated, self._ids.numel()
        out = x.new_empty((pairs, outputs))
        most_tiles = min(pairs, count + pairs // tile.rows)
        _grouped_product[(most_tiles * triton.cdiv(outputs, tile.outputs),)](
            x,
            weight,
            bias,
            out,
            self._counts,
            self._lists,
            len(self._ids),
            count,
            pairs // len(x),
            outputs,
            inputs,
            experts.alpha,
            experts.up_offset,
            torch.finfo(torch.float32).max if experts.limit is None else experts.limit,
            GATED=int(gated),
            BLOCK_M=tile.rows,
            BLOCK_N=tile.outputs,
            BLOCK_K=tile.inputs,
            BLOCK_E=max(triton.next_power_of_2(count), 256),  # few variants to compile
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out
