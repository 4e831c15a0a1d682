"""Gemma 3 stretches an image to one square. Gemma 4 scales it to a number of tokens."""

import math
from typing import Literal

from msgspec import Struct
from PIL import Image

from trunkline.gateway.images.processors.base import Layout, Positive, Processor


class Size(Struct, frozen=True):
    height: Positive = 224
    width: Positive = 224


class Gemma3(Processor, frozen=True):
    placeholder = "<start_of_image>"
    image_token = "<image_soft_token>"

    resample: Image.Resampling = Image.Resampling.BILINEAR
    size: Size = Size()
    image_seq_length: Positive = 256

    def layout(self, height: int, width: int) -> Layout:
        text = f"\n\n<start_of_image>{self.image_token * self.image_seq_length}<end_of_image>\n\n"
        return Layout((1, self.size.height, self.size.width), text)


class Gemma4(Processor, frozen=True):
    placeholder = image_token = "<|image|>"
    adjustable = ("max_soft_tokens",)

    patch_size: Positive = 16
    pooling_kernel_size: Positive = 3
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280

    def layout(self, height: int, width: int) -> Layout:
        side, most = self.patch_size * self.pooling_kernel_size, self.max_soft_tokens
        scale = math.sqrt(most * side**2 / (height * width))
        rows, columns = math.floor(scale * height / side), math.floor(scale * width / side)
        if not rows:
            rows, columns = 1, min(width // height, most)
        elif not columns:
            rows, columns = min(height // width, most), 1
        text = f"<|image>{self.image_token * (rows * columns)}<image|>"
        return Layout((1, rows * side, columns * side), text)
