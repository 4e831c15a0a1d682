"""`awq`, in AutoAWQ's GEMM layout: transposed, with eight outputs shuffled into each word."""

from typing import Any, ClassVar, Literal

from torch import Tensor

from workers.quantization.format import (
    FLOATS,
    Format,
    GroupSize,
    StoredLayer,
    check_rotation,
    words,
)
from workers.quantization.weight import QuantizedWeight, from_nibbles, unpack


class Awq(Format, kw_only=True):
    """`zero_point` does not matter: a symmetric layer stores zero points too, all of them 8."""

    suffixes: ClassVar[tuple[str, ...]] = (".qweight", ".qzeros", ".scales")

    bits: Literal[4] = 4
    group_size: GroupSize = 128
    version: Literal["gemm", "GEMM"] | None = None
    format: Literal["gemm", "GEMM"] | None = None  # its name since transformers 5
    rotation: Any = None

    def __post_init__(self) -> None:
        check_rotation(self.rotation)

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        block = layer.group(self.group_size)
        groups, width = layer.grid(block)[1], words(layer.outputs, 4)
        values = _by_output(layer.read(".qweight", ["I32"], layer.inputs, width))
        return QuantizedWeight(
            "uint4",
            from_nibbles(values),
            block,
            layer.read(".scales", FLOATS, groups, layer.outputs).T,
            _by_output(layer.read(".qzeros", ["I32"], groups, width)),
        )


def _by_output(packed: Tensor) -> Tensor:
    """[rows, outputs / 8] -> [outputs, rows]. A word holds four even outputs, then four odd."""
    return unpack(packed, 4).view(len(packed), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2)
