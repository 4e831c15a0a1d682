"""A quantized matrix in the one layout that every format is read into, and its dequantization."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

Element: TypeAlias = Literal["e4m3", "e2m1", "int8", "uint8", "uint4"]

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign
_VALUES_AT_ONCE = 1 << 20  # bounds the float32 temporaries


@dataclass(frozen=True)
class QuantizedWeight:
    """weight = (value - zero point) * scale, with a scale and a zero point for each block."""

    element: Element
    values: Tensor  # [outputs, inputs]; 4-bit ones are two to a byte, as `nibbles` reads them
    block: tuple[int, int]  # outputs and inputs; the last block of either may be cut short
    scales: Tensor  # [blocks of outputs, blocks of inputs]
    zero_points: Tensor | None = None  # as the scales
    input_blocks: Tensor | None = None  # [inputs]: each one's block, if they are not in order

    def dequantize(self, rows: range, columns: range, out: Tensor) -> None:
        """Write these outputs and inputs, which may begin and end inside a block, to `out`."""
        inputs = torch.arange(columns.start, columns.stop)
        across = inputs // self.block[1] if self.input_blocks is None else self.input_blocks[inputs]
        scales = self.scales.float()
        step = max(_VALUES_AT_ONCE // self.values.shape[1], 1)
        for at in range(0, len(rows), step):
            run = rows[at : at + step]
            down = torch.arange(run.start, run.stop) // self.block[0]
            values = self._numbers(run)[:, columns.start : columns.stop]
            if self.zero_points is not None:
                values -= self.zero_points[down][:, across]
            out[at : at + step] = values * scales[down][:, across]

    def _numbers(self, rows: range) -> Tensor:
        values = self.values[rows.start : rows.stop]
        if self.element == "e2m1":
            magnitudes = torch.tensor(_E2M1)
            return torch.cat([magnitudes, -magnitudes])[nibbles(values).int()]
        return (nibbles(values) if self.element == "uint4" else values).float()


def nibbles(packed: Tensor) -> Tensor:
    """uint8 [rows, n] -> [rows, 2 * n], each byte's low half first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1)


def as_bytes(words: Tensor) -> Tensor:
    """int32 [rows, n] -> uint8 [rows, 4 * n], each word's low byte first."""
    return words.flatten().view(torch.uint8).view(len(words), -1)


def unpack(words: Tensor, bits: int) -> Tensor:
    """int32 [rows, n] -> uint8 [rows, n * 32 / bits], each word's low bits first."""
    return nibbles(as_bytes(words)) if bits == 4 else as_bytes(words)
