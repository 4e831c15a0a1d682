"""The experts' MLPs as two grouped matrix products, with shapes that depend on no routing.

Pairs of a token and an expert are listed by expert, and each program of a product finds its own
tile from the lists' lengths.
"""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.workers.kernels.grouping import (
    activate,
    activation_of,
    find_job,
    list_pairs,
    squared_relu,
    weighted_sum,
)
from trunkline.workers.kernels.interface import Experts
from trunkline.workers.kernels.quant_weight import QuantActivation, Stacks
from trunkline.workers.kernels.quantized.experts import multiply
from trunkline.workers.kernels.tiles import Tile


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
    GELU: tl.constexpr,
    GATED: tl.constexpr,
    SQUARED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    each = tl.arange(0, BLOCK_E)
    lengths = tl.load(counts + each, mask=each < experts, other=0)
    expert, job = find_job(tl.cdiv(lengths, BLOCK_M) * tl.cdiv(N, BLOCK_N))
    if expert >= experts:
        return
    count = tl.load(counts + expert)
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
        total = activate(total, up, alpha, up_offset, limit, GELU)
    if SQUARED:
        total = squared_relu(total)
    cells = out + (pair * N)[:, None] + n[None, :]
    tl.store(cells, total, mask=(m < count)[:, None] & (n < N)[None, :])


class Pairs:
    """A step's pairs, listed by expert."""

    def __init__(self, ids: Tensor, experts: Experts, load: float | None = None) -> None:
        """Quantized weights' tiles are for `load` pairs an expert: by default, the step's own."""
        self._ids, self._experts = ids, experts
        self._load = load or ids.numel() / len(experts.down)
        self._counts, self._lists = list_pairs(ids, len(experts.down))

    def up(self, x: Tensor, tile: Tile, quantized: QuantActivation | None = None) -> Tensor:
        """[tokens, hidden] -> [pairs, size], activated."""
        weight, bias = self._experts.gate_up, self._experts.gate_up_bias
        return self._product(x, quantized, weight, bias, tile, up=True)

    def down(self, x: Tensor, tile: Tile) -> Tensor:
        """[pairs, size] -> [pairs, hidden]"""
        weight, bias = self._experts.down, self._experts.down_bias
        return self._product(x, None, weight, bias, tile, up=False)

    def combine(self, results: Tensor, weights: Tensor) -> Tensor:
        return weighted_sum(results, self._ids, weights, len(self._counts))

    def _product(
        self,
        x: Tensor,
        quantized: QuantActivation | None,
        weight: Tensor | Stacks,
        bias: Tensor | None,
        tile: Tile,
        *,
        up: bool,
    ) -> Tensor:
        gated = up and self._experts.gated
        (count, rows, inputs), activation = weight.shape, activation_of(self._experts)
        outputs, pairs = rows >> gated, self._ids.numel()
        out = x.new_empty((pairs, outputs))
        if isinstance(weight, Stacks):  # which have tiles of their own
            listed = self._counts, self._lists
            multiply(x, quantized, weight, bias, out, listed, activation, self._load)
            return out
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
            *activation,
            GATED=int(gated),
            SQUARED=up and not gated,
            BLOCK_M=tile.rows,
            BLOCK_N=tile.outputs,
            BLOCK_K=tile.inputs,
            BLOCK_E=max(triton.next_power_of_2(count), 256),  # few variants to compile
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out
