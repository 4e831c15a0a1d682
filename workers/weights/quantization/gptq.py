"""`gptq`, as AutoGPTQ and GPTQModel write it: transposed, with a run of inputs in each word."""

import re
from typing import Any, ClassVar, Literal

import torch
from msgspec import Struct
from torch import Tensor

from trunkline.workers.weights.checkpoint import FLOATS
from trunkline.workers.weights.quantization.format import (
    Bits,
    Format,
    GroupSize,
    StoredLayer,
    check_pattern,
    check_rotation,
    middle,
    words,
)
from trunkline.workers.weights.quantization.weight import StoredWeight, as_bytes, unpack

_LAST_TO_BORROW = (7, 7, 0)  # of GPTQModel's releases


class _Override(Struct):
    bits: Bits | None = None
    group_size: GroupSize | None = None
    sym: bool | None = None


class Gptq(Format, kw_only=True):
    suffixes: ClassVar[tuple[str, ...]] = (".qweight", ".qzeros", ".scales", ".g_idx")

    bits: Bits
    group_size: GroupSize = 128
    desc_act: bool = False
    sym: bool | None = None
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] | None = None  # another name for it
    dynamic: dict[str, _Override] | None = None  # by a pattern of layers; "-:" excludes them
    rotation: Any = None
    meta: Any = None

    def __post_init__(self) -> None:
        check_rotation(self.rotation)
        for pattern in self.dynamic or ():
            check_pattern(pattern.removeprefix("+:").removeprefix("-:"))

    def describe(self, layer: StoredLayer) -> StoredWeight:
        override = self._override(layer)
        bits = override.bits or self.bits
        block = layer.group(override.group_size or self.group_size)
        groups = layer.grid(block)[1]
        values = layer.tensor(".qweight", ["I32"], words(layer.inputs, bits), layer.outputs)
        scales = layer.tensor(".scales", FLOATS, groups, layer.outputs)
        packed = layer.tensor(".qzeros", ["I32"], groups, words(layer.outputs, bits))
        symmetric = self.sym if override.sym is None else override.sym

        def zeros() -> Tensor:
            return self._zero_points(packed(), bits, layer.outputs, symmetric=bool(symmetric)).T

        return StoredWeight(
            "uint4" if bits == 4 else "uint8",
            lambda: as_bytes(values().T),
            block,
            lambda: scales().T,
            layer.zero_points(zeros, bits, symmetric=symmetric is not False),
            layer.input_blocks(".g_idx", block, required=self.desc_act),
        )

    def covers(self, layer: StoredLayer) -> bool:
        excluded = (each[2:] for each in self.dynamic or () if each.startswith("-:"))
        return layer.linear and not any(map(layer.matches, excluded))

    def _zero_points(self, packed: Tensor, bits: int, outputs: int, *, symmetric: bool) -> Tensor:
        """[groups, outputs]. The first version stores each less one."""
        stored = unpack(packed, bits)[:, :outputs]
        # Some checkpoints name the wrong version, which a symmetric layer need not rely on.
        if symmetric and any((stored == middle(bits) - less).all() for less in (1, 0)):
            return torch.full_like(stored, middle(bits))
        if (self.checkpoint_format or self.format) == "gptq_v2":
            return stored
        if self._borrows():
            ones = 0x11111111 if bits == 4 else 0x01010101
            return unpack(packed + ones, bits)[:, :outputs]
        return (stored + 1).bitwise_and(2**bits - 1)

    def _borrows(self) -> bool:
        """Whether the ones were taken from a whole word, so that a 0 borrowed from the next."""
        tools = self.meta.get("quantizer") if isinstance(self.meta, dict) else None
        release = re.search(r"\bgptqmodel:(\d+)\.(\d+)\.(\d+)", str(tools), re.IGNORECASE)
        return release is not None and tuple(map(int, release.groups())) <= _LAST_TO_BORROW

    def _override(self, layer: StoredLayer) -> _Override:
        for pattern, override in (self.dynamic or {}).items():
            if layer.matches(pattern.removeprefix("+:")):
                return override
        return _Override()
