"""What the rest of a worker asks of a vision tower."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Shape: TypeAlias = tuple[int, int, int]  # tiles, height, width
# The language model's layers in which an image's tokens also see its later ones. A window still
# limits how far back they see.
TwoWay: TypeAlias = Literal["none", "windowed", "all"]


@dataclass(frozen=True)
class Mrope:
    """RoPE by three positions: time, row and column. In text, all three are the same."""

    axes: tuple[int, ...]  # for each rotated pair, which of the three turns it
    side: int  # of the square of pixels that one token stands for

    def positions(self, shape: Shape) -> NDArray[np.int32]:
        """[3, outputs], to add to the position that text would have at the image's start."""
        grid = 1, shape[1] // self.side, shape[2] // self.side
        return np.indices(grid, np.int32).reshape(3, -1)

    def extent(self, shape: Shape) -> int:
        """The positions that the image takes up. The text after it goes on from there."""
        return max(shape[1:]) // self.side


class Tower(Protocol):
    """Every rank has all of it, and it uses no collective."""

    @property
    def image_token(self) -> int: ...

    @property
    def width(self) -> int:
        """Of an output: the language model's hidden size, or with deepstack a multiple."""

    @property
    def mrope(self) -> Mrope | None: ...

    @property
    def two_way(self) -> TwoWay: ...

    @property
    def patch_bytes(self) -> int:
        """A bound on the memory that `encode` needs for each patch."""

    @property
    def tile_patches(self) -> int | None:
        """Of the largest tile, if the family has a bound."""

    @property
    def tile_outputs(self) -> int | None: ...

    @property
    def smallest(self) -> Shape:
        """Of the images that it can encode."""

    def check(self, shape: Shape) -> None:
        """Raises ValueError unless it can encode an image of this shape."""

    def outputs(self, shape: Shape) -> int:
        """One for each of the image's image tokens."""

    def patches(self, shape: Shape) -> int:
        """The tokens that the tower itself computes, and so the measure of its work."""

    def encode(self, images: Sequence[Tensor]) -> Tensor:
        """All in one pass, which never waits for the device. The pixels are kept.

        A tile's outputs depend on no other tile, so an image may come in parts.

        uint8 [tiles, height, width, 3] each, on the device -> [their outputs end to end, width]
        """
