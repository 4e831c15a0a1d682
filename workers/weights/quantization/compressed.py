"""`compressed-tensors`, as llm-compressor writes it. Each group of layers has its own scheme."""

from functools import partial
from typing import Any, ClassVar, Literal

import torch
from msgspec import Struct, field
from torch import Tensor
from torch.nn.functional import pad

from trunkline.shared.child import StartupError
from trunkline.workers.kernels.quant_weight import ActivationType
from trunkline.workers.weights.checkpoint import FLOATS, text_name
from trunkline.workers.weights.quantization.format import (
    Bits,
    Format,
    GroupSize,
    Size,
    StoredLayer,
    check_pattern,
    middle,
    words,
)
from trunkline.workers.weights.quantization.weight import (
    Element,
    Read,
    StoredWeight,
    as_bytes,
    from_nibbles,
    unpack,
)

_STORAGES = (
    "float-quantized",
    "int-quantized",
    "mixed-precision",  # each group's follows from its scheme
    "mxfp4-pack-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "pack-quantized",
)
_FP4 = (("tensor_group", 16), ("group", 32))  # the strategies and groups of NVFP4 and MXFP4


class _Scheme(Struct, kw_only=True):
    num_bits: Bits = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"]
    group_size: GroupSize | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None

    def __post_init__(self) -> None:
        if self.type == "float" and not self.symmetric:
            raise ValueError("float weights must be symmetric")
        if self.fp4 and ((self.strategy, self.group_size) not in _FP4 or self.reordered):
            raise ValueError("float weights of 4 bits must be NVFP4 or MXFP4, without act-order")
        if self.strategy == "tensor_group" and not self.fp4:
            raise ValueError("the tensor_group strategy is read only as NVFP4")
        if self.strategy == "block" and self.block_structure is None:
            raise ValueError("the block strategy needs a block_structure")

    @property
    def fp4(self) -> bool:
        return (self.type, self.num_bits) == ("float", 4)

    @property
    def reordered(self) -> bool:
        return self.actorder in ("group", "dynamic", True)

    def block(self, layer: StoredLayer) -> tuple[int, int]:
        if self.strategy == "tensor":
            return layer.outputs, layer.inputs
        return self.block_structure or layer.group(self.group_size or -1)


class _Activations(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True

    @property
    def kind(self) -> ActivationType | None:
        """Any other kind keeps its 16 bits, which can only be closer to the original model."""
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
        ".weight_global_scale",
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

    def describe(self, layer: StoredLayer) -> StoredWeight:
        schemes = self._schemes(layer)
        if schemes is None:
            raise StartupError(
                f"{layer.name} is quantized, but is no target of the config_groups in config.json. "
                "Are they from the same model?"
            )
        scheme, inputs = schemes
        if scheme.fp4:
            return _fp4(layer, scheme)
        block, bits = scheme.block(layer), scheme.num_bits
        scales = layer.grid_tensor(".weight_scale", FLOATS, block)
        element, values = _values(layer, scheme)
        offset = 0 if element == "int8" else middle(bits)
        zeros = None if scheme.symmetric else _zero_points(layer, bits, block, offset)
        order = layer.input_blocks(".weight_g_idx", block, required=scheme.reordered)
        activations = inputs.kind if inputs else None
        return StoredWeight(element, values, block, scales, zeros, order, activations)

    def covers(self, layer: StoredLayer) -> bool:
        return layer.linear and self._schemes(layer) is not None

    def _schemes(self, layer: StoredLayer) -> tuple[_Scheme, _Activations | None] | None:
        """A layer's own name counts before a pattern, and a pattern before its class."""
        schemes = {
            target if target.startswith("re:") else text_name(target): (
                group.weights,
                group.input_activations,
            )
            for group in self.config_groups.values()
            if group.weights
            for target in group.targets
        }
        patterns = [
            each for each in sorted(schemes) if each.startswith("re:") and layer.matches(each[3:])
        ]
        name = layer.name
        kind = "Embedding" if name.endswith(("embed_tokens", "embeddings")) else "Linear"
        return next((schemes[each] for each in (name, *patterns, kind) if each in schemes), None)


def _fp4(layer: StoredLayer, scheme: _Scheme) -> StoredWeight:
    if scheme.strategy == "tensor_group":
        divisor = layer.scalar(".weight_global_scale")
        return layer.nvfp4(".weight_packed", lambda: divisor().reciprocal())
    block = scheme.block(layer)
    values = layer.tensor(".weight_packed", ["U8"], layer.outputs, layer.inputs // 2)
    exponents = layer.grid_tensor(".weight_scale", ["U8"], block)
    return StoredWeight("e2m1", values, block, lambda: exponents().view(torch.float8_e8m0fnu))


def _values(layer: StoredLayer, scheme: _Scheme) -> tuple[Element, Read]:
    bits = scheme.num_bits
    if scheme.type == "float":
        return "e4m3", layer.tensor(".weight", ["F8_E4M3"], layer.outputs, layer.inputs)
    if layer.has(".weight"):
        values = layer.tensor(".weight", ["I8"], layer.outputs, layer.inputs)
        return ("int8", values) if bits == 8 else ("uint4", partial(_two_to_a_byte, values, layer))
    packed = layer.tensor(".weight_packed", ["I32"], layer.outputs, words(layer.inputs, bits))
    return "uint4" if bits == 4 else "uint8", lambda: as_bytes(packed())


def _two_to_a_byte(read: Read, layer: StoredLayer) -> Tensor:
    codes = (read() + middle(4)).view(torch.uint8)
    if codes.max() > 15:
        raise StartupError(
            f"{layer.name}.weight has values beyond the 4 bits that config.json gives it. Are they "
            "from the same model?"
        )
    return from_nibbles(pad(codes, (0, layer.inputs % 2)))


def _zero_points(layer: StoredLayer, bits: int, block: tuple[int, int], offset: int) -> Read:
    """`offset` is what the values have had added to them."""
    suffix = ".weight_zero_point"
    if not layer.has(suffix, "I32"):
        signed = layer.grid_tensor(suffix, ["I8"], block)
        return lambda: signed().short() + offset
    rows, columns = layer.grid(block)
    packed = layer.tensor(suffix, ["I32"], words(rows, bits), columns)
    return lambda: unpack(packed().T, bits).T[:rows].short() + (offset - middle(bits))
