"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: an image keeps its size, within bounds on its area."""

import math

from trunkline.gateway.images.processors.base import Edges, Layout, Positive, Processor

_MAX_RATIO = 200  # transformers refuses a thinner image


class Qwen(Processor, frozen=True):
    placeholder = image_token = "<|image_pad|>"
    around = "<|vision_start|>", "<|vision_end|>"
    adjustable = "size", "min_pixels", "max_pixels"

    size: Edges = Edges()  # areas, despite their names
    min_pixels: Positive | None = None
    max_pixels: Positive | None = None
    patch_size: Positive = 14
    merge_size: Positive = 2

    def layout(self, height: int, width: int) -> Layout:
        least = self.min_pixels or self.size.shortest_edge or 56 * 56
        most = self.max_pixels or self.size.longest_edge or 28 * 28 * 1280
        side, sides = self.patch_size * self.merge_size, (height, width)
        rows, columns = (round(each / side) for each in sides)
        if (area := rows * columns * side**2) > most:
            shrink = math.sqrt(height * width / most)
            rows, columns = (max(math.floor(each / shrink / side), 1) for each in sides)
        elif area < least:
            growth = math.sqrt(least / (height * width))
            rows, columns = (math.ceil(each * growth / side) for each in sides)
        if max(sides) > _MAX_RATIO * min(sides):
            longest = max(most // side**2 // min(rows, columns), 1)
            rows, columns = min(rows, longest), min(columns, longest)
        return Layout((1, rows * side, columns * side), self.image_token * (rows * columns))
