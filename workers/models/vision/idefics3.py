"""Idefics3 and SmolVLM: SigLIP, and one product of each block's patches side by side."""

from dataclasses import dataclass

from torch import Tensor

from trunkline.workers.layers.parts import Linear
from trunkline.workers.models.family import Count, Family, Size
from trunkline.workers.models.vision.config import Vision
from trunkline.workers.models.vision.factory import TowerFactory
from trunkline.workers.models.vision.interface import Tower
from trunkline.workers.models.vision.siglip import Siglip, SiglipEncoder
from trunkline.workers.models.vision.tower import Patches


@dataclass(frozen=True, slots=True)
class _Network:
    encoder: SiglipEncoder
    connector: Linear

    def __call__(self, patches: Patches) -> Tensor:
        x = self.encoder(patches)
        return self.connector(x.view(-1, x.shape[1] * patches.patching.merge**2))


class _Encoder(Siglip, kw_only=True):
    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: Size = 32


class Idefics3Vision(Vision, kw_only=True):
    vision_config: _Encoder
    image_token_id: Count = 128_257
    scale_factor: Size = 2

    def build(self, make: TowerFactory, text: Family) -> Tower:
        config, width = self.vision_config, text.hidden_size
        name, patches = "connector.modality_projection.proj", self.scale_factor**2
        with make.merged(patches):
            connector = make.linear(name, width, config.hidden_size * patches, bias=False)
        network = _Network(config.encoder(make, "vision_model"), connector)
        return make.tower(network, config.patching(self.scale_factor), self.image_token_id, width)
