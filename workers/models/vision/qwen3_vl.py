"""Qwen3-VL and Qwen3.5: any shape, with both RoPE and a learnt grid that is stretched over it.

With deepstack, some middle layers give outputs too, which the text model's first layers add.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.workers.device.transfer import upload
from trunkline.workers.layers.encoder import EncoderBlock, HiddenAct, layer_norm
from trunkline.workers.models.family import Count, Family, Size
from trunkline.workers.models.vision.config import Vision
from trunkline.workers.models.vision.factory import (
    AxialRope,
    ClipNormalization,
    Normalization,
    TowerFactory,
)
from trunkline.workers.models.vision.interface import Mrope, Tower
from trunkline.workers.models.vision.qwen import (
    EPS,
    Merger,
    QwenEncoder,
    Sections,
    StillFrames,
    mrope_sections,
)
from trunkline.workers.models.vision.tower import Patches


@dataclass(frozen=True, slots=True)
class _Network:
    embed: StillFrames
    positions: Tensor  # [1, hidden, side, side], with the last two outermost in memory
    rope: AxialRope
    blocks: Sequence[EncoderBlock]
    merger: Merger
    deepstack: Mapping[int, Merger]  # by the block that each follows

    def __call__(self, patches: Patches) -> Tensor:
        stretched = {grid: self._stretched(patches, grid) for grid in {*patches.grids}}
        x = self.embed(patches.values).add_(torch.cat([stretched[each] for each in patches.grids]))
        turns, residual, deep = self.rope.turns(upload(patches.places(), x.device)), None, []
        for index, block in enumerate(self.blocks):
            x, residual = block(x, residual, patches.sequences, turns)
            if index in self.deepstack:
                deep.append(self.deepstack[index](x + residual))
        assert residual is not None
        return torch.cat([self.merger(x.add_(residual)), *deep], dim=1)

    def _stretched(self, patches: Patches, grid: tuple[int, int]) -> Tensor:
        table = functional.interpolate(self.positions, grid, mode="bilinear", align_corners=True)
        return patches.patching.cut(table.permute(0, 2, 3, 1), 1)


class _Encoder(QwenEncoder, kw_only=True):
    depth: Size = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    hidden_act: HiddenAct = "gelu_pytorch_tanh"
    patch_size: Size = 16
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[Count, ...] = (8, 16, 24)

    def block(self, make: TowerFactory, name: str) -> EncoderBlock:
        hidden, layers = self.hidden_size, [f"{name}.mlp.linear_fc{n}" for n in (1, 2)]
        return EncoderBlock(
            layer_norm(make.weights, f"{name}.norm1", hidden, EPS),
            self.attention(make, name),
            layer_norm(make.weights, f"{name}.norm2", hidden, EPS),
            make.mlp(layers, (hidden, self.intermediate_size, hidden), self.hidden_act),
        )


class Qwen3VlVision(Vision, kw_only=True):
    normalization: ClassVar[type[Normalization]] = ClipNormalization
    sections: ClassVar[Sections] = (24, 20, 20)

    vision_config: _Encoder
    image_token_id: Count = 151_655

    def deepstack(self) -> tuple[int, ...]:
        layers = self.vision_config.deepstack_visual_indexes
        if len({*layers} & {*range(self.vision_config.depth)}) < len(layers):
            raise ValueError("deepstack_visual_indexes must name different layers of the tower")
        return layers

    def build(self, make: TowerFactory, text: Family) -> Tower:
        config, hidden, width = self.vision_config, self.vision_config.hidden_size, text.hidden_size
        side = math.isqrt(config.num_position_embeddings)

        def merger(name: str, normed: int) -> Merger:
            norm = layer_norm(make.weights, f"visual.{name}.norm", normed, EPS)
            return config.merger(make, norm, [f"visual.{name}.linear_fc{n}" for n in (1, 2)], width)

        table = make.table("visual.pos_embed", side**2, hidden)
        deepstack = {
            layer: merger(f"deepstack_merger_list.{index}", config.merged_size)
            for index, layer in enumerate(self.deepstack())
        }
        network = _Network(
            config.embedding(make, bias=True),
            table.view(1, side, side, hidden).permute(0, 3, 1, 2),
            config.rope(make),
            [config.block(make, f"visual.blocks.{index}") for index in range(config.depth)],
            merger("merger", hidden),
            deepstack,
        )
        width, mrope = width * (1 + len(deepstack)), self._mrope(text)
        return make.tower(network, config.patching, self.image_token_id, width, mrope=mrope)

    def _mrope(self, text: Family) -> Mrope:
        """The axes take turns until each has its section, and time has any pairs that are left."""
        sections, pairs = mrope_sections(text, self.sections), range(text.rope.head_dim // 2)
        axes = tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs)
        return Mrope(axes, self.vision_config.patch_size * self.vision_config.spatial_merge_size)


class Qwen35Vision(Qwen3VlVision, kw_only=True):
    sections: ClassVar[Sections] = (11, 11, 10)

    image_token_id: Count = 248_056

    def deepstack(self) -> tuple[int, ...]:
        return ()
