"""From a weight as its format describes it to a rank's shard in the kernels' form."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from trunkline.workers.kernels.quant_weight import BLOCK, NVFP4_GROUP, UNIT, Element, QuantWeight
from trunkline.workers.weights.quantization.weight import StoredWeight, nibbles

_STORAGE = {"e4m3": torch.float8_e4m3fn, "int8": torch.int8}  # 4 bits are four to an int16
_BYTE_SCALES = ("e2m1", "nvfp4")


class Shard:
    """Any outputs and inputs of a quantized matrix. Only `write` reads their numbers."""

    def __init__(
        self, weight: StoredWeight, rows: range, columns: range, row_order: Tensor | None = None
    ) -> None:
        self.weight = weight
        self.rows = rows
        self.element: Element = "int8" if weight.element == "uint8" else weight.element
        self.group, self.order = _arrange(weight, columns)
        self.inputs = len(columns) if self.order is None else len(self.order)
        self.kind = self.element, weight.activations, self.order is None  # alike within a stack
        self._columns = columns
        self._row_order = row_order

    def in_blocks(self) -> bool:
        """Whether each `BLOCK` of its rows shares its scales."""
        height, rows, order = self.weight.block[0], self.rows, self._row_order
        if rows.start // height == (rows.stop - 1) // height:
            return True
        aligned = height % BLOCK == rows.start % BLOCK == 0
        if order is None or not aligned:
            return aligned
        return all(len(blocks.unique()) == 1 for blocks in (order // BLOCK).split(BLOCK))

    def padded_order(self, like: Tensor) -> Tensor:
        """Under act-order each expert has its own order, and on a rank its own padding too."""
        assert self.order is not None
        return pad(self.order, (0, like.shape[-1] - self.inputs), value=-1)

    def misfit(self, target: QuantWeight) -> str | None:
        """Why `write` cannot take a weight that was allocated for other shards."""
        if self.element != target.element:
            return f"its values are {self.element}, not {target.element}"
        if self.weight.activations != target.activations:
            return f"its activations are {self.weight.activations or 'not quantized'}"
        if (self.order is None) != (target.order is None) or self.inputs > target.inputs:
            return "its inputs are ordered into other groups"
        if self.group % target.group or (target.span > 1 and not self.in_blocks()):
            return "other weights share each of its scales"
        if self.weight.zero_points and target.zeros is None:
            return "it has zero points"
        return None

    def write(self, target: QuantWeight, start: int) -> None:
        """To the target's rows from `start` on. Padding becomes zeros."""
        weight, columns, stop = self.weight, self._columns, start + len(self.rows)
        device, span = target.values.device, target.span
        values = weight.values()[self.rows.start : self.rows.stop].view(torch.uint8)
        down = (self.rows.start + torch.arange(len(values), device=device)) // weight.block[0]
        if self._row_order is not None:
            values, down = values[self._row_order], down[self._row_order]
        narrow = self.element not in _STORAGE
        codes = (nibbles(values) if narrow else values)[:, columns.start : columns.stop]
        across = weight.blocks_of(columns, device)
        if target.order is not None:
            order = self.padded_order(target.order).to(device)
            orders = target.order.view(-1, target.inputs)
            height = len(target) // len(orders)
            orders[start // height : -(-stop // height)] = order
            taken = order[: self.inputs].clamp(min=0)
            codes, across = codes[:, taken], across[taken]
        down, across = down[::span], across[:: target.group]  # padding may take any scale

        if weight.element == "uint8":
            codes = codes ^ 128
        _place(_interleave(codes) if narrow else codes, target.values.view(torch.uint8)[start:stop])
        scales = weight.scales()
        scales = scales.view(torch.uint8) if self.element in _BYTE_SCALES else scales.float()
        _place(scales[down][:, across], target.scales[start // span : -(-stop // span)])
        if target.factors is not None and weight.factor is not None:
            target.factors[start:stop] = weight.factor()
        if target.zeros is None:
            return
        middle = 0 if weight.element == "uint8" else weight.middle
        if weight.zero_points is None:
            target.zeros[start:stop] = middle
        else:
            zeros = weight.zero_points()[down][:, across].short()
            _place(zeros + (middle - weight.middle), target.zeros[start:stop])


def empty_weight(
    shards: Sequence[Shard], members: int | None, dtype: torch.dtype, device: torch.device
) -> QuantWeight:
    """For shards of one kind, one below the other. So many `members` each have their own order."""
    first, rows = shards[0], sum(len(shard.rows) for shard in shards)
    element, inputs = first.element, max(shard.inputs for shard in shards)
    group = math.gcd(*(shard.group for shard in shards))
    whole = all(len(shard.rows) % BLOCK == 0 for shard in shards[:-1])
    blocks = (element, group) == ("e4m3", BLOCK) and whole and all(map(Shard.in_blocks, shards))
    span = BLOCK if blocks else 1
    grid = -(-rows // span), -(-inputs // group)

    def empty(kind: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=kind, device=device)

    if element in _STORAGE:
        values, scales = empty(_STORAGE[element], rows, inputs), empty(torch.float32, *grid)
    else:  # a scale for each small group would weigh too much in 32 bits
        values = empty(torch.int16, rows, inputs // 4)
        scales = empty(torch.uint8 if element in _BYTE_SCALES else dtype, *grid)
    zeros = empty(torch.int8, *grid) if any(each.weight.zero_points for each in shards) else None
    order = None
    if first.order is not None:
        order = empty(torch.int32, members, inputs) if members else empty(torch.int32, inputs)
    factors = empty(torch.float32, rows) if first.weight.factor else None
    activations = first.weight.activations
    return QuantWeight(element, values, group, scales, zeros, order, activations, span, factors)


def same_order(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other if one is None or other is None else one.equal(other)


def _arrange(weight: StoredWeight, columns: range) -> tuple[int, Tensor | None]:
    """The size of a group of columns that share a scale, and on the host the columns' order."""
    size, least = weight.block[1], NVFP4_GROUP if weight.element == "nvfp4" else UNIT
    first, last = columns.start // size, (columns.stop - 1) // size
    group = len(columns) if first == last else math.gcd(size, columns.start)
    if weight.input_blocks is None and group % least == 0 and len(columns) % UNIT == 0:
        return group, None

    # Bring each block's inputs together, and pad them to what may share a scale.
    blocks = weight.blocks_of(columns, torch.device("cpu"))
    counts = blocks.bincount()
    padded = -(-counts // least) * least
    gaps = (padded - counts).cumsum(0) - (padded - counts)
    places = torch.arange(len(blocks)) + gaps.repeat_interleave(counts)
    order = torch.full((-(-int(padded.sum()) // UNIT) * UNIT,), -1, dtype=torch.int32)
    order[places] = blocks.argsort(stable=True).int()
    return math.gcd(*padded.tolist()), order


def _interleave(codes: Tensor) -> Tensor:
    """uint8 [outputs, inputs] of 4-bit codes -> the bytes of int16 [outputs, inputs / 4]."""
    fields = codes.unflatten(1, (-1, 2, 2, UNIT // 4))
    halves: Tensor = fields[:, :, :, 0] | fields[:, :, :, 1] << 4
    return halves.mT.flatten(1)


def _place(block: Tensor, target: Tensor) -> None:
    if block.shape != target.shape:
        target.zero_()
    target[: len(block), : block.shape[1]] = block
