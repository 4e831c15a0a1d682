"""What the towers of Qwen2.5-VL, Qwen3-VL and Qwen3.5 share. They were made for video too."""

from dataclasses import dataclass

import msgspec
from torch import Tensor

from trunkline.workers.layers.encoder import EncoderAttention, EncoderMlp, LayerNorm
from trunkline.workers.layers.parts import Linear, Norm
from trunkline.workers.models.family import Count, Family, Size
from trunkline.workers.models.vision.config import Rotary
from trunkline.workers.models.vision.factory import AxialRope, TowerFactory
from trunkline.workers.models.vision.tower import Patching

EPS = 1e-6  # of every norm
Sections = tuple[Count, Count, Count]  # of the text model's rotated pairs: time, row, column


@dataclass(frozen=True, slots=True)
class StillFrames:
    """The embedding reads several frames at once, and an image is each of them."""

    product: Linear
    frames: int

    def __call__(self, values: Tensor) -> Tensor:
        return self.product(values.view(len(values), 3, -1).repeat(1, 1, self.frames).flatten(1))


@dataclass(frozen=True, slots=True)
class Merger:
    """An MLP of a block's patches side by side. Its norm is of one patch, or of them all."""

    norm: LayerNorm | Norm
    mlp: EncoderMlp
    size: int

    def __call__(self, x: Tensor) -> Tensor:
        return self.mlp(self.norm.apply(x.view(-1, len(self.norm.weight))).view(-1, self.size))


class QwenEncoder(Rotary, kw_only=True):
    depth: Size
    hidden_size: Size
    patch_size: Size
    num_heads: Size = 16
    spatial_merge_size: Size = 2
    temporal_patch_size: Size = 2

    @property
    def patching(self) -> Patching:
        return Patching(self.patch_size, self.spatial_merge_size)

    @property
    def merged_size(self) -> int:
        return self.hidden_size * self.spatial_merge_size**2

    def embedding(self, make: TowerFactory, *, bias: bool) -> StillFrames:
        name, frames = "visual.patch_embed.proj", self.temporal_patch_size
        inputs = 3 * frames * self.patch_size**2
        return StillFrames(make.linear(name, self.hidden_size, inputs, bias=bias), frames)

    def rope(self, make: TowerFactory) -> AxialRope:
        return make.rope(self.theta, self.hidden_size // self.num_heads)

    def attention(self, make: TowerFactory, block: str) -> EncoderAttention:
        hidden = self.hidden_size
        qkv = make.linear(f"{block}.attn.qkv", 3 * hidden, hidden)
        out = make.linear(f"{block}.attn.proj", hidden, hidden)
        return make.attention(qkv, out, self.num_heads, hidden)

    def merger(
        self, make: TowerFactory, norm: LayerNorm | Norm, names: list[str], width: int
    ) -> Merger:
        size = self.merged_size
        with make.merged(self.spatial_merge_size**2):
            return Merger(norm, make.mlp(names, (size, size, width), "gelu"), size)


def mrope_sections(text: Family, default: Sections) -> Sections:
    written = (text.rope_parameters or {}) | (text.rope_scaling or {})
    sections: Sections = msgspec.convert(written.get("mrope_section") or default, Sections)
    return sections
