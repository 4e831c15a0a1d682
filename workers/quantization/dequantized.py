"""Reads a quantized checkpoint as if it held plain matrices: the CPU's way, and the reference."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from workers.layers.weights import Part, Weights
from workers.quantization.format import FLOATS, Format, StoredLayer

# Activations and the KV cache stay in floating point, so nothing reads their scales.
_ACTIVATIONS = tuple(
    f".{tensor}_{parameter}"
    for tensor in ("input", "output", "activation", "q", "k", "v", "kv", "prob")
    for parameter in ("scale", "zero_point")
)


class Dequantized:
    """Each part has its own scales, so a fused projection loses nothing, and may mix formats."""

    def __init__(self, weights: Weights, stored_as: Format) -> None:
        self.dtype = weights.dtype
        self.device = weights.device
        self._weights = weights
        self._format = stored_as

    def __contains__(self, name: str) -> bool:
        return name in self._weights or bool(self._companions(name))

    def unread(self) -> list[str]:
        return [name for name in self._weights.unread() if not self._is_idle(name)]

    def read(self, parts: Sequence[Part], dtype: torch.dtype | None = None) -> Tensor:
        if not any(self._companions(part.name) for part in parts):
            return self._weights.read(parts, dtype)
        heights = [len(part.rows) for part in parts]
        stacked = torch.zeros(sum(heights), len(_columns(parts[0])), dtype=dtype or self.dtype)
        for part, target in zip(parts, stacked.split_with_sizes(heights), strict=True):
            if companions := self._companions(part.name):
                self._dequantize(part, target)
                self._weights.count_as_read([part.name, *companions])
            elif len(plain := self._weights.read([part], dtype)):
                target.copy_(plain)
        return stacked

    def _companions(self, name: str) -> list[str]:
        """The tensors that stand beside a quantized matrix, or in its place."""
        names = (name.removesuffix(".weight") + suffix for suffix in self._format.suffixes)
        return [each for each in names if each in self._weights]

    def _dequantize(self, part: Part, target: Tensor) -> None:
        """Reads only those matrices of a stack that hold some of the part's rows."""
        *stack, outputs, inputs = part.shape
        name, count, first = part.name.removesuffix(".weight"), math.prod(stack), part.rows.start
        for index in range(first // outputs, min(math.ceil(part.rows.stop / outputs), count)):
            top = index * outputs
            rows = range(max(first - top, 0), min(part.rows.stop - top, outputs))
            place = (index, count) if stack else None
            weight = self._format.read(StoredLayer(self._weights, name, outputs, inputs, place))
            at = top + rows.start - first
            weight.dequantize(rows, _columns(part), target[at : at + len(rows)])

    def _is_idle(self, name: str) -> bool:
        layer, _, tensor = name.rpartition(".")
        if tensor == "bias" and self._companions(layer):
            # AutoGPTQ long gave a bias of zeros to layers that have none.
            shape = self._weights.stored(name).shape
            return not self._weights.read_stored(name, FLOATS, shape).any()
        return name.endswith(_ACTIVATIONS)


def _columns(part: Part) -> range:
    return range(part.shape[-1]) if part.columns is None else part.columns
