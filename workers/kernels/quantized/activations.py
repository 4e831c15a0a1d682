"""Quantizes activations to 8 bits, alone or inside the norm or the gate that makes them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.workers.device.traits import traits_of
from trunkline.workers.kernels.pdl import dependent, let_next_start, wait
from trunkline.workers.kernels.quant_weight import ActivationType, QuantActivation


@triton.jit(do_not_specialize=["tokens"])
def _round(
    x: tl.tensor,  # [tokens, SIZE], or if GATED [tokens, 2 * SIZE]. With a norm, becomes the norm
    residual: tl.tensor,  # None, or [tokens, SIZE], which becomes the sum
    norm: tl.tensor,
    eps: float,
    values: tl.tensor,  # [tokens, SIZE]
    scales: tl.tensor,  # [groups, tokens]
    tokens: int,
    SIZE: tl.constexpr,
    GATED: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    let_next_start(PDL)
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, cells = column < SIZE, token * SIZE + column
    if residual is not None:
        weight = tl.load(norm + column, mask=inside, other=0.0).to(tl.float32)
    wait(PDL)
    sources = x + token * (SIZE << GATED) + column
    row = tl.load(sources, mask=inside, other=0.0).to(tl.float32)
    if GATED:
        row *= tl.sigmoid(row) * tl.load(sources + SIZE, mask=inside, other=0.0)
    if residual is not None:
        row += tl.load(residual + cells, mask=inside, other=0.0)
        tl.store(residual + cells, row, mask=inside)
        row *= tl.rsqrt(tl.sum(row * row) / SIZE + eps) * weight
        tl.store(sources, row, mask=inside)

    MOST: tl.constexpr = 127.0 if values.dtype.element_ty == tl.int8 else 448.0
    groups, group = row.reshape(BLOCK // GROUP, GROUP), tl.arange(0, BLOCK // GROUP)
    scale = tl.maximum(tl.max(tl.abs(groups), 1), 1e-20) / MOST
    tl.store(scales + group * tokens + token, scale, mask=group * GROUP < SIZE)
    row = (groups * (1 / scale)[:, None]).reshape(BLOCK)
    if values.dtype.element_ty == tl.int8:
        # Adding 1.5 * 2^23 leaves the nearest integer in the low bits. A cast would truncate.
        row = (row + 12582912.0).to(tl.int32, bitcast=True)
    tl.store(values + cells, row.to(values.dtype.element_ty), mask=inside)


def quantize_rows(
    x: Tensor,
    kind: ActivationType,
    group: int,
    *,
    gated: bool = False,
    add_norm: tuple[Tensor, Tensor, float] | None = None,
) -> QuantActivation:
    """`x`, scaled by each group's peak. A group is a power of two, or the whole row.

    `gated` quantizes silu(first half) * second half instead. `add_norm` is a residual, a weight and
    an epsilon: `x` and the residual change as in `Kernels.add_norm`, and the norm is quantized.
    """
    tokens, size = len(x), x.shape[1] >> gated
    block, pdl = triton.next_power_of_2(size), traits_of(x.device).pdl
    values = x.new_empty(
        (tokens, size), dtype=torch.int8 if kind == "int8" else torch.float8_e4m3fn
    )
    scales = x.new_empty((triton.cdiv(size, group), tokens), dtype=torch.float32)
    _round[(tokens,)](
        x, *(add_norm or (None, None, 0.0)), values, scales, tokens,
        size, gated, group if group < size else block, block, pdl,
        num_warps=min(max(block // 512, 1), 16), **dependent(pdl),
    )  # fmt: skip
    return QuantActivation(values, scales.T, x.dtype)
