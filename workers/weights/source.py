"""What parameters are allocated for and filled from: tensors, and the format that they are in."""

from collections.abc import Container, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from trunkline.workers.weights.checkpoint import FLOATS, Listing, Part
from trunkline.workers.weights.quantization.format import Format, StoredLayer
from trunkline.workers.weights.quantization.packing import Shard
from trunkline.workers.weights.quantization.weight import StoredWeight

# Activations are scaled by each token's own peak, so nothing needs their calibrated scales.
_ACTIVATIONS = tuple(
    f".{tensor}_{parameter}"
    for tensor in ("input", "output", "activation", "q", "k", "v", "kv", "prob")
    for parameter in ("scale", "global_scale", "zero_point")
)
_COMPARED_VALUES = 1 << 22  # at once


class Source:
    """A part's name is that of a plain tensor, even where others are stored in its place."""

    def __init__(self, stored: Listing, stored_as: Format | None, *, converts: bool) -> None:
        """`converts` is whether a plain checkpoint is to be held in FP8."""
        self.stored = stored
        self.converts = converts
        self.quantized = converts or stored_as is not None
        self._format = stored_as
        self._suffixes = stored_as.suffixes if stored_as else ()
        self._shards: dict[Part, Shard | None] = {}
        self._compared: dict[tuple[Part, Part], bool] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.stored.tensors or self._has_scales(name)

    def check(self, part: Part) -> None:
        """Raises StartupError unless the part is stored as the config says."""
        if not part.rows and self._has_scales(part.name):
            return  # the rank that holds it looks closer
        if self.shard(part) is None:
            self.stored.check(part.name, FLOATS, part.stored_shape)

    def shard(self, part: Part) -> Shard | None:
        """None if the part is stored as plain numbers."""
        if self._format is None or len(part.shape) == 1:
            return None
        if part not in self._shards:
            weight = self._describe(self._format, part)
            cut = part.rows, part.inputs, part.row_order
            self._shards[part] = Shard(weight, *cut) if weight else None
        return self._shards[part]

    def read(self, parts: Sequence[Part], targets: Sequence[Tensor]) -> None:
        """Each checked part into its target, as plain numbers."""
        plain = {}
        for part, target in zip(parts, targets, strict=True):
            if part.rows and (shard := self.shard(part)):
                shard.weight.dequantize(part.rows, part.inputs, target)
            elif part.rows:
                plain[part] = target
        self.stored.read([*plain], [*plain.values()])
        for part, target in zip(parts, targets, strict=True):
            if part.row_order is not None:
                target.copy_(target[part.row_order])

    def equal(self, one: Part, other: Part, like: Tensor) -> bool:
        """Of two checked parts of one size, in that tensor's type. Yes, if they cannot be read."""
        if self.stored.readable and (one, other) not in self._compared:
            step = max(_COMPARED_VALUES // len(one.inputs), 1)
            runs = (one.rows[at : at + step] for at in range(0, len(one.rows), step))
            self._compared[one, other] = all(self._equal_in(one, other, run, like) for run in runs)
        return self._compared.get((one, other), True)

    def part_name(self, tensor: str, known: Container[str]) -> str | None:
        """The known name of the part that this stored tensor is, or belongs to."""
        layers = [tensor.removesuffix(each) for each in self._suffixes if tensor.endswith(each)]
        names = tensor, *layers, *(f"{layer}.weight" for layer in layers)
        return next((name for name in names if name in known), None)

    def is_idle(self, tensor: str) -> bool:
        """Whether quantization tools store this tensor although it changes no result."""
        layer, _, kind = tensor.rpartition(".")
        if kind == "bias" and self._has_scales(layer) and tensor in self.stored.tensors:
            # AutoGPTQ long gave a bias of zeros to layers that have none.
            self.stored.check(tensor, FLOATS, self.stored.tensors[tensor].shape)
            return not (self.stored.readable and self.stored.read_stored(tensor).any())
        return self.quantized and tensor.endswith(_ACTIVATIONS)

    def _describe(self, stored_as: Format, part: Part) -> StoredWeight | None:
        if not self._has_scales(part.name):
            return None
        return stored_as.describe(StoredLayer(self.stored, part))

    def _has_scales(self, name: str) -> bool:
        """Or any other tensor that stands beside a quantized matrix, or in its place."""
        layer = name.removesuffix(".weight")
        return any(layer + suffix in self.stored.tensors for suffix in self._suffixes)

    def _equal_in(self, one: Part, other: Part, rows: range, like: Tensor) -> bool:
        blocks = [like.new_empty(len(rows), len(one.inputs)) for _ in range(2)]
        self.read([replace(part, rows=rows) for part in (one, other)], blocks)
        return torch.equal(*blocks)
