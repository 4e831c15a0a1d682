"""How much memory a worker gives to images."""

from dataclasses import dataclass

import torch

from trunkline.workers.models.vision.interface import Tower

PIXEL_BYTES = 512 * 2**20
BATCH_PATCHES = 16_384  # enough to fill a GPU
MOST_PATCHES = 65_536  # of a tile: Qwen's processors allow 4,096 x 4,096 pixels
CACHED_OUTPUTS = 32_768  # twice those of such an image
# A tile is one pass, whose time grows with its square and must stay within --step-timeout.
CPU_PATCHES = 8192
TOWER_SHARE, CACHE_SHARE = 0.1, 0.025  # of the device's memory, at most


@dataclass(frozen=True)
class ImageLimits:
    pixel_bytes: int  # in host memory
    tile_patches: int
    batch_patches: int  # in one pass of the tower, unless one tile has more
    cached_outputs: int
    device_bytes: int  # for the last three, and for a step's outputs

    @classmethod
    def of(
        cls, tower: Tower, dtype: torch.dtype, step_tokens: int, memory: int, *, gpu: bool
    ) -> "ImageLimits":
        affordable = int(memory * TOWER_SHARE) // tower.patch_bytes
        tile = tower.tile_patches or min(MOST_PATCHES if gpu else CPU_PATCHES, affordable)
        batch = min(BATCH_PATCHES, affordable)
        output_bytes = tower.width * dtype.itemsize
        cached = min(CACHED_OUTPUTS, int(memory * CACHE_SHARE) // output_bytes)
        nbytes = max(tile, batch) * tower.patch_bytes + (cached + 3 * step_tokens) * output_bytes
        return cls(PIXEL_BYTES, tile, batch, cached, nbytes)
