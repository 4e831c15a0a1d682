"""The tower that the families share: it cuts images into patches, for a network of theirs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trunkline.workers.kernels.interface import Sequences
from trunkline.workers.layers.encoder import packed
from trunkline.workers.models.vision.interface import Mrope, Shape, TwoWay


@dataclass(frozen=True)
class Patching:
    size: int  # of a patch's side, in pixels
    merge: int  # the side of a block of patches, which becomes one output
    tile: int | None = None  # the side in patches of every tile; None: one tile of any shape
    most: int | None = None  # patches along a side
    most_outputs: int | None = None  # of a tile of any shape

    def check(self, shape: Shape) -> None:
        (tiles, height, width), side = shape, self.size * self.merge
        if self.tile:
            fits = height // self.size == width // self.size == self.tile
            wanted = f"square tiles with a side of {self.tile * self.size} pixels"
        else:
            fits = tiles == 1 and not (height % side or width % side)
            wanted = f"one tile whose sides are multiples of {side} pixels"
        if self.most:
            fits &= max(height, width) <= self.most * self.size
            wanted += f", up to {self.most * self.size}"
        if not fits or min(shape) < 1:
            raise ValueError(f"the vision tower takes {wanted}, not {tiles} of {width} x {height}")

    def cut(self, tiles: Tensor, side: int) -> Tensor:
        """Into squares of `side` cells, block after block. A rest narrower than one is dropped.

        [tiles, height, width, channels] -> [squares, channels * side * side]
        """
        squares = tiles.unfold(1, side, side).unfold(2, side, side)
        blocks: Tensor = squares.unflatten(2, (-1, self.merge)).unflatten(1, (-1, self.merge))
        return blocks.transpose(2, 3).reshape(-1, tiles.shape[3] * side * side)

    def places(self, rows: int, columns: int) -> NDArray[np.int32]:
        """[patches, 2] the row and column of each of a tile's patches, in the order of `cut`."""
        grid = np.indices((rows, columns), np.int32)
        blocks = grid.reshape(2, rows // self.merge, self.merge, -1, self.merge)
        return blocks.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


@dataclass(frozen=True)
class Patches:
    """Of all tiles, end to end. A block's patches are together, so merging them is a view."""

    values: Tensor  # [patches, 3 * size * size] normalized, one channel after the other
    grids: Sequence[tuple[int, int]]  # each tile's rows and columns
    sequences: Sequences  # the tiles
    patching: Patching

    def places(self) -> NDArray[np.int32]:
        return np.concatenate([self.patching.places(*grid) for grid in self.grids])


@dataclass(frozen=True)
class PatchTower:
    network: Callable[[Patches], Tensor]
    patching: Patching
    scale: Tensor  # float32 [3, 1] from a channel's bytes to what the network reads
    shift: Tensor
    dtype: torch.dtype
    image_token: int
    width: int
    patch_bytes: int
    mrope: Mrope | None
    two_way: TwoWay

    @property
    def tile_patches(self) -> int | None:
        return self.tile_outputs and self.tile_outputs * self.patching.merge**2

    @property
    def tile_outputs(self) -> int | None:
        own = self.patching
        return (own.tile // own.merge) ** 2 if own.tile else own.most_outputs

    @property
    def smallest(self) -> Shape:
        side = (self.patching.tile or self.patching.merge) * self.patching.size
        return 1, side, side

    def check(self, shape: Shape) -> None:
        self.patching.check(shape)

    def outputs(self, shape: Shape) -> int:
        return self.patches(shape) // self.patching.merge**2

    def patches(self, shape: Shape) -> int:
        return shape[0] * (shape[1] // self.patching.size) * (shape[2] // self.patching.size)

    @torch.inference_mode()
    def encode(self, images: Sequence[Tensor]) -> Tensor:
        size = self.patching.size
        pixels = torch.cat([self.patching.cut(image, size) for image in images])
        values = torch.addcmul(self.shift, pixels.view(len(pixels), 3, -1), self.scale)
        values = values.flatten(1).to(self.dtype)
        shapes = (image.shape for image in images for _ in range(len(image)))
        grids = [(shape[1] // size, shape[2] // size) for shape in shapes]
        sequences = packed([rows * columns for rows, columns in grids], values.device)
        return self.network(Patches(values, grids, sequences, self.patching))
