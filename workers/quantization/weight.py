"""A quantized matrix in the one layout that every format is read into, and its dequantization."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from workers.kernels.packed import Rounding

Element: TypeAlias = Literal["e4m3", "e2m1", "int8", "uint8", "uint4"]

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign
_E4M3_MAX = 448.0
_VALUES_AT_ONCE = 1 << 24  # bounds the float32 temporaries


@dataclass(frozen=True)
class QuantizedWeight:
    """weight = (value - zero point) * scale, with a scale and a zero point for each block."""

    element: Element
    values: Tensor  # [outputs, inputs]; 4-bit ones are two to a byte, as `nibbles` reads them
    block: tuple[int, int]  # outputs and inputs; the last block of either may be cut short
    scales: Tensor  # [blocks of outputs, blocks of inputs]
    zero_points: Tensor | None = None  # as the scales
    input_blocks: Tensor | None = None  # [inputs]: each one's block, if they are not in order
    activations: Rounding | None = None  # what the checkpoint was made to round its inputs to

    def blocks_of(self, columns: range) -> Tensor:
        if self.input_blocks is not None:
            return self.input_blocks[columns.start : columns.stop]
        return torch.arange(columns.start, columns.stop, device=self.values.device) // self.block[1]

    def dequantize(self, rows: range, columns: range, out: Tensor) -> None:
        """Write these outputs and inputs, which may begin and end inside a block, to `out`."""
        across, scales = self.blocks_of(columns), self.scales.float()
        step = max(_VALUES_AT_ONCE // self.values.shape[1], 1)
        for at in range(0, len(rows), step):
            run = rows[at : at + step]
            down = torch.arange(run.start, run.stop, device=out.device) // self.block[0]
            values = self._numbers(run)[:, columns.start : columns.stop]
            if self.zero_points is not None:
                values -= self.zero_points[down][:, across]
            out[at : at + step] = values * scales[down][:, across]

    def _numbers(self, rows: range) -> Tensor:
        values = self.values[rows.start : rows.stop]
        if self.element == "e2m1":
            magnitudes = torch.tensor(_E2M1, device=values.device)
            return torch.cat([magnitudes, -magnitudes])[nibbles(values).int()]
        return (nibbles(values) if self.element == "uint4" else values).float()


def to_fp8(matrix: Tensor) -> QuantizedWeight:
    """Each output is scaled by its own peak."""
    low, high = matrix.aminmax(dim=1, keepdim=True)
    scales = (torch.maximum(-low, high).float() / _E4M3_MAX).clamp(min=torch.finfo().tiny)
    values = torch.empty_like(matrix, dtype=torch.float8_e4m3fn)
    step = max(_VALUES_AT_ONCE // matrix.shape[1], 1)
    for at in range(0, len(matrix), step):
        values[at : at + step] = matrix[at : at + step] / scales[at : at + step]
    return QuantizedWeight("e4m3", values, (1, matrix.shape[1]), scales, activations="e4m3")


def nibbles(packed: Tensor) -> Tensor:
    """uint8 [rows, n] -> [rows, 2 * n], each byte's low half first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1)


def from_nibbles(codes: Tensor) -> Tensor:
    """The inverse of `nibbles`."""
    return codes[:, 0::2] | codes[:, 1::2] << 4


def as_bytes(words: Tensor) -> Tensor:
    """int32 [rows, n] -> uint8 [rows, 4 * n], each word's low byte first."""
    return words.flatten().view(torch.uint8).view(len(words), -1)


def unpack(words: Tensor, bits: int) -> Tensor:
    """int32 [rows, n] -> uint8 [rows, n * 32 / bits], each word's low bits first."""
    return nibbles(as_bytes(words)) if bits == 4 else as_bytes(words)
