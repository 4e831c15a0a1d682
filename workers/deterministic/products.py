"""A GPU's matrix products, each value summed over its inputs in order, in one accumulator.

Tensor cores take 16 inputs at a time whatever the tile, so any kernel that does not split the
inputs should give the same bits, cuBLAS's too. Nothing promises that. So `BASE`, which serves any
step, defines the result, and a faster way is used only once it has matched it on this card.
"""

import logging
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.workers.device.traits import Traits
from trunkline.workers.kernels import activations, skinny
from trunkline.workers.kernels.pdl import dependent, let_next_start, wait
from trunkline.workers.kernels.skinny import prefetch_rows

log = logging.getLogger(__name__)


class Tile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    prefetched: int = 0  # inputs of each row, pulled into L2 while earlier kernels run


Way: TypeAlias = Tile | int  # or cuBLAS, which chooses anew for each number of tokens

BASE, FLOAT32 = Tile(64, 64, 64, 4, 3), Tile(16, 32, 64, 4, 2)
FEW = Tile(16, 32, 128, 4, 3)  # for any GPU. Hopper has those of `skinny`, and these:
LARGE = Tile(128, 256, 64, 8, 3), Tile(128, 128, 64, 8, 4), Tile(64, 128, 64, 4, 4)
# cuBLAS is tried for the sizes of graphs, and for weights of which a copy fits beside a step.
LIBRARY_TOKENS, LIBRARY_BYTES, LIBRARY_ALIGNMENT = 32, 512 << 20, 256
PROBED_ROWS = 1024


