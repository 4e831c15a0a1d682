"""`awq`, in AutoAWQ's GEMM layout: transposed, with eight outputs shuffled into each word."""

from typing import Any, ClassVar, Literal

from torch import Tensor

from trunkline.workers.weights.checkpoint import FLOATS
from trunkline.workers.weights.quantization.format import (
    Format,
    GroupSize,
    StoredLayer,
    check_rotation,
    words,
)
from trunkline.workers.weights.quantization.weight import StoredWeight, from_nibbles, unpack


class Awq(Format, kw_only=True):
    suffixes: ClassVar[tuple[str, ...]] = (".qweight", ".qzeros", ".scales")

    bits: Literal[4] = 4
    group_size: GroupSize = 128
    zero_point: Any = True  # without, they are stored all the same
    version: Literal["gemm", "GEMM"] | None = None
    format: Literal["gemm", "GEMM"] | None = None  # its name since transformers 5
    rotation: Any = None

    def __post_init__(self) -> None:
        check_rotation(self.rotation)

    def describe(self, layer: StoredLayer) -> StoredWeight:
        block = layer.group(self.group_size)
        groups, width = layer.grid(block)[1], words(layer.outputs, 4)
        values = layer.tensor(".qweight", ["I32"], layer.inputs, width)
        scales = layer.tensor(".scales", FLOATS, groups, layer.outputs)
        zeros = layer.tensor(".qzeros", ["I32"], groups, width)
        return StoredWeight(
            "uint4",
            lambda: from_nibbles(_by_output(values())),
            block,
            lambda: scales().T,
            layer.zero_points(lambda: _by_output(zeros()), 4, symmetric=not self.zero_point),
        )


def _by_output(packed: Tensor) -> Tensor:
    """[rows, outputs / 8] -> [outputs, rows]. A word holds four even outputs, then four odd."""
    return unpack(packed, 4).view(len(packed), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2)
