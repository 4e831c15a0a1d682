"""Mistral 3: an image shrinks to fit a square, and a token ends each row of its patches."""

import math
from typing import Any

from trunkline.gateway.images.processors.base import Edges, Layout, Positive, Processor


class Mistral3(Processor, frozen=True):
    placeholder = image_token = "[IMG]"
    adjustable = ("size",)

    size: Edges = Edges()
    patch_size: Positive = 16
    spatial_merge_size: Positive = 2

    @classmethod
    def completed(cls, fields: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
        """Mistral Small 3.2 has no processor's config, and fine-tunes often have half of one."""
        tower = model["vision_config"]
        fixed = {
            "patch_size": tower.get("patch_size"),
            "spatial_merge_size": model.get("spatial_merge_size"),
        }
        return {"size": {"longest_edge": tower.get("image_size")}} | fields | fixed

    def layout(self, height: int, width: int) -> Layout:
        size, side = self.size, self.patch_size * self.spatial_merge_size
        highest, widest = (size.longest_edge or edge or 1024 for edge in (size.height, size.width))
        shrink = max(height / highest, width / widest, 1)
        rows, columns = (math.ceil(max(int(each / shrink), 1) / side) for each in (height, width))
        text = "[IMG_BREAK]".join([self.image_token * columns] * rows) + "[IMG_END]"
        return Layout((1, rows * side, columns * side), text)