@triton.jit(do_not_specialize=["tokens"])
def _product(
    x: tl.tensor,  # [batch, tokens, K]
    weight: tl.tensor,  # [batch, K, outputs], or if GATED twice the outputs
    out: tl.tensor,  # [batch, tokens, outputs], contiguous
    bias: tl.tensor,
    tokens: int,
    outputs: int,
    K: tl.constexpr,
    X_BATCH: tl.constexpr,  # these five are strides
    X_TOKEN: tl.constexpr,
    W_BATCH: tl.constexpr,
    W_INPUT: tl.constexpr,
    W_OUTPUT: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PREFETCH_K: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    NARROW: tl.constexpr = x.dtype.element_ty
    batch, first = tl.program_id(2).to(tl.int64), tl.program_id(1) * BLOCK_N
    gates = weight + batch * W_BATCH + first.to(tl.int64) * W_OUTPUT
    ups = weight + batch * W_BATCH + (first + outputs).to(tl.int64) * W_OUTPUT
    let_next_start(PDL)
    if PREFETCH_K:
        prefetch_rows(gates, W_OUTPUT, BLOCK_N, PREFETCH_K, THREADS)
        if GATED:
            prefetch_rows(ups, W_OUTPUT, BLOCK_N, PREFETCH_K, THREADS)
    wait(PDL)

    m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    n, k = tl.arange(0, BLOCK_N)[None, :], tl.arange(0, BLOCK_K)
    xs, cells = x + batch * X_BATCH + m * X_TOKEN + k[None, :], n * W_OUTPUT + k[:, None] * W_INPUT
    live, real = m < tokens, first + n < outputs
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    up = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for offset in range(0, K, BLOCK_K):
        inside = (k < K - offset) | (K % BLOCK_K == 0)
        values = tl.load(xs + offset, mask=live & inside[None, :], other=0.0)
        at, present = cells + offset * W_INPUT, real & inside[:, None]
        total = tl.dot(values, tl.load(gates + at, present, 0.0), total, input_precision="ieee")
        if GATED:
            up = tl.dot(values, tl.load(ups + at, present, 0.0), up, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + first + n, mask=real)
        if GATED:
            up += tl.load(bias + outputs + first + n, mask=real)
    if GATED:  # rounded first, as they would be for `activations.gate` or an adapter
        gate = total.to(NARROW).to(tl.float32)
        total = gate * tl.sigmoid(gate) * up.to(NARROW).to(tl.float32)
    tl.store(out + (batch * tokens + m) * outputs + first + n, total, mask=live & real)


class Products:
    def __init__(self, gpu: Traits) -> None:
        self._gpu = gpu
        self.verdicts: dict[tuple[object, ...], bool] = {}  # by the way, then the layer's kind

    def matmul(self, x: Tensor, weight: Tensor) -> Tensor:
        """For the few products that are in float32, or have a weight for each head."""
        return self._launch(FLOAT32 if x.dtype == torch.float32 else BASE, x, weight, None, False)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, gated: bool) -> Tensor:
        """The first call for a size waits for the device, so it must precede a graph's capture."""
        for way in self._ways(x, weight, gated):
            kind = way, weight.shape, x.dtype, bias is None, gated
            if kind not in self.verdicts:
                self.verdicts[kind] = self._matches(way, x, weight, bias is not None, gated)
                log.debug("A product's way %s gives the same bits: %s", kind, self.verdicts[kind])
            if self.verdicts[kind]:
                return self._run(way, x, weight, bias, gated)
        return self._run(BASE, x, weight, bias, gated)

    def _ways(self, x: Tensor, weight: Tensor, gated: bool) -> Iterator[Way]:
        """The fastest first."""
        tokens, (rows, inputs), hopper = len(x), weight.shape, self._gpu.hopper
        if tokens <= skinny.FEW.tokens:
            yield self._skinny(skinny.FEW, weight, gated) if hopper else FEW
        if tokens <= skinny.MANY.tokens:
            if hopper:
                tiling = skinny.tiling_for(skinny.MANY.tokens, rows >> gated, inputs, gated)
                yield self._skinny(tiling or skinny.MANY, weight, gated)
            return
        aligned = (x.data_ptr() | weight.data_ptr()) % LIBRARY_ALIGNMENT == 0 and x.is_contiguous()
        if aligned and tokens % LIBRARY_TOKENS == 0 and weight.nbytes <= LIBRARY_BYTES:
            yield tokens
        for tile in LARGE if hopper else ():
            programs = triton.cdiv(tokens, tile.tokens) * triton.cdiv(rows, tile.outputs)
            if programs > 0.9 * self._gpu.multiprocessors:
                yield tile._replace(outputs=tile.outputs >> gated)
                return

    def _skinny(self, tiling: skinny.Tiling, weight: Tensor, gated: bool) -> Tile:
        rows, inputs = weight.shape
        whole = (rows >> gated) % tiling.outputs == inputs % 64 == 0
        early = min(inputs, skinny.PREFETCH_BYTES // (2 * rows)) // 128 * 128 * whole
        return Tile(*tiling[:3], skinny.WARPS, tiling.stages, early)

    def _matches(self, way: Way, x: Tensor, like: Tensor, biased: bool, gated: bool) -> bool:
        """On terms that cancel. What is left is rounding alone, which shows any other order."""
        rows, inputs = like.shape
        if isinstance(way, Tile):  # whose order does not depend on the rows
            rows = min(rows, PROBED_ROWS)
        x, weight, half = x.new_zeros(x.shape), x.new_zeros(rows, inputs), inputs // 2
        for each, sign in (x, 1), (weight, -1):
            each[:, :half].normal_(0, 64)
            each[:, inputs - half :].copy_(each[:, :half]).mul_(sign)
        bias = x.new_empty(rows).normal_(0, 0.1) if biased else None
        tried, defined = (self._run(each, x, weight, bias, gated) for each in (way, BASE))
        return tried.equal(defined)

    def _run(self, way: Way, x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
        if isinstance(way, Tile):
            return self._launch(way, x, weight.T, bias, gated)
        out = torch.mm(x, weight.T) if bias is None else torch.addmm(bias, x, weight.T)
        return activations.gate(out, "silu", self._gpu.pdl) if gated else out

    def _launch(
        self, tile: Tile, x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool
    ) -> Tensor:
        (*batch, tokens, inputs), outputs, pdl = x.shape, weight.shape[-1] >> gated, self._gpu.pdl
        out = x.new_empty((*batch, tokens, outputs))
        strides = (0, *x.stride())[-3:-1] + (0, *weight.stride())[-3:]
        grid = triton.cdiv(tokens, tile.tokens), triton.cdiv(outputs, tile.outputs), *batch
        _product[grid](
            x, weight, out, bias, tokens, outputs, inputs, *strides, gated, *tile[:3],
            tile.prefetched, 32 * tile.warps, pdl,
            num_warps=tile.warps, num_stages=tile.stages, **dependent(pdl),
        )  # fmt: skip
        return out
