"""What a quantization format is: the fields of its config, and how it stores a layer."""

import math
import re
from collections.abc import Collection
from functools import partial
from typing import Annotated, ClassVar, Literal, TypeAlias

import torch
from msgspec import Meta, Struct
from torch import Tensor

from trunkline.shared.child import StartupError
from trunkline.workers.kernels.quant_weight import NVFP4_GROUP
from trunkline.workers.weights.checkpoint import FLOATS, Listing, Part, spelled_like
from trunkline.workers.weights.quantization.weight import Read, StoredWeight

Size = Annotated[int, Meta(gt=0)]
GroupSize = Annotated[int, Meta(ge=-1)]  # below 1: all of a layer's inputs
Bits: TypeAlias = Literal[4, 8]


class StoredLayer:
    """The tensors of one quantized matrix. Their names are the layer's and a suffix.

    Where they cannot be read, the config is taken at its word.
    """

    def __init__(self, stored: Listing, part: Part) -> None:
        self.name = part.name.removesuffix(".weight")
        self.linear = part.name != self.name  # else a bare tensor, as gpt-oss's experts are
        self.outputs, self.inputs = part.shape[-2:]
        self.transposed = part.transposed
        self._stored = stored
        self._stack = part.shape[:-2]
        self._expert = part.expert

    def matches(self, pattern: str) -> bool:
        return re.match(pattern, spelled_like(pattern, self.name)) is not None

    def has(self, suffix: str, dtype: str | None = None) -> bool:
        stored = self._stored.tensors.get(self.name + suffix)
        return stored is not None and dtype in (None, stored.dtype)

    def shape(self, suffix: str) -> tuple[int, ...]:
        return self._stored.tensors[self.name + suffix].shape[len(self._stack) :]

    def tensor(self, suffix: str, dtypes: Collection[str], *shape: int) -> Read:
        """Checked now, and read when it is called."""
        self._stored.check(self.name + suffix, dtypes, (*self._stack, *shape))
        return partial(self._stored.read_stored, self.name + suffix, self._expert)

    def group(self, size: int) -> tuple[int, int]:
        """The block of a group of one output's inputs."""
        return 1, size if size > 0 else self.inputs

    def grid(self, block: tuple[int, int]) -> tuple[int, int]:
        return math.ceil(self.outputs / block[0]), math.ceil(self.inputs / block[1])

    def grid_tensor(self, suffix: str, dtypes: Collection[str], block: tuple[int, int]) -> Read:
        """A value for each block. Tools differ on whether to store dimensions of size 1."""
        grid = self.grid(block)
        stored = self.shape(suffix) if self.has(suffix) else grid
        alike = [size for size in grid if size != 1] == [size for size in stored if size != 1]
        read = self.tensor(suffix, dtypes, *(stored if alike else grid))
        return lambda: read().view(grid)

    def nvfp4(self, values: str, factor: Read) -> StoredWeight:
        """E2M1 under this suffix, with an E4M3 scale for every 16. Activations keep 16 bits."""
        block = self.group(NVFP4_GROUP)
        packed = self.tensor(values, ["U8"], self.outputs, math.ceil(self.inputs / 2))
        scales = self.grid_tensor(".weight_scale", ["F8_E4M3"], block)
        return StoredWeight("nvfp4", packed, block, scales, factor=factor)

    def scalar(self, suffix: str) -> Read:
        read = self.grid_tensor(suffix, FLOATS, (self.outputs, self.inputs))
        return lambda: read().float().view(())

    def zero_points(self, read: Read, bits: int, *, symmetric: bool) -> Read | None:
        """None for those of a symmetric layer, which are stored although they say nothing."""
        if symmetric and not (self._stored.readable and (read() != middle(bits)).any()):
            return None
        return read

    def input_blocks(self, suffix: str, block: tuple[int, int], *, required: bool) -> Tensor | None:
        """Act-order groups inputs by their importance, and stores which group each is in."""
        if not required and not self.has(suffix):
            return None
        read, count = self.tensor(suffix, ["I32", "I64"], self.inputs), self.grid(block)[1]
        if not self._stored.readable:
            return torch.arange(self.inputs) % count if required and count > 1 else None
        blocks = read().cpu()
        if blocks.equal(torch.arange(self.inputs, dtype=blocks.dtype) // block[1]):
            return None
        if blocks.min() < 0 or blocks.max() >= count:
            raise StartupError(
                f"{self.name}{suffix} names a group that is not among the layer's {count}; fetch "
                "the checkpoint again."
            )
        return blocks


class Format(Struct, kw_only=True):
    """A subclass's fields are those of `quantization_config`. Their types say what is supported.

    A layer is quantized if it has a tensor with one of the `suffixes`. The configs' lists of
    ignored layers cannot tell: most leave out the head and the routers.
    """

    suffixes: ClassVar[tuple[str, ...]]

    def describe(self, layer: StoredLayer) -> StoredWeight:
        raise NotImplementedError

    def covers(self, layer: StoredLayer) -> bool:
        """Whether the format's tools would quantize this projection or expert."""
        return layer.linear


def middle(bits: int) -> int:
    """What packing adds to a signed value."""
    return 1 << (bits - 1)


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
