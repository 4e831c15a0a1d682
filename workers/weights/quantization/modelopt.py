"""`modelopt`, as NVIDIA's Model Optimizer exports it: FP8, NVFP4, or some layers of each."""

from typing import ClassVar, Literal, TypeAlias

from msgspec import Struct

from trunkline.workers.weights.checkpoint import text_name
from trunkline.workers.weights.quantization.format import StoredLayer
from trunkline.workers.weights.quantization.scaled import Fp8, describe_fp8
from trunkline.workers.weights.quantization.weight import StoredWeight

_Algorithm: TypeAlias = Literal[
    "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_BLOCK_SCALES", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4"
]
_IN_BLOCKS = ("FP8_BLOCK_SCALES", "FP8_PB_WO")


class _Scheme(Struct, kw_only=True):
    quant_algo: _Algorithm
    group_size: int | None = None

    def __post_init__(self) -> None:
        _check_group(self.quant_algo, self.group_size)


class ModelOpt(Fp8, kw_only=True):
    suffixes: ClassVar[tuple[str, ...]] = (*Fp8.suffixes, ".weight_scale_2")

    # None: only the KV cache has scales
    quant_algo: _Algorithm | Literal["MIXED_PRECISION"] | None = None
    group_size: int | None = None
    quantized_layers: dict[str, _Scheme] | None = None  # a name may stand for all the layers in it

    def __post_init__(self) -> None:
        _check_group(self.quant_algo, self.group_size)
        listed = self.quantized_layers or {}
        self.quantized_layers = {text_name(name): scheme for name, scheme in listed.items()}

    def describe(self, layer: StoredLayer) -> StoredWeight:
        """The tensors have the last word: a mixture may be declared by its main part alone."""
        algorithm = self._algorithm(layer) or ""
        if layer.has(".weight", "U8") if layer.has(".weight") else algorithm.endswith("NVFP4"):
            return layer.nvfp4(".weight", layer.scalar(".weight_scale_2"))
        usual = (128, 128) if algorithm in _IN_BLOCKS else None
        return describe_fp8(layer, self.weight_block_size or usual)

    def covers(self, layer: StoredLayer) -> bool:
        return self._algorithm(layer) is not None and super().covers(layer)

    def _algorithm(self, layer: StoredLayer) -> str | None:
        if self.quant_algo != "MIXED_PRECISION":
            return self.quant_algo
        name, listed = layer.name, self.quantized_layers or {}
        while name and name not in listed:
            name = name.rpartition(".")[0]
        return listed[name].quant_algo if name else None


def _check_group(algorithm: str | None, size: int | None) -> None:
    if algorithm and algorithm.endswith("NVFP4") and size not in (None, 16):
        raise ValueError(f"NVFP4's group_size must be 16, not {size}")
