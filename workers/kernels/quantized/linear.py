"""Chooses the kernel for a quantized weight, by its scheme and the step's size."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn import functional

from trunkline.workers.device.traits import Traits
from trunkline.workers.kernels.interface import Kernels
from trunkline.workers.kernels.quant_weight import (
    BLOCK,
    ActivationType,
    QuantActivation,
    QuantWeight,
)
from trunkline.workers.kernels.quantized import specialized
from trunkline.workers.kernels.quantized.activations import quantize_rows
from trunkline.workers.kernels.quantized.matvec import MOST_INPUTS, matvec
from trunkline.workers.kernels.quantized.product import Tiling, expand, gather, product


class _Choice(NamedTuple):
    most_tokens: int
    tiling: Tiling
    programs: int  # for each multiprocessor, that splitting the inputs may come to


# Chosen by timing Llama-3.1-8B's layers on an H100. Beyond the last, a library is faster.
_UNPACKING = (
    _Choice(16, Tiling(16, 64, 256, 1, 4, 3), 4),
    _Choice(32, Tiling(32, 128, 256, 1, 8, 3), 2),
    _Choice(64, Tiling(64, 128, 128, 1, 4, 4), 2),
    _Choice(128, Tiling(128, 256, 128, 1, 8, 3), 1),
    _Choice(192, Tiling(64, 128, 128, 1, 4, 4), 2),
    _Choice(256, Tiling(256, 128, 128, 1, 8, 3), 1),
    _Choice(384, Tiling(128, 256, 128, 1, 8, 3), 1),
    _Choice(512, Tiling(256, 128, 128, 1, 8, 3), 1),
)
_W8A8 = (
    _Choice(16, Tiling(16, 64, 256, 1, 4, 4), 2),
    _Choice(32, Tiling(32, 64, 256, 1, 4, 4), 2),
    _Choice(64, Tiling(64, 64, 256, 1, 4, 3), 2),
)
_W8A8_GROUPS = (
    _Choice(16, Tiling(16, 64, BLOCK, 1, 4, 4), 4),
    _Choice(32, Tiling(32, 64, BLOCK, 1, 4, 4), 2),
    _Choice(64, Tiling(64, 128, BLOCK, 1, 4, 4), 1),
)
_W8A8_LARGE = Tiling(64, 128, 128, 1, 4, 4)  # for shapes that no library takes
_SPECIALIZED = Tiling(specialized.TOKENS, specialized.ROWS, specialized.INPUTS, 1, 0, 0, True)
_SPECIALIZED_TOKENS = range(65, 4097)  # beyond, expanding the weight costs next to nothing
_TORCH_TOKENS = 192  # from here on its FP8 product is faster than sgl-kernel's
_LEAST_SPLIT = 512  # inputs


class CudaQuantKernels:
    def __init__(
        self, plain: Kernels, gpu: Traits, *, sgl: bool = False, tiled_for: int = 0
    ) -> None:
        """`sgl`: whether sgl-kernel is loaded. `tiled_for`: treat all steps as of this size."""
        self._plain = plain
        self._gpu = gpu
        self._capability = gpu.capability
        self._sgl = sgl
        self._tiled_for = tiled_for

    def check(self, weight: QuantWeight) -> None:
        needed = (8, 9) if weight.element == "e4m3" else (8, 0)
        if self._capability < needed:
            raise ValueError(
                f"{weight.element} weights need a GPU of compute capability "
                f"{needed[0]}.{needed[1]}, and this one has {self._capability[0]}."
                f"{self._capability[1]}"
            )

    def quantizes_input(self, weight: QuantWeight, tokens: int, *, experts: bool) -> bool:
        """8-bit products need both sides alike, and one scale for each step of their loop."""
        return (
            ((self._tiled_for or tokens) > 1 or experts)
            and weight.activations == weight.element
            and weight.zeros is None
            and weight.order is None
            and weight.group in (32, 64, BLOCK, weight.inputs)
        )

    def add_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, reader: QuantWeight
    ) -> QuantActivation:
        return quantize_rows(x, _kind(reader), reader.group, add_norm=(residual, weight, eps))

    def gate(self, x: Tensor, reader: QuantWeight) -> QuantActivation:
        return quantize_rows(x, _kind(reader), reader.group, gated=True)

    def linear(
        self, x: Tensor | QuantActivation, weight: QuantWeight, bias: Tensor | None, *, gated: bool
    ) -> Tensor:
        if isinstance(x, Tensor) and self.quantizes_input(weight, len(x), experts=False):
            x = quantize_rows(x, _kind(weight), weight.group)
        if isinstance(x, QuantActivation):
            return self._in_8_bits(x, weight, bias, gated)
        if weight.order is not None:
            x = gather(x, weight.order)
        if (self._tiled_for or len(x)) == 1 and weight.inputs <= MOST_INPUTS:
            return matvec(x, weight, bias, gated)
        if tiling := self._specialized(weight, len(x)) or self._tiling(_UNPACKING, weight, len(x)):
            return product(x, weight, bias, gated, tiling)
        out = functional.linear(x, expand(weight, x.dtype), bias)
        return self._plain.gate(out) if gated else out

    def _in_8_bits(
        self, x: QuantActivation, weight: QuantWeight, bias: Tensor | None, gated: bool
    ) -> Tensor:
        grouped = weight.group < weight.inputs
        tiling = self._tiling(_W8A8_GROUPS if grouped else _W8A8, weight, len(x.values))
        if tiling is None and (out := self._by_library(x, weight, bias)) is not None:
            return self._plain.gate(out) if gated else out
        tiling = tiling or _W8A8_LARGE._replace(stages=self._gpu.stages(_W8A8_LARGE.stages))
        if grouped:
            tiling = tiling._replace(inputs=weight.group)
        return product(x, weight, bias, gated, tiling)

    def _by_library(
        self, x: QuantActivation, weight: QuantWeight, bias: Tensor | None
    ) -> Tensor | None:
        operators, operands = torch.ops.sgl_kernel, (x.values, weight.values.T, x.scales)
        out: Tensor | None = None
        if weight.group == weight.inputs and weight.span == 1 and len(weight) % 16 == 0:
            large = self._gpu.hopper and (len(x.values) >= _TORCH_TOKENS or not self._sgl)
            if weight.element == "e4m3" and large and x.dtype == torch.bfloat16:
                scales = x.scales.view(-1, 1), weight.scales.view(1, -1)
                out = torch._scaled_mm(
                    x.values, weight.values.T, *scales, bias, None, x.dtype, use_fast_accum=True
                )
            elif self._sgl and weight.element == "e4m3":
                out = operators.fp8_scaled_mm.default(*operands, weight.scales, x.dtype, bias)
            elif self._sgl and self._capability <= (9, 0):
                out = operators.int8_scaled_mm.default(*operands, weight.scales, x.dtype, bias)
        whole_blocks = weight.span == BLOCK and len(weight) % BLOCK == weight.inputs % BLOCK == 0
        if whole_blocks and self._sgl and self._gpu.hopper:
            out = operators.fp8_blockwise_scaled_mm.default(*operands, weight.scales.T, x.dtype)
            if out is not None and bias is not None:
                out += bias
        return out

    def _specialized(self, weight: QuantWeight, tokens: int) -> Tiling | None:
        tokens, four_bits = self._tiled_for or tokens, weight.values.dtype == torch.int16
        if not (self._gpu.hopper and four_bits and tokens in _SPECIALIZED_TOKENS):
            return None
        splits = specialized.best_splits(weight, tokens, self._gpu.multiprocessors)
        return _SPECIALIZED._replace(splits=splits)

    def _tiling(
        self, choices: tuple[_Choice, ...], weight: QuantWeight, tokens: int
    ) -> Tiling | None:
        tokens = self._tiled_for or tokens
        choice = next((choice for choice in choices if tokens <= choice.most_tokens), None)
        if choice is None:
            return None
        tiling = choice.tiling
        # Other GPUs have as little as 99 KB of shared memory. On Hopper only 8-bit weights come to
        # the largest tiles, and they take more of it than 4.
        if not self._gpu.hopper or tiling.tokens > 128:
            tiling = tiling._replace(inputs=tiling.inputs // 2, stages=self._gpu.stages(3))
        if self._gpu.rocm:  # where the whole tile of sums passes through shared memory
            tiling = tiling._replace(tokens=min(tiling.tokens, 128), rows=min(tiling.rows, 128))
        tiles = triton.cdiv(len(weight), tiling.rows) * triton.cdiv(tokens, tiling.tokens)
        wanted = choice.programs * self._gpu.multiprocessors // tiles  # one more would start a wave
        return tiling._replace(splits=max(min(wanted, weight.inputs // _LEAST_SPLIT), 1))


def _kind(weight: QuantWeight) -> ActivationType:
    assert weight.activations is not None
    return weight.activations
