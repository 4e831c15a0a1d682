"""Idefics3 and SmolVLM: square tiles, row by row, and then the whole image as one more."""

import math
from itertools import product

from msgspec import Struct
from PIL import Image

from trunkline.gateway.images.processors.base import Layout, Positive, Processor

_FENCE = "<fake_token_around_image>"
_LONGEST = 4096  # whatever the config says


class Longest(Struct, frozen=True):
    longest_edge: Positive


class Idefics3(Processor, frozen=True):
    placeholder = image_token = "<image>"
    adjustable = "size", "do_image_splitting"

    resample: Image.Resampling = Image.Resampling.LANCZOS
    size: Longest = Longest(4 * 364)
    max_image_size: Longest = Longest(364)  # of a tile
    do_image_splitting: bool = True
    image_seq_len: Positive = 169

    def layout(self, height: int, width: int) -> Layout:
        rows, columns = self._grid(*self._scaled(height, width))
        side, tile = self.max_image_size.longest_edge, self.image_token * self.image_seq_len
        text = f"{_FENCE}<global-img>{tile}{_FENCE}"
        if rows * columns == 1:
            return Layout((1, side, side), text)
        lines = [
            "".join(f"{_FENCE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        return Layout((rows * columns + 1, side, side), "\n".join([*lines, "", text]))

    def tiles(self, image: Image.Image, layout: Layout) -> list[Image.Image]:
        side = self.max_image_size.longest_edge
        image = self.resized(image, *self._scaled(image.height, image.width))
        rows, columns = self._grid(image.height, image.width)
        image = self.resized(image, rows * side, columns * side)
        if rows * columns == 1:
            return [image]
        corners = product(range(0, image.height, side), range(0, image.width, side))
        tiles = [image.crop((left, top, left + side, top + side)) for top, left in corners]
        return [*tiles, self.resized(image, side, side)]

    def _scaled(self, height: int, width: int) -> tuple[int, int]:
        """Its longer side is `size`, and its shorter side even."""
        longest = self.size.longest_edge
        shorter = _shorter(height, width, longest)
        shorter = max(shorter + shorter % 2, 1)
        height, width = (shorter, longest) if width >= height else (longest, shorter)
        if max(height, width) <= _LONGEST:
            return height, width
        shorter = max(_shorter(height, width, _LONGEST), 1)
        return (shorter, _LONGEST) if width >= height else (_LONGEST, shorter)

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        if not self.do_image_splitting:
            return 1, 1
        side = self.max_image_size.longest_edge
        along = math.ceil(max(height, width) / side)
        across = max(math.ceil(_shorter(height, width, along * side) / side), 1)
        return (across, along) if width >= height else (along, across)


def _shorter(height: int, width: int, longer: int) -> int:
    """The other side in the same proportions, with the rounding that transformers' floats give."""
    ratio = width / height
    return int(longer / ratio if width >= height else longer * ratio)
