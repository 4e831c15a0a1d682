"""`blockwise_int8` and `w8a8_int8`, as Meituan ships DeepSeek: `fp8`'s layout, in INT8."""

from typing import ClassVar

from workers.quantization.format import FLOATS, Format, Size, StoredLayer
from workers.quantization.weight import QuantizedWeight


class Int8(Format, kw_only=True):
    suffixes: ClassVar[tuple[str, ...]] = (".weight_scale", ".weight_scale_inv")

    weight_block_size: tuple[Size, Size] | None = None  # None: a scale for each output

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        suffix = next(each for each in self.suffixes if layer.has(each))
        block = self.weight_block_size or (1, layer.inputs)
        values = layer.read(".weight", ["I8"], layer.outputs, layer.inputs)
        scales = layer.read_grid(suffix, FLOATS, block)
        return QuantizedWeight("int8", values, block, scales, activations="int8")
