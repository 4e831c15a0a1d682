"""Many tokens times a 4-bit weight on Hopper, by warps that each have one job.

One warp loads tiles by TMA. Two warp groups each unpack their own rows and multiply them. No
barrier joins those two, so one unpacks while the other has the tensor cores. Triton's own pipeline
keeps all warps in step, so this is in Gluon, its lower level.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from trunkline.workers.device.traits import traits_of
from trunkline.workers.kernels.pdl import let_next_start, wait
from trunkline.workers.kernels.quant_weight import QuantWeight
from trunkline.workers.kernels.quantized.unpack import unpack_fields

TOKENS, ROWS, INPUTS = 128, 256, 128  # of a tile
MOST_SPLITS = 8
TILE_COST, SUM_COST, SUM_COST_PER_TILE = 200, 200, 7  # in the time that a tile takes for an input

BLOCK_M, BLOCK_K = gl.constexpr(TOKENS), gl.constexpr(INPUTS)
SLOTS = gl.constexpr(4)  # tiles in shared memory
PART = gl.constexpr(ROWS // 4)  # rows of one matrix instruction. A warp group takes two parts
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TOKENS, 16]))
OPERAND = gl.constexpr(gl.DotOperandLayout(0, SUMS.value, 2))
STORED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class _Layer(NamedTuple):
    scales: Tensor
    zeros: Tensor | None
    factors: Tensor | None
    bias: Tensor | None
    split_k: int  # inputs in each split
    ELEMENT: gl.constexpr
    K: gl.constexpr
    GROUP: gl.constexpr
    N: gl.constexpr  # outputs. If GATED, the weight has twice as many rows
    GATED: gl.constexpr


@gluon.jit
def _locate(tile: gl.tensor, tokens: int, layer: gl.tuple) -> gl.tuple:
    """A tile's first token, its block of rows, and its range of inputs."""
    across, down = gl.cdiv(tokens, BLOCK_M), gl.cdiv(layer.N << layer.GATED, 4 * PART)
    begin = tile // (across * down) * layer.split_k
    end = gl.minimum(begin + layer.split_k, layer.K)
    return tile % across * BLOCK_M, tile // across % down, begin, end


@gluon.jit
def _first_row(block: gl.tensor, part: gl.constexpr, layer: gl.tuple) -> gl.tensor:
    """If gated, a warp group's parts are the gate's and up's rows for the same outputs."""
    return ((4 * block + part) >> layer.GATED) * PART + (part & layer.GATED) * layer.N


@gluon.jit
def _rows(first: gl.tensor, layer: gl.tuple, LAYOUT: gl.constexpr) -> gl.tensor:
    """[PART, 1], kept inside the matrix."""
    rows = first + gl.arange(0, PART, gl.SliceLayout(1, LAYOUT))
    return gl.minimum(rows, (layer.N << layer.GATED) - 1)[:, None]


@gluon.jit
def _load(sources: gl.tuple, tokens: int, tiles: int, layer: gl.tuple, ring: gl.tuple) -> None:
    x, values = sources
    inputs, packed, full, free = ring
    wait(True)  # for all: the others write only what follows from its loads
    turn = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        first, block, begin, end = _locate(tile, tokens, layer)
        for start in range(begin, end, BLOCK_K):
            slot, lap = turn % SLOTS, turn // SLOTS
            mbarrier.wait(free.index(slot), lap & 1 ^ 1)
            done = full.index(slot)
            mbarrier.expect(done, x.block_type.nbytes + 4 * values.block_type.nbytes)
            tma.async_copy_global_to_shared(x, [first, start], done, inputs.index(slot))
            for part in gl.static_range(4):
                at = _first_row(block, part, layer), start // 4
                tma.async_copy_global_to_shared(values, at, done, packed.index(4 * slot + part))
            turn += 1


