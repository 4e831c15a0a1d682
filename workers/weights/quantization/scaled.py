"""The formats that store values as the kernels' rows, beside a grid of scales."""

import math
from typing import ClassVar, Literal

import torch

from trunkline.workers.weights.checkpoint import FLOATS
from trunkline.workers.weights.quantization.format import Format, Size, StoredLayer
from trunkline.workers.weights.quantization.weight import Read, StoredWeight

_SCALES = (".weight_scale", ".weight_scale_inv")  # despite its name, the second multiplies too
_STACK_SCALES = "_scale_inv"  # of experts that transformers has saved as one tensor


class Fp8(Format, kw_only=True):
    """`fp8`: E4M3 values, with a scale for the tensor, for each output or for each block."""

    suffixes: ClassVar[tuple[str, ...]] = (*_SCALES, _STACK_SCALES)

    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    expert_dtype: Literal["fp8"] | None = None
    weight_block_size: tuple[Size, Size] | None = None

    def describe(self, layer: StoredLayer) -> StoredWeight:
        return describe_fp8(layer, self.weight_block_size)


class W4afp8(Fp8, kw_only=True):
    """`w4afp8`, as TensorRT-LLM writes it: 4-bit experts in groups, and the rest in FP8 blocks."""

    group_size: Size = 128
    weight_block_size: tuple[Size, Size] | None = (128, 128)

    def describe(self, layer: StoredLayer) -> StoredWeight:
        if not (layer.has(".weight", "I8") if layer.has(".weight") else ".experts." in layer.name):
            return super().describe(layer)
        block = layer.group(self.group_size)
        signed = layer.tensor(".weight", ["I8"], layer.outputs, layer.inputs // 2)
        return StoredWeight(
            "uint4",
            lambda: signed().view(torch.uint8) ^ 0x88,  # two's complement, plus 8
            block,
            layer.grid_tensor(".weight_scale_inv", FLOATS, block),
            activations="e4m3",
        )


class Int8(Format, kw_only=True):
    """`blockwise_int8` and `w8a8_int8`, as Meituan ships DeepSeek: `fp8`'s layout, in INT8."""

    suffixes: ClassVar[tuple[str, ...]] = _SCALES

    weight_block_size: tuple[Size, Size] | None = None  # None: a scale for each output

    def describe(self, layer: StoredLayer) -> StoredWeight:
        block = self.weight_block_size or (1, layer.inputs)
        values = layer.tensor(".weight", ["I8"], layer.outputs, layer.inputs)
        scales = layer.grid_tensor(_scales_of(layer), FLOATS, block)
        return StoredWeight("int8", values, block, scales, activations="int8")


class Mxfp4(Format, kw_only=True):
    """`mxfp4`, as gpt-oss stores its experts: E2M1 values, and a power of two for every 32."""

    suffixes: ClassVar[tuple[str, ...]] = ("_blocks", "_scales")

    def describe(self, layer: StoredLayer) -> StoredWeight:
        block = layer.group(32)
        values = layer.tensor("_blocks", ["U8"], *layer.grid(block), block[1] // 2)
        scales = layer.tensor("_scales", ["U8"], *layer.grid(block))
        return StoredWeight(
            "e2m1", lambda: values().flatten(1), block, lambda: scales().view(torch.float8_e8m0fnu)
        )

    def covers(self, layer: StoredLayer) -> bool:
        return not layer.linear


def describe_fp8(layer: StoredLayer, block: tuple[int, int] | None) -> StoredWeight:
    """Without a block, the scales' own shape says what they are for."""
    weight, suffix = (".weight", _scales_of(layer)) if layer.linear else ("", _STACK_SCALES)
    per_tensor = layer.has(suffix) and math.prod(layer.shape(suffix)) == 1
    block = block or (layer.outputs if per_tensor else 1, layer.inputs)
    if layer.transposed:  # as Qwen3-VL's experts are, with their scales
        columns = layer.tensor(weight, ["F8_E4M3"], layer.inputs, layer.outputs)
        grid = layer.tensor(suffix, FLOATS, *layer.grid(block)[::-1])
        values, scales = _transposed(columns), _transposed(grid)
    else:
        values = layer.tensor(weight, ["F8_E4M3"], layer.outputs, layer.inputs)
        scales = layer.grid_tensor(suffix, [*FLOATS, "F8_E8M0"], block)
    return StoredWeight("e4m3", values, block, scales, activations="e4m3")


def _transposed(read: Read) -> Read:
    return lambda: read().T.contiguous()


def _scales_of(layer: StoredLayer) -> str:
    return _SCALES[0] if layer.has(_SCALES[0]) else _SCALES[1]
