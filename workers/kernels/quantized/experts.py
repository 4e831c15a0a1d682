"""The experts' grouped product over quantized weights.

Weights are the matrix instruction's first operand and pairs its second. The first may come from
registers, where weights are unpacked, and the second may be as narrow as a decoding step is.

This beats sgl-kernel's grouped products in small steps, since those need the tokens copied into
expert order and leave the activation to another kernel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.workers.kernels.grouping import activate, find_job, squared_relu
from trunkline.workers.kernels.quant_weight import (
    BLOCK,
    QuantActivation,
    QuantWeight,
    Stack,
    Stacks,
)
from trunkline.workers.kernels.quantized.activations import quantize_rows
from trunkline.workers.kernels.quantized.unpack import load_tile
from trunkline.workers.kernels.tiles import Kind, quant_tile


@triton.jit
def _widened_dot(
    xs: tl.tensor,  # [BLOCK_M, 1] where each pair's inputs begin
    listed: tl.tensor,  # [BLOCK_M, 1] which are pairs. The rest would all queue for one row in L2
    order: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    rows: tl.tensor,  # [BLOCK_N]
    ELEMENT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_N, BLOCK_M], multiplied in the activations' 16 bits."""
    total = tl.zeros([rows.shape[0], xs.shape[0]], tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        if order is not None:
            taken = tl.load(order + k, mask=k < K, other=-1)
            inputs = tl.load(xs + taken, mask=listed & (taken >= 0), other=0.0)
        else:
            inputs = tl.load(xs + k, mask=listed & (k < K), other=0.0)
        if scales is None:
            weights = tl.load(values + rows[:, None] * K + k, mask=k < K, other=0.0)
        else:
            weights = load_tile(
                values, scales, zeros, ELEMENT, K, GROUP, SPAN, rows, start, BLOCK_K, inputs.dtype
            )
        total = tl.dot(weights, inputs.T, total)
    return total


@triton.jit
def _quantized_dot(
    xs: tl.tensor,
    listed: tl.tensor,
    x_scales: tl.tensor,  # [BLOCK_M] each pair's first. There is one, or one for each BLOCK_K
    x_rows: int,
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    ELEMENT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """[BLOCK_N, BLOCK_M], multiplied in 8 bits and then scaled."""
    SUM: tl.constexpr = tl.int32 if ELEMENT == "int8" else tl.float32
    total = tl.zeros([rows.shape[0], xs.shape[0]], SUM if GROUP >= K else tl.float32)
    scales += rows // SPAN * ((K + GROUP - 1) // GROUP)
    scale, x_scale = tl.load(scales), tl.load(x_scales)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        inputs = tl.load(xs + k, mask=listed & (k < K), other=0.0)
        weights = tl.load(values + rows[:, None] * K + k, mask=k < K, other=0.0)
        if GROUP >= K:
            total = tl.dot(weights, inputs.T, total, out_dtype=SUM)
        else:
            factors = scale[:, None] * x_scale[None, :]
            ahead = tl.minimum(start + BLOCK_K, K - 1)  # Triton pipelines only the tiles
            scale = tl.load(scales + ahead // GROUP)
            x_scale = tl.load(x_scales + ahead // BLOCK_K * x_rows)
            total += tl.dot(weights, inputs.T, out_dtype=SUM) * factors
    if GROUP >= K:
        total = total * (scale[:, None] * x_scale[None, :])
    return total


@triton.jit(do_not_specialize=["tokens", "stacked", "width", "x_rows"])
def _product(
    x: tl.tensor,  # [x_rows, INPUTS]: a row for each `width` pairs
    x_scales: tl.tensor,  # [groups, x_rows], or None if x has 16 bits
    values: tl.tensor,
    scales: tl.tensor,  # None if the weights have 16 bits
    zeros: tl.tensor,
    ELEMENT: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    factors: tl.tensor,
    order: tl.tensor,  # [stacked, K] or None
    members: tl.tensor,  # [stacked]
    bias: tl.tensor,  # [experts, N], or [experts, 2 * N] for the gate and up
    out: tl.tensor,  # [pairs, N]
    counts: tl.tensor,
    lists: tl.tensor,
    tokens: int,
    stacked: int,
    width: int,
    x_rows: int,
    alpha: float,
    up_offset: float,
    limit: float,
    GELU: tl.constexpr,
    ROLE: tl.constexpr,
    N: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,  # rows of weights
    BLOCK_K: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    BOTH: tl.constexpr = 2 if ROLE == "gate_up" else 1  # a tile's rows then alternate
    each = tl.arange(0, BLOCK_E)
    experts = tl.load(members + each, mask=each < stacked, other=0)
    lengths = tl.load(counts + experts, mask=each < stacked, other=0)
    member, job = find_job(tl.cdiv(lengths, BLOCK_M) * tl.cdiv(BOTH * N, BLOCK_N))
    if member >= stacked:
        return
    expert = tl.load(members + member)
    count = tl.load(counts + expert)
    tiles = tl.cdiv(count, BLOCK_M)
    m, first = job % tiles * BLOCK_M + tl.arange(0, BLOCK_M), job // tiles * (BLOCK_N // BOTH)
    pair = tl.load(lists + expert * tokens + m, mask=m < count, other=0).to(tl.int64)
    n = tl.arange(0, BLOCK_N)
    within = tl.minimum(first + n // BOTH, N - 1) + n % BOTH * N
    rows = member.to(tl.int64) * (BOTH * N) + within
    xs, listed = x + (pair // width * INPUTS)[:, None], (m < count)[:, None]

    if x_scales is not None:
        own = x_scales + pair // width
        total = _quantized_dot(
            xs, listed, own, x_rows, values, scales, rows, ELEMENT, K, GROUP, SPAN, BLOCK_K
        )
    else:
        if order is not None:
            order += member * K
        total = _widened_dot(
            xs, listed, order, values, scales, zeros, rows, ELEMENT, K, GROUP, SPAN, BLOCK_K
        )
    if factors is not None:
        total *= tl.load(factors + rows)[:, None]
    if bias is not None:
        bias += expert * (N if ROLE == "down" or ROLE == "ungated" else 2 * N) + (
            N if ROLE == "up" else 0
        )
        total += tl.load(bias + within)[:, None]

    column = first + tl.arange(0, BLOCK_N // BOTH)[None, :]
    cells, real = out + pair[:, None] * N + column, listed & (column < N)
    if ROLE == "gate_up":
        gate, up = total.T.reshape(BLOCK_M, BLOCK_N // 2, 2).split()
        result = activate(gate, up, alpha, up_offset, limit, GELU)
    elif ROLE == "up":  # an earlier launch left the gate here
        gate = tl.load(cells, mask=real).to(tl.float32)
        result = activate(gate, total.T, alpha, up_offset, limit, GELU)
        tl.debug_barrier()
    elif ROLE == "ungated":
        result = squared_relu(total.T)
    else:
        result = total.T
    tl.store(cells, result, mask=real)


def kind_of(weight: Tensor | QuantWeight) -> Kind:
    """Weights are widened unless the checkpoint quantizes activations, and 8 bits can take them."""
    if isinstance(weight, Tensor):
        return "widened"
    if weight.values.dtype == torch.int16:  # W4AFP8 too, which is slower in FP8 at every size
        return "4 bits"
    if weight.activations != weight.element or weight.order is not None or weight.zeros is not None:
        return "widened"
    return "8 bits" if weight.group >= weight.inputs else "8 bits in blocks"


def multiply(
    x: Tensor,  # [tokens or pairs, inputs]
    quantized: QuantActivation | None,  # `x`, if that has been done
    matrices: Stacks,
    bias: Tensor | None,
    out: Tensor,  # [pairs, outputs]
    listed: tuple[Tensor, Tensor],
    activation: tuple[float, float, float, bool],
    load: float,
) -> None:
    pairs, outputs = out.shape
    for stack in matrices.stacks:
        weight, stacked, kind = stack.weight, len(stack.members), kind_of(stack.weight)
        tile = quant_tile(kind, load)
        inputs, x_scales, step = x, None, tile.inputs
        if isinstance(weight, QuantWeight) and kind not in ("widened", "4 bits"):
            group = weight.inputs
            if weight.group < group:
                group = step = min(weight.group & -weight.group, BLOCK)
            form = weight.values.dtype, triton.cdiv(weight.inputs, group)
            if quantized is None or (quantized.values.dtype, quantized.scales.shape[1]) != form:
                quantized = quantize_rows(x, "int8" if weight.element == "int8" else "e4m3", group)
            inputs, x_scales = quantized.values, quantized.scales
        most_tiles = min(pairs, stacked + pairs // tile.rows)
        _product[(most_tiles * triton.cdiv(len(weight) // stacked, tile.outputs),)](
            inputs,
            x_scales,
            *_operands(stack),
            bias,
            out,
            *listed,
            listed[1].shape[1],
            stacked,
            pairs // len(x),
            len(x),
            *activation,
            ROLE=stack.role,
            N=outputs,
            INPUTS=x.shape[1],
            BLOCK_M=tile.rows,
            BLOCK_N=tile.outputs,
            BLOCK_K=step,
            BLOCK_E=max(triton.next_power_of_2(stacked), 256),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


def _operands(stack: Stack) -> tuple[object, ...]:
    weight = stack.weight
    if isinstance(weight, QuantWeight):
        return *weight.operands, weight.factors, weight.order, stack.members
    return weight, None, None, None, weight.shape[1], 1, 1, None, None, stack.members
