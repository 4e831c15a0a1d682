"""One token times a quantized weight. Reading that is all the work, so the token keeps 16 bits."""

import triton
import triton.language as tl
from torch import Tensor

from trunkline.workers.device.traits import traits_of
from trunkline.workers.kernels.pdl import dependent, let_next_start, wait
from trunkline.workers.kernels.quant_weight import QuantWeight
from trunkline.workers.kernels.quantized.unpack import (
    e2m1,
    load_groups,
    rows_at,
    widen_pairs,
    widen_scales,
)

MOST_INPUTS = 32768  # beyond this, a row does not fit in a program's registers


@triton.jit
def _halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """The two 16-bit floats in each int32."""
    if tl.bfloat16 == DTYPE:
        low = (pairs << 16).to(tl.float32, bitcast=True)
        high = (pairs & -65536).to(tl.float32, bitcast=True)
    else:
        low = pairs.to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
        high = (pairs >> 16).to(tl.int16).to(DTYPE, bitcast=True).to(tl.float32)
    return low, high


@triton.jit
def _add_field(
    total: tl.tensor, words: tl.tensor, x: tl.tensor, BIT: tl.constexpr, ELEMENT: tl.constexpr
) -> tl.tensor:
    """Adds the 4-bit values at BIT times `x`. For integers, that is in units of 2^49.

    Masked in place, a field below bit 24 is a subnormal float, worth its integer times 2^-149. So
    a weight costs one AND and one multiply-add, and it is `x` that is scaled, once for all rows.
    """
    if ELEMENT != "uint4":
        total += e2m1(words >> BIT) * x
    else:
        SHIFT: tl.constexpr = 0 if BIT < 24 else 8
        field = (words >> SHIFT) & (15 << (BIT - SHIFT))
        total += field.to(tl.float32, bitcast=True) * (x * 2.0 ** (100 + SHIFT - BIT))
    return total


@triton.jit
def _matvec(
    x: tl.tensor,  # [K]
    out: tl.tensor,  # [N]
    bias: tl.tensor,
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
    ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program's weights are whole rows, in its registers before its input exists."""
    let_next_start(PDL)
    row = rows_at(tl.program_id(0) * ROWS + tl.arange(0, ROWS), N, GATED)
    NARROW: tl.constexpr = values.dtype.element_ty == tl.int16
    RUN: tl.constexpr = 32 if NARROW else 16  # the inputs in one thread's load
    SCALED: tl.constexpr = RUN if GROUP < K else BLOCK_K
    scale, zero = load_groups(scales, zeros, ELEMENT, K, GROUP, SPAN, row, 0, BLOCK_K, SCALED)

    if NARROW:
        word = tl.arange(0, BLOCK_K // 8)[None, :]
        inside = word < K // 8
        sources = values.to(tl.pointer_type(tl.int32)) + row[:, None] * (K // 8) + word
        words = tl.load(sources, mask=inside, other=0, eviction_policy="evict_first")
        wait(PDL)
        pairs = x.to(tl.pointer_type(tl.int32)) + word // 4 * 16 + word % 4
        products, inputs = tl.zeros(words.shape, tl.float32), tl.zeros(word.shape, tl.float32)
        for j in tl.static_range(4):
            low, high = _halves(tl.load(pairs + 4 * j, mask=inside, other=0), x.dtype.element_ty)
            products = _add_field(products, words, low, 4 * j, ELEMENT)
            products = _add_field(products, words, high, 4 * j + 16, ELEMENT)
            inputs += low + high
            if ELEMENT == "nvfp4" and j == 1:  # a unit's halves have a scale each
                early, products = products, tl.zeros(words.shape, tl.float32)
    else:
        k = tl.arange(0, BLOCK_K)[None, :]
        sources = values + row[:, None] * K + k
        stored = tl.load(sources, mask=k < K, other=0.0, eviction_policy="evict_first")
        wait(PDL)
        # In two loads, so that each thread gets the inputs of its own weights.
        half = tl.arange(0, BLOCK_K // 2)
        k = half // 8 * 16 + half % 8
        both = tl.join(tl.load(x + k, k < K, 0.0), tl.load(x + k + 8, k < K, 0.0))
        inputs = both.reshape(BLOCK_K // 16, 8, 2).permute(0, 2, 1).reshape(1, BLOCK_K)
        inputs = inputs.to(tl.float32)
        products = stored.to(tl.bfloat16 if ELEMENT == "int8" and PDL else tl.float16) * inputs

    runs = tl.sum(products.reshape(ROWS, BLOCK_K // RUN, 4 if NARROW else RUN), 2)
    if ELEMENT == "uint4":
        runs *= 2.0**49
    if ELEMENT == "uint4" or zeros is not None:
        runs -= zero * tl.sum(inputs.reshape(1, BLOCK_K // RUN, 4 if NARROW else RUN), 2)
    if ELEMENT == "nvfp4":
        first, second = widen_pairs(scale)
        runs = tl.sum(early.reshape(ROWS, BLOCK_K // RUN, 4), 2) * first + runs * second
        total = tl.sum(runs, 1) * tl.load(factors + row)
    else:
        scale = widen_scales(scale)
        total = tl.sum(runs * scale, 1) if GROUP < K else tl.sum(runs, 1) * scale.reshape(ROWS)
    if bias is not None:
        total += tl.load(bias + row)
    if GATED:
        gate, up = total.reshape(ROWS // 2, 2).split()
        total = gate * tl.sigmoid(gate) * up
    n = tl.program_id(0) * (ROWS >> GATED) + tl.arange(0, ROWS >> GATED)
    tl.store(out + n, total, mask=n < N)


def matvec(x: Tensor, weight: QuantWeight, bias: Tensor | None, gated: bool) -> Tensor:
    block_k, narrow = triton.next_power_of_2(weight.inputs), weight.values.itemsize == 2
    loads = block_k // (32 if narrow else 16)  # of 16 bytes, in a row
    # Two loads of each row for a thread, and rows enough to share the work of reading `x`.
    warps, rows = min(max(loads // 64, 1), 16), (4 if narrow else 2) * max(64 // loads, 1)
    outputs, pdl = len(weight) >> gated, traits_of(x.device).pdl
    out = x.new_empty((1, outputs))
    _matvec[(triton.cdiv(len(weight), rows),)](
        x, out, bias, *weight.operands, weight.factors, outputs, int(gated), rows, block_k, pdl,
        num_warps=warps, **dependent(pdl),
    )  # fmt: skip
    return out
