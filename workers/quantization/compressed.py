"""`compressed-tensors`, as llm-compressor writes it. Each group of layers has its own scheme."""

import re
from typing import Any, ClassVar, Literal

import torch
from msgspec import Struct, field
from torch import Tensor
from torch.nn.functional import pad

from shared.child import StartupError
from workers.kernels.packed import Rounding
from workers.quantization.format import (
    FLOATS,
    Bits,
    Format,
    GroupSize,
    Size,
    StoredLayer,
    check_pattern,
    words,
)
from workers.quantization.weight import Element, QuantizedWeight, as_bytes, from_nibbles, unpack

_STORAGES = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")


class _Scheme(Struct, kw_only=True):
    num_bits: Bits = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"]
    group_size: GroupSize | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None

    def __post_init__(self) -> None:
        if self.type == "float" and (self.num_bits != 8 or not self.symmetric):
            raise ValueError("float weights must be symmetric and have 8 bits")
        if self.strategy == "block" and self.block_structure is None:
            raise ValueError("the block strategy needs a block_structure")

    def block(self, layer: StoredLayer) -> tuple[int, int]:
        if self.strategy == "tensor":
            return layer.outputs, layer.inputs
        return self.block_structure or layer.group(self.group_size or -1)


class _Activations(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True

    @property
    def rounding(self) -> Rounding | None:
        """Any other kind is left unrounded, which can only be closer to the original model."""
        if self.num_bits != 8 or not self.symmetric:
            return None
        return "e4m3" if self.type == "float" else "int8"


class _Group(Struct):
    targets: list[str]  # layers' names, patterns after "re:", or classes
    weights: _Scheme | None = None
    input_activations: _Activations | None = None
    format: str | None = None


class CompressedTensors(Format, kw_only=True):
    suffixes: ClassVar[tuple[str, ...]] = (
        ".weight_packed",
        ".weight_scale",
        ".weight_zero_point",
        ".weight_g_idx",
        ".weight_shape",
    )

    format: str
    config_groups: dict[str, _Group] = field(default_factory=dict)
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        for group in self.config_groups.values():
            if group.weights and (storage := group.format or self.format) not in _STORAGES:
                raise ValueError(f"the format is {storage}, not one of {', '.join(_STORAGES)}")
            for target in group.targets:
                if target.startswith("re:"):
                    check_pattern(target.removeprefix("re:"))
        if (sparsity := (self.sparsity_config or {}).get("format", "dense")) != "dense":
            raise ValueError(f"its sparsity_config stores weights as {sparsity}")
        if self.transform_config:
            raise ValueError("it has a transform_config")

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        scheme, inputs = self._schemes(layer.name)
        block, bits = scheme.block(layer), scheme.num_bits
        scales = layer.read_grid(".weight_scale", FLOATS, block)
        zeros = None if scheme.symmetric else _zero_points(layer, bits, block)
        reordered = scheme.actorder in ("group", "dynamic", True)
        order = layer.read_input_blocks(".weight_g_idx", block, required=reordered)

        element: Element
        if scheme.type == "float":
            element = "e4m3"
            values = layer.read(".weight", ["F8_E4M3"], layer.outputs, layer.inputs)
        elif layer.has(".weight"):
            element = "int8"
            values = layer.read(".weight", ["I8"], layer.outputs, layer.inputs)
            if bits == 4 and values.min() >= -8 and values.max() < 8:  # stored one to a byte
                codes = pad(values + _middle(4), (0, layer.inputs % 2)).view(torch.uint8)
                element, values = "uint4", from_nibbles(codes)
        else:
            element = "uint4" if bits == 4 else "uint8"
            width = words(layer.inputs, bits)
            values = as_bytes(layer.read(".weight_packed", ["I32"], layer.outputs, width))
        if element in ("uint4", "uint8"):
            zeros = _middle(bits) + (torch.zeros_like(scales) if zeros is None else zeros).short()
        rounding = inputs.rounding if inputs else None
        return QuantizedWeight(element, values, block, scales, zeros, order, rounding)

    def _schemes(self, name: str) -> tuple[_Scheme, _Activations | None]:
        """A layer's own name counts before a pattern, and a pattern before its class."""
        schemes = {
            target: (group.weights, group.input_activations)
            for group in self.config_groups.values()
            if group.weights
            for target in group.targets
        }
        patterns = [
            each for each in sorted(schemes) if each.startswith("re:") and re.match(each[3:], name)
        ]
        kind = "Embedding" if name.endswith("embed_tokens") else "Linear"
        for target in (name, *patterns, kind):
            if scheme := schemes.get(target):
                return scheme
        raise StartupError(
            f"{name} is quantized, but is no target of the config_groups in config.json. Are they "
            "from the same model?"
        )


def _zero_points(layer: StoredLayer, bits: int, block: tuple[int, int]) -> Tensor:
    suffix = ".weight_zero_point"
    if not layer.has(suffix, "I32"):
        return layer.read_grid(suffix, ["I8"], block)
    rows, columns = layer.grid(block)
    packed = layer.read(suffix, ["I32"], words(rows, bits), columns)
    return unpack(packed.T, bits).T[:rows].short() - _middle(bits)


def _middle(bits: int) -> int:
    """What packing adds to a signed value."""
    return 1 << (bits - 1)
