"""Several tokens times a quantized weight, on the tensor cores.

The weight is the left operand, so it is unpacked in registers and a tile may be only 16 tokens
wide. Such a step has too few tiles to keep the memory busy, so the inputs are split as well.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.workers.device.traits import traits_of
from trunkline.workers.kernels.pdl import dependent, let_next_start, prefetch, wait
from trunkline.workers.kernels.quant_weight import QuantActivation, QuantWeight
from trunkline.workers.kernels.quantized import specialized
from trunkline.workers.kernels.quantized.unpack import load_groups, load_tile, rows_at, unpack_tile

PREFETCH_BYTES = 8 << 20  # of a weight, pulled into L2 while earlier kernels run
SUM_BLOCK, GATHER_BLOCK = 512, 512
EXPAND_ROWS, EXPAND_INPUTS = 32, 256


class Tiling(NamedTuple):
    tokens: int
    rows: int  # no more than the threads
    inputs: int
    splits: int
    warps: int
    stages: int
    specialized: bool = False  # it is that module's


@triton.jit(do_not_specialize=["tokens"])
def _product(
    x: tl.tensor,  # [tokens, K]
    x_scales: tl.tensor,  # [groups, tokens] if `x` is quantized, else None
    out: tl.tensor,  # [SPLITS, tokens, N]
    bias: tl.tensor,
    tokens: int,
    values: tl.tensor,  # N rows, or if GATED 2 * N
    scales: tl.tensor,
    zeros: tl.tensor,
    ELEMENT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    factors: tl.tensor,
    N: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,  # inputs in each split
    PREFETCH: tl.constexpr,  # bytes of each row
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    m, k = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K)
    row = rows_at(tl.program_id(1) * ROWS + tl.arange(0, ROWS), N, GATED)
    begin = tl.program_id(2) * SPLIT_K
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    if PREFETCH:
        BITS: tl.constexpr = 4 if values.dtype.element_ty == tl.int16 else 8
        PIECES: tl.constexpr = THREADS // ROWS
        thread = tl.arange(0, THREADS)
        own, piece = rows_at(tl.program_id(1) * ROWS + thread // PIECES, N, GATED), thread % PIECES
        at = tl.minimum(begin * BITS // 8, K * BITS // 8 - PREFETCH) + piece * (PREFETCH // PIECES)
        sizes = tl.full([THREADS], PREFETCH // PIECES, tl.int32)
        prefetch(values.to(tl.pointer_type(tl.int8)) + own * (K * BITS // 8) + at, sizes)
    # Triton pipelines no load of scales, so each step loads the next one's. It unpacks straight
    # into the product's registers only if there is a scale for every thread.
    MOST_RUN: tl.constexpr = max(BLOCK_K * ROWS // THREADS, 32)
    RUN: tl.constexpr = min(GROUP & -GROUP, MOST_RUN) if x_scales is None else BLOCK_K
    ahead = load_groups(scales, zeros, ELEMENT, K, GROUP, SPAN, row, begin, BLOCK_K, RUN)
    wait(PDL)

    WHOLE: tl.constexpr = K % BLOCK_K == 0
    EXACT: tl.constexpr = x.dtype.element_ty == tl.int8 and GROUPS == 1
    total = tl.zeros([ROWS, BLOCK_M], tl.int32 if EXACT else tl.float32)
    xs = x + m.to(tl.int64)[None, :] * K + k[:, None]
    if x_scales is not None:
        x_ahead = tl.load(x_scales + begin // GROUP * tokens + m, mask=m < tokens)
    for step in range(tl.cdiv(tl.minimum(SPLIT_K, K - begin), BLOCK_K)):
        start = tl.multiple_of(begin + step * BLOCK_K, BLOCK_K)
        inside, after = (k < K - start) | WHOLE, start + BLOCK_K
        inputs = tl.load(xs + start, mask=inside[:, None] & (m < tokens)[None, :], other=0.0)
        if x_scales is None or GROUPS > 1:
            groups = ahead
            ahead = load_groups(scales, zeros, ELEMENT, K, GROUP, SPAN, row, after, BLOCK_K, RUN)
        if x_scales is None:
            tile = unpack_tile(values, groups, ELEMENT, K, row, start, BLOCK_K, inputs.dtype)
        else:
            cells = values + row[:, None] * K + k[None, :] + start
            tile = tl.load(cells, mask=inside[None, :], other=0.0)
        if x_scales is None or GROUPS == 1:
            total = tl.dot(tile, inputs, total, out_dtype=total.dtype)
        else:
            x_scale = x_ahead
            x_ahead = tl.load(x_scales + tl.minimum(after, K - 1) // GROUP * tokens + m, m < tokens)
            total += tl.dot(tile, inputs) * (groups[0] * x_scale[None, :])
    if x_scales is not None and GROUPS == 1:
        total = total * (ahead[0] * x_ahead[None, :])
    if factors is not None:
        total *= tl.load(factors + row)[:, None]

    if bias is not None:
        total += tl.load(bias + row)[:, None]
    total = total.T
    if GATED:
        gate, up = total.reshape(BLOCK_M, ROWS // 2, 2).split()
        total = gate * tl.sigmoid(gate) * up
    n = tl.program_id(1) * (ROWS >> GATED) + tl.arange(0, ROWS >> GATED)
    results = out + (tl.program_id(2) * tokens + m).to(tl.int64)[:, None] * N + n[None, :]
    tl.store(results, total, mask=(m < tokens)[:, None] & (n < N)[None, :])


@triton.jit(do_not_specialize=["tokens"])
def _sum_splits(
    splits: tl.tensor,  # [SPLITS, tokens, N], or if GATED 2 * N wide
    out: tl.tensor,  # [tokens, N]
    bias: tl.tensor,
    tokens: int,
    N: tl.constexpr,
    SPLITS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    token, n = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, up = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    if bias is not None:
        total += tl.load(bias + n, mask=n < N)
        if GATED:
            up += tl.load(bias + N + n, mask=n < N)
    wait(PDL)
    for split in tl.static_range(SPLITS):
        cells = splits + (split * tokens + token) * (N << GATED) + n
        total += tl.load(cells, mask=n < N)
        if GATED:
            up += tl.load(cells + N, mask=n < N)
    if GATED:
        total = total * tl.sigmoid(total) * up
    tl.store(out + token * N + n, total, mask=n < N)


@triton.jit
def _expand(
    out: tl.tensor,  # [N, K]
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    ELEMENT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    factors: tl.tensor,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), N - 1).to(tl.int64)
    DTYPE: tl.constexpr = out.dtype.element_ty
    start = tl.program_id(0) * BLOCK_K
    tile = load_tile(values, scales, zeros, ELEMENT, K, GROUP, SPAN, row, start, BLOCK_K, DTYPE)
    if factors is not None:
        tile *= tl.load(factors + row)[:, None]
    k = start + tl.arange(0, BLOCK_K)[None, :]
    tl.store(out + row[:, None] * K + k, tile, mask=k < K)


@triton.jit
def _gather(
    x: tl.tensor,  # [tokens, SIZE]
    order: tl.tensor,  # [K]
    out: tl.tensor,  # [tokens, K]
    SIZE: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    token, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(order + k, mask=k < K, other=-1)
    wait(PDL)
    inputs = tl.load(x + token * SIZE + source, mask=source >= 0, other=0.0)
    tl.store(out + token * K + k, inputs, mask=k < K)


def product(
    x: Tensor | QuantActivation,
    weight: QuantWeight,
    bias: Tensor | None,
    gated: bool,
    tiling: Tiling,
) -> Tensor:
    """A quantized `x` has the weight's own groups, and with several a tile's inputs are one."""
    inputs, x_scales = (x, None) if isinstance(x, Tensor) else (x.values, x.scales)
    tokens, rows, pdl = len(inputs), len(weight), traits_of(inputs.device).pdl
    split_k = triton.cdiv(weight.inputs, tiling.inputs * tiling.splits) * tiling.inputs
    splits = triton.cdiv(weight.inputs, split_k)
    out = results = inputs.new_empty((tokens, rows >> gated), dtype=x.dtype)
    if splits > 1:
        results = inputs.new_empty((splits, tokens, rows), dtype=torch.float32)
    own_bias, own_gate = (bias, gated) if splits == 1 else (None, False)

    if tiling.specialized:
        specialized.launch(inputs, weight, results, own_bias, own_gate, split_k)
    else:
        early = 0
        if pdl and tokens <= tiling.tokens:
            early = min(weight.values.nbytes, PREFETCH_BYTES) // (rows * splits) // 128 * 128
        _product[(triton.cdiv(tokens, tiling.tokens), triton.cdiv(rows, tiling.rows), splits)](
            inputs, x_scales, results, own_bias, tokens, *weight.operands, weight.factors,
            rows >> own_gate, int(own_gate), tiling.tokens, tiling.rows, tiling.inputs, split_k,
            early, 32 * tiling.warps, pdl, num_warps=tiling.warps, num_stages=tiling.stages,
            **dependent(pdl),
        )  # fmt: skip
    if splits > 1:
        _sum_splits[(tokens, triton.cdiv(out.shape[1], SUM_BLOCK))](
            results, out, bias, tokens, out.shape[1], splits, gated, SUM_BLOCK, pdl,
            **dependent(pdl),
        )  # fmt: skip
    return out


def expand(weight: QuantWeight, dtype: torch.dtype) -> Tensor:
    """The weight in plain numbers, its columns still in their packed order."""
    out = weight.values.new_empty((len(weight), weight.inputs), dtype=dtype)
    grid = triton.cdiv(weight.inputs, EXPAND_INPUTS), triton.cdiv(len(weight), EXPAND_ROWS)
    _expand[grid](out, *weight.operands, weight.factors, len(weight), EXPAND_ROWS, EXPAND_INPUTS)
    return out


def gather(x: Tensor, order: Tensor) -> Tensor:
    """`x` in the order of a quantized weight's columns."""
    out, pdl = x.new_empty((len(x), len(order))), traits_of(x.device).pdl
    _gather[(len(x), triton.cdiv(len(order), GATHER_BLOCK))](
        x, order, out, x.shape[1], len(order), GATHER_BLOCK, pdl, **dependent(pdl)
    )
    return out