@gluon.jit
def _load_groups(first: gl.tensor, start: gl.tensor, layer: gl.tuple) -> gl.tuple:
    """As `unpack.load_groups`, laid out for a part's threads."""
    RUN: gl.constexpr = min(layer.GROUP & -layer.GROUP, BLOCK_K)
    runs = gl.zeros([PART, BLOCK_K // 4], gl.int16, OPERAND).reshape(PART, BLOCK_K // RUN, RUN // 4)
    LAYOUT: gl.constexpr = gl.SliceLayout(2, runs.type.layout)
    k = start + gl.arange(0, BLOCK_K // RUN, gl.SliceLayout(0, LAYOUT)) * RUN
    group = gl.minimum(k, layer.K - 1)[None, :] // layer.GROUP
    cells = _rows(first, layer, LAYOUT) * gl.cdiv(layer.K, layer.GROUP) + group
    if layer.zeros is None:
        zero = gl.full(cells.shape, 8 if layer.ELEMENT == "uint4" else 0, gl.int8, LAYOUT)
    else:
        zero = gl.load(layer.zeros + cells)
    return gl.load(layer.scales + cells), zero


@gluon.jit
def _unpack(packed: gl.tensor, groups: gl.tuple, layer: gl.tuple, DTYPE: gl.constexpr) -> gl.tensor:
    RUNS: gl.constexpr = groups[0].shape[1]
    fields = packed.load(OPERAND).reshape(PART, RUNS, BLOCK_K // 4 // RUNS)
    part = unpack_fields(fields, groups, layer.ELEMENT, DTYPE)
    return gl.convert_layout(part, OPERAND, assert_trivial=True)


@gluon.jit
def _finish(total: gl.tensor, first: gl.tensor, layer: gl.tuple) -> gl.tensor:
    if layer.factors is not None:
        total *= gl.load(layer.factors + _rows(first, layer, SUMS))
    if layer.bias is not None:
        total += gl.load(layer.bias + _rows(first, layer, SUMS))
    return total


@gluon.jit
def _store(
    out: gl.tensor, total: gl.tensor, first: gl.tensor, tokens: int, N: gl.constexpr
) -> None:
    m = gl.arange(0, BLOCK_M, gl.SliceLayout(1, STORED))[:, None]
    n = first + gl.arange(0, PART, gl.SliceLayout(0, STORED))[None, :]
    results = gl.convert_layout(total.to(out.dtype.element_ty).permute(1, 0), STORED)
    gl.store(out + m * N + n, results, (m < tokens) & (n < N))


@gluon.jit
def _multiply(
    out: gl.tensor, tokens: int, tiles: int, layer: gl.tuple, ring: gl.tuple, OWN: gl.constexpr
) -> None:
    """Parts OWN and OWN + 1 of each tile: the upper and the lower."""
    inputs, packed, full, free = ring
    turn = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        first, block, begin, end = _locate(tile, tokens, layer)
        rows = _first_row(block, OWN, layer), _first_row(block, OWN + 1, layer)
        groups = [_load_groups(row, begin, layer) for row in rows]
        upper = gl.zeros([PART, BLOCK_M], gl.float32, SUMS)
        lower = upper
        for start in range(begin, end, BLOCK_K):
            slot, lap = turn % SLOTS, turn // SLOTS
            mbarrier.wait(full.index(slot), lap & 1)
            x = inputs.index(slot).permute((1, 0))
            a = _unpack(packed.index(4 * slot + OWN), groups[0], layer, x.dtype)
            one = hopper.warpgroup_mma(a, x, upper, is_async=True)
            b = _unpack(packed.index(4 * slot + OWN + 1), groups[1], layer, x.dtype)
            groups = [_load_groups(row, start + BLOCK_K, layer) for row in rows]
            other = hopper.warpgroup_mma(b, x, lower, is_async=True)
            upper, lower, _, _ = hopper.warpgroup_mma_wait(0, (one, other, a, b))
            mbarrier.arrive(free.index(slot))
            turn += 1

        upper, lower = _finish(upper, rows[0], layer), _finish(lower, rows[1], layer)
        results = out + (begin // layer.split_k * tokens + first).to(gl.int64) * layer.N
        if layer.GATED:
            upper *= tl.sigmoid(upper) * lower
        else:
            _store(results, lower, rows[1], tokens - first, layer.N)
        _store(results, upper, rows[0], tokens - first, layer.N)


@gluon.jit(do_not_specialize=["tokens", "tiles"])
def _specialized(
    x: tma.tensor_descriptor,  # [tokens, K]
    values: tma.tensor_descriptor,
    out: gl.tensor,  # [splits, tokens, N]
    tokens: int,
    tiles: int,
    layer: gl.tuple,
) -> None:
    let_next_start(True)
    inputs = gl.allocate_shared_memory(x.dtype, [SLOTS, BLOCK_M, BLOCK_K], x.layout)
    packed = gl.allocate_shared_memory(gl.int16, [4 * SLOTS, PART, BLOCK_K // 4], values.layout)
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(free.index(slot), count=2)
    hopper.fence_async_shared()
    ring = inputs, packed, full, free
    gl.warp_specialize(
        [
            (_multiply, (out, tokens, tiles, layer, ring, 0)),
            (_multiply, (out, tokens, tiles, layer, ring, 2)),
            (_load, ((x, values), tokens, tiles, layer, ring)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


def _tiles(weight: QuantWeight, tokens: int) -> int:
    """In each split of the inputs."""
    count: int = triton.cdiv(tokens, TOKENS) * triton.cdiv(len(weight), ROWS)
    return count


def best_splits(weight: QuantWeight, tokens: int, multiprocessors: int) -> int:
    """Of the inputs. More tiles may fill the last wave, but their sums must then be added."""
    tiles = _tiles(weight, tokens)

    def cost(splits: int) -> float:
        waves: int = triton.cdiv(tiles * splits, multiprocessors)
        adding = SUM_COST + splits * tiles * SUM_COST_PER_TILE if splits > 1 else 0
        return waves * (weight.inputs / splits + TILE_COST) + adding

    return min(range(1, MOST_SPLITS + 1), key=cost)


def _described(tensor: Tensor, rows: int, columns: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(min(2 * columns, 128), element_bitwidth=16, rank=2)
    return TensorDescriptor.from_tensor(tensor, [rows, columns], layout)


def launch(
    x: Tensor, weight: QuantWeight, out: Tensor, bias: Tensor | None, gated: bool, split_k: int
) -> None:
    _, scales, zeros, *kind, _ = weight.operands
    constants = map(gl.constexpr, (*kind, len(weight) >> gated, int(gated)))
    layer = _Layer(scales, zeros, weight.factors, bias, split_k, *constants)
    tiles = _tiles(weight, len(x)) * triton.cdiv(weight.inputs, split_k)
    _specialized[(min(tiles, traits_of(x.device).multiprocessors),)](
        _described(x, TOKENS, INPUTS), _described(weight.values, ROWS // 4, INPUTS // 4),
        out, len(x), tiles, layer, num_warps=4, maxnreg=168, launch_pdl=True,
    )  # fmt: skip
