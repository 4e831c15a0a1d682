"""`mxfp4`, as gpt-oss stores its experts: E2M1 values, and a power of two for every 32 inputs."""

from typing import ClassVar

import torch

from workers.quantization.format import Format, StoredLayer
from workers.quantization.weight import QuantizedWeight

_BLOCK = (1, 32)


class Mxfp4(Format, kw_only=True):
    suffixes: ClassVar[tuple[str, ...]] = ("_blocks", "_scales")

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        grid = layer.grid(_BLOCK)
        values = layer.read("_blocks", ["U8"], *grid, _BLOCK[1] // 2).flatten(1)
        scales = layer.read("_scales", ["U8"], *grid).view(torch.float8_e8m0fnu)
        return QuantizedWeight("e2m1", values, _BLOCK, scales)
