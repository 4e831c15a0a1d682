"""Qwen2.5-VL: any shape, RoPE, and in most layers attention only within square windows."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trunkline.workers.device.transfer import upload
from trunkline.workers.layers.encoder import EncoderBlock, HiddenAct, packed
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
    StillFrames,
    mrope_sections,
)
from trunkline.workers.models.vision.tower import Patches


@dataclass(frozen=True, slots=True)
class _Network:
    embed: StillFrames
    rope: AxialRope
    blocks: Sequence[EncoderBlock]
    whole: Container[int]  # the blocks that attend over all of an image
    window: int  # its side, in patches
    merger: Merger

    def __call__(self, patches: Patches) -> Tensor:
        """The blocks get the patches window after window, which keeps each image's together."""
        places, device = patches.places(), patches.values.device
        owners = self._windows(patches, places)
        order = np.argsort(owners, kind="stable")
        windows = packed(np.unique_counts(owners).counts.tolist(), device)
        turns = self.rope.turns(upload(places[order], device))
        x, residual = self.embed(patches.values.index_select(0, upload(order, device))), None
        for index, block in enumerate(self.blocks):
            sequences = patches.sequences if index in self.whole else windows
            x, residual = block(x, residual, sequences, turns)
        assert residual is not None
        back = np.argsort(order[:: patches.patching.merge**2])
        return self.merger(x.add_(residual)).index_select(0, upload(back, device))

    def _windows(self, patches: Patches, places: NDArray[np.int32]) -> NDArray[np.intp]:
        """A number for each patch's."""
        images = np.repeat(range(len(patches.grids)), np.prod(patches.grids, axis=1))
        rows, columns = places.T // self.window
        counts = len(patches.grids), rows.max() + 1, columns.max() + 1
        return np.ravel_multi_index((images, rows, columns), counts)


class _Encoder(QwenEncoder, kw_only=True):
    depth: Size = 32
    hidden_size: Size = 3584
    intermediate_size: Size = 3420
    hidden_act: HiddenAct = "silu"
    patch_size: Size = 14
    window_size: Size = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)

    def block(self, make: TowerFactory, name: str) -> EncoderBlock:
        hidden, layers = self.hidden_size, [f"{name}.mlp.{x}_proj" for x in ("gate", "up", "down")]
        return EncoderBlock(
            make.norm(f"{name}.norm1", hidden, EPS),
            self.attention(make, name),
            make.norm(f"{name}.norm2", hidden, EPS),
            make.mlp(layers, (hidden, self.intermediate_size, hidden), self.hidden_act),
        )


class Qwen25VlVision(Vision, kw_only=True):
    normalization: ClassVar[type[Normalization]] = ClipNormalization

    vision_config: _Encoder
    image_token_id: Count = 151_655

    def build(self, make: TowerFactory, text: Family) -> Tower:
        config, width = self.vision_config, text.hidden_size
        side = config.patch_size * config.spatial_merge_size
        sections = mrope_sections(text, (16, 24, 24))
        if 2 * sum(sections) != text.rope.head_dim:
            raise ValueError(f"mrope_section must add up to {text.rope.head_dim // 2}")
        if config.window_size < side:
            raise ValueError(f"window_size must be at least {side}")
        norm = make.norm("visual.merger.ln_q", config.hidden_size, EPS)
        network = _Network(
            config.embedding(make, bias=False),
            config.rope(make),
            [config.block(make, f"visual.blocks.{index}") for index in range(config.depth)],
            config.fullatt_block_indexes,
            config.window_size // side * config.spatial_merge_size,
            config.merger(make, norm, [f"visual.merger.mlp.{n}" for n in (0, 2)], width),
        )
        mrope = Mrope(tuple(np.repeat(range(3), sections).tolist()), side)
        return make.tower(network, config.patching, self.image_token_id, width, mrope=mrope)
