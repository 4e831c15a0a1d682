"""Large steps through FP8 experts in blocks of 128, on sgl-kernel's grouped product for Hopper.

It reads each expert's rows side by side, and their counts from memory, so it can join a graph.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trunkline.workers.kernels.grouping import find_job, list_pairs, weighted_sum
from trunkline.workers.kernels.interface import Experts
from trunkline.workers.kernels.quant_weight import BLOCK, QuantActivation, QuantWeight, Stacks
from trunkline.workers.kernels.quantized.activations import quantize_rows
from trunkline.workers.kernels.quantized.experts import kind_of

LEAST_LOAD = 48  # pairs for each expert. Below it, our own product is as fast and needs no copies
GATHER_ROWS, GATHER_COLUMNS = 16, 512
WORKSPACE_BYTES = 1 << 20


@triton.jit(do_not_specialize=["tokens", "experts", "width"])
def _gather(
    x: tl.tensor,  # [tokens, HIDDEN]
    x_scales: tl.tensor,  # [GROUPS, tokens]
    counts: tl.tensor,
    lists: tl.tensor,
    rows: tl.tensor,  # [pairs, HIDDEN], expert by expert
    row_scales: tl.tensor,  # [pairs, GROUPS]
    places: tl.tensor,  # [pairs] each one's row
    firsts: tl.tensor,  # [experts] each one's first row
    tokens: int,
    experts: int,
    width: int,
    HIDDEN: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    each = tl.arange(0, BLOCK_E)
    lengths = tl.load(counts + each, mask=each < experts, other=0)
    if tl.program_id(0) == 0:
        tl.store(firsts + each, tl.cumsum(lengths) - lengths, mask=each < experts)
    expert, job = find_job(tl.cdiv(lengths, BLOCK_M))
    if expert >= experts:
        return
    m = job * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    listed = m < tl.load(counts + expert)
    pair = tl.load(lists + expert * tokens + m, mask=listed, other=0)
    place = tl.sum(tl.where(each < expert, lengths, 0)) + m
    tl.store(places + pair, place, mask=listed)
    token, place = (pair // width).to(tl.int64), place.to(tl.int64)
    group = tl.arange(0, BLOCK_G)[None, :]
    scales = tl.load(x_scales + group * tokens + token, mask=listed & (group < GROUPS))
    tl.store(row_scales + place * GROUPS + group, scales, mask=listed & (group < GROUPS))
    for start in range(0, HIDDEN, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        values = tl.load(x + token * HIDDEN + k, mask=listed & (k < HIDDEN))
        tl.store(rows + place * HIDDEN + k, values, mask=listed & (k < HIDDEN))


def suited(experts: Experts) -> tuple[QuantWeight, QuantWeight] | None:
    """Both weights, if they are whole blocks throughout and the activation is a plain SiLU."""
    weights = []
    for matrices in (experts.gate_up, experts.down):
        if not isinstance(matrices, Stacks) or len(matrices.stacks) > 1:
            return None
        weight, (_, outputs, inputs) = matrices.stacks[0].weight, matrices.shape
        if not isinstance(weight, QuantWeight) or kind_of(weight) not in (
            "8 bits",
            "8 bits in blocks",
        ):
            return None
        if weight.span != BLOCK or outputs % BLOCK or inputs % BLOCK:
            return None
        weights.append(weight)
    silu = experts.gated and (experts.alpha, experts.up_offset, experts.limit) == (1, 0, None)
    biased = experts.gate_up_bias is not None or experts.down_bias is not None
    return (weights[0], weights[1]) if silu and not (biased or experts.gelu) else None


def run(
    x: Tensor,
    quantized: QuantActivation | None,
    ids: Tensor,
    weights: Tensor,
    gate_up: QuantWeight,
    down: QuantWeight,
) -> Tensor:
    """As `Kernels.experts`."""
    (tokens, hidden), pairs = x.shape, ids.numel()
    count, groups = len(down) // hidden, hidden // BLOCK
    counts, lists = list_pairs(ids, count)
    quantized = quantized or quantize_rows(x, "e4m3", BLOCK)
    rows, scales = (
        quantized.values.new_empty(pairs, hidden),
        quantized.scales.new_empty(pairs, groups),
    )
    places, firsts = torch.empty_like(ids), torch.empty_like(counts)
    _gather[(count + pairs // GATHER_ROWS,)](
        quantized.values, quantized.scales, counts, lists, rows, scales, places, firsts,
        tokens, count, ids.shape[1], hidden, groups, GATHER_ROWS, GATHER_COLUMNS,
        triton.next_power_of_2(groups), max(triton.next_power_of_2(count), 256),
    )  # fmt: skip
    features = _product(rows, scales, gate_up, counts, firsts, x.dtype)
    active = quantize_rows(features, "e4m3", BLOCK, gated=True)
    results = _product(active.values, active.scales.contiguous(), down, counts, firsts, x.dtype)
    return weighted_sum(results, ids, weights, count, places)


def _product(
    rows: Tensor,
    scales: Tensor,
    weight: QuantWeight,
    counts: Tensor,
    firsts: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    count, inputs = len(counts), weight.inputs
    outputs = len(weight) // count
    out = rows.new_empty((len(rows), outputs), dtype=dtype)
    sizes = torch.stack([counts, *(torch.full_like(counts, n) for n in (outputs, inputs))], dim=1)
    in_strides, out_strides = (
        counts.new_full((count,), n, dtype=torch.int64) for n in (inputs, outputs)
    )
    # The operator fills these in: five tables of addresses, and the scales' two layouts.
    addresses = [torch.empty_like(in_strides) for _ in range(5)]
    layouts = [counts.new_empty((count, 5)) for _ in range(2)]
    torch.ops.sgl_kernel.fp8_blockwise_scaled_grouped_mm.default(
        out,
        *addresses,
        rows,
        weight.values.view(count, outputs, inputs).mT,
        scales,
        weight.scales.view(count, outputs // BLOCK, inputs // BLOCK).mT,
        in_strides,
        in_strides,
        out_strides,
        *layouts,
        sizes,
        firsts,
        rows.new_empty(WORKSPACE_BYTES, dtype=torch.uint8),
    )
    return out
