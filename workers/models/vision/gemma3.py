"""Gemma 3: SigLIP, and the mean of each block's patches."""

import math
from dataclasses import dataclass

from torch import Tensor

from trunkline.workers.layers.parts import Norm
from trunkline.workers.models.family import Count, Family, Size
from trunkline.workers.models.vision.config import Vision
from trunkline.workers.models.vision.factory import TowerFactory
from trunkline.workers.models.vision.interface import Tower
from trunkline.workers.models.vision.siglip import Siglip, SiglipEncoder
from trunkline.workers.models.vision.tower import Patches
from trunkline.workers.weights.checkpoint import Part


@dataclass(frozen=True, slots=True)
class _Network:
    encoder: SiglipEncoder
    norm: Norm
    projection: Tensor  # [hidden, width]

    def __call__(self, patches: Patches) -> Tensor:
        blocks = self.encoder(patches).unflatten(0, (-1, patches.patching.merge**2))
        return self.norm.apply(blocks.mean(1)) @ self.projection


class Gemma3Vision(Vision, kw_only=True):
    vision_config: Siglip
    image_token_id: Count = 262_144
    mm_tokens_per_image: Size = 256

    def build(self, make: TowerFactory, text: Family) -> Tower:
        config, hidden, width = self.vision_config, self.vision_config.hidden_size, text.hidden_size
        root = "multi_modal_projector"
        projection = Part(f"{root}.mm_input_projection_weight", (hidden, width), range(hidden))
        network = _Network(
            config.encoder(make, "vision_tower"),
            make.norm(f"{root}.mm_soft_emb_norm", hidden, config.layer_norm_eps, offset=1),
            make.weights.tensor([projection]),
        )
        patching = config.patching(config.side // math.isqrt(self.mm_tokens_per_image))
        return make.tower(network, patching, self.image_token_id, width, two_way="all")
