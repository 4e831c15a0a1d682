"""A quantized matrix in the one layout that every format is read into, and its dequantization."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from trunkline.workers.kernels.quant_weight import MIDDLE, ActivationType

Element: TypeAlias = Literal["e4m3", "e2m1", "nvfp4", "int8", "uint8", "uint4"]
Read: TypeAlias = Callable[[], Tensor]  # reads a tensor onto the device

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign
_E4M3_MAX = 448.0
_VALUES_AT_ONCE = 1 << 24  # bounds the float32 temporaries


@dataclass(frozen=True)
class StoredWeight:
    """weight = (value - zero point) * scale, with a scale and a zero point for each block."""

    element: Element
    values: Read  # [outputs, inputs]; 4-bit ones are two to a byte, as `nibbles` reads them
    block: tuple[int, int]  # outputs and inputs; the last block of either may be cut short
    scales: Read  # [blocks of outputs, blocks of inputs]
    zero_points: Read | None = None  # as the scales. None: all are `middle`
    input_blocks: Tensor | None = None  # [inputs] on the host: each one's block, under act-order
    activations: ActivationType | None = None  # what the checkpoint's inputs are quantized to
    factor: Read | None = None  # one float32 that multiplies all of NVFP4's scales

    @property
    def middle(self) -> int:
        return {"uint4": MIDDLE, "uint8": 128}.get(self.element, 0)

    def blocks_of(self, columns: range, device: torch.device) -> Tensor:
        if self.input_blocks is not None:
            return self.input_blocks[columns.start : columns.stop].to(device)
        return torch.arange(columns.start, columns.stop, device=device) // self.block[1]

    def dequantize(self, rows: range, columns: range, out: Tensor) -> None:
        """Write these outputs and inputs, which may begin and end inside a block, to `out`."""
        values, scales = self.values()[rows.start : rows.stop], self.scales().float()
        scales = scales * self.factor() if self.factor else scales
        zeros = self.zero_points() if self.zero_points else None
        across, step = self.blocks_of(columns, out.device), _rows_at_once(values)
        for at in range(0, len(values), step):
            numbers = self._numbers(values[at : at + step])[:, columns.start : columns.stop]
            down = rows[at] + torch.arange(len(numbers), device=out.device)
            down //= self.block[0]
            numbers -= self.middle if zeros is None else zeros[down][:, across]
            out[at : at + len(numbers)] = numbers * scales[down][:, across]
        out[len(values) :] = 0

    def _numbers(self, values: Tensor) -> Tensor:
        if self.element in ("e2m1", "nvfp4"):
            magnitudes = torch.tensor(_E2M1, device=values.device)
            return torch.cat([magnitudes, -magnitudes])[nibbles(values).int()]
        return (nibbles(values) if self.element == "uint4" else values).float()


def to_fp8(matrix: Tensor) -> StoredWeight:
    """Each output is scaled by its own peak."""
    low, high = matrix.aminmax(dim=1, keepdim=True)
    scales = (torch.maximum(-low, high).float() / _E4M3_MAX).clamp(min=torch.finfo().tiny)
    values, step = torch.empty_like(matrix, dtype=torch.float8_e4m3fn), _rows_at_once(matrix)
    for at in range(0, len(matrix), step):
        values[at : at + step] = matrix[at : at + step] / scales[at : at + step]
    block = 1, matrix.shape[1]
    return StoredWeight("e4m3", lambda: values, block, lambda: scales, activations="e4m3")


def _rows_at_once(matrix: Tensor) -> int:
    return max(_VALUES_AT_ONCE // matrix.shape[1], 1)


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
