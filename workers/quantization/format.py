"""What a quantization format is: the fields of its config, and how it stores a layer."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, TypeAlias

import torch
from msgspec import Meta, Struct
from torch import Tensor

from shared.child import StartupError
from workers.layers.weights import Weights
from workers.quantization.weight import QuantizedWeight

Size = Annotated[int, Meta(gt=0)]
GroupSize = Annotated[int, Meta(ge=-1)]  # below 1: all of a layer's inputs
Bits: TypeAlias = Literal[4, 8]

FLOATS = ("F32", "BF16", "F16")


@dataclass(frozen=True)
class StoredLayer:
    """The tensors of one quantized matrix. Their names are the layer's and a suffix."""

    weights: Weights
    name: str
    outputs: int
    inputs: int
    place: tuple[int, int] | None  # in a stack of experts: which matrix, and of how many

    def has(self, suffix: str, dtype: str | None = None) -> bool:
        name = self.name + suffix
        return name in self.weights and dtype in (None, self.weights.stored(name).dtype)

    def shape(self, suffix: str) -> tuple[int, ...]:
        return self.weights.stored(self.name + suffix).shape[0 if self.place is None else 1 :]

    def read(self, suffix: str, dtypes: Collection[str], *shape: int) -> Tensor:
        if self.place is None:
            return self.weights.read_stored(self.name + suffix, dtypes, shape)
        index, count = self.place
        return self.weights.read_stored(self.name + suffix, dtypes, (count, *shape), index)

    def group(self, size: int) -> tuple[int, int]:
        """The block of a group of one output's inputs."""
        return 1, size if size > 0 else self.inputs

    def grid(self, block: tuple[int, int]) -> tuple[int, int]:
        return math.ceil(self.outputs / block[0]), math.ceil(self.inputs / block[1])

    def read_grid(self, suffix: str, dtypes: Collection[str], block: tuple[int, int]) -> Tensor:
        """A value for each block. Tools differ on whether to store dimensions of size 1."""
        grid, stored = self.grid(block), self.shape(suffix)
        alike = [size for size in grid if size != 1] == [size for size in stored if size != 1]
        return self.read(suffix, dtypes, *(stored if alike else grid)).view(grid)

    def read_input_blocks(
        self, suffix: str, block: tuple[int, int], *, required: bool
    ) -> Tensor | None:
        """Act-order groups inputs by their importance, and stores which group each is in."""
        if not required and not self.has(suffix):
            return None
        blocks, count = self.read(suffix, ["I32", "I64"], self.inputs), self.grid(block)[1]
        if blocks.min() < 0 or blocks.max() >= count:
            raise StartupError(
                f"{self.name}{suffix} names a group that is not among the layer's {count}; fetch "
                "the checkpoint again."
            )
        in_order = torch.arange(self.inputs, device=blocks.device) // block[1]
        return None if bool((blocks == in_order).all()) else blocks


class Format(Struct, kw_only=True):
    """A subclass's fields are those of `quantization_config`. Their types say what is supported.

    A layer is quantized if it has a tensor with one of the `suffixes`. The configs' lists of
    ignored layers cannot tell: most leave out the head and the routers.
    """

    suffixes: ClassVar[tuple[str, ...]]

    def read(self, layer: StoredLayer) -> QuantizedWeight:
        raise NotImplementedError


def words(count: int, bits: int) -> int:
    """The int32 words that so many values fill."""
    return math.ceil(count * bits / 32)


def check_pattern(pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression ({error})") from error


def check_rotation(rotation: object) -> None:
    """Both of GPTQModel's kinds also leave a Hadamard transform in each `down_proj`."""
    if rotation in ("hadamard", "random"):
        raise ValueError(
            f"its {rotation} rotation needs activations to be transformed as the model runs; "
            "quantize it without a rotation"
        )
