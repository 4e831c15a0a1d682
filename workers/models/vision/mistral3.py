"""Mistral 3: Pixtral's encoder, of any shape and with RoPE, and a product of each block."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import Tensor

from trunkline.workers.device.transfer import upload
from trunkline.workers.layers.encoder import EncoderBlock, EncoderMlp, HiddenAct
from trunkline.workers.layers.parts import Linear, Norm
from trunkline.workers.models.family import Count, Family, Size
from trunkline.workers.models.vision.config import Rotary, Vision
from trunkline.workers.models.vision.factory import (
    AxialRope,
    ClipNormalization,
    Normalization,
    TowerFactory,
)
from trunkline.workers.models.vision.interface import Tower
from trunkline.workers.models.vision.tower import Patches, Patching

_EPS = 1e-5


@dataclass(frozen=True, slots=True)
class _Network:
    embed: Linear
    first_norm: Norm
    rope: AxialRope
    blocks: Sequence[EncoderBlock]
    last_norm: Norm
    merge: Linear
    projector: EncoderMlp

    def __call__(self, patches: Patches) -> Tensor:
        x, residual = self.first_norm.apply(self.embed(patches.values)), None
        turns = self.rope.turns(upload(patches.places(), x.device))
        for block in self.blocks:
            x, residual = block(x, residual, patches.sequences, turns)
        blocks = self.last_norm(x, residual)[0].unflatten(0, (-1, patches.patching.merge**2))
        return self.projector(self.merge(blocks.mT.flatten(1)))  # feature after feature


class _Pixtral(Rotary, kw_only=True):
    model_type: Literal["pixtral"] = "pixtral"
    hidden_size: Size = 1024
    intermediate_size: Size = 4096
    num_hidden_layers: Size = 24
    num_attention_heads: Size = 16
    patch_size: Size = 16
    hidden_act: HiddenAct = "gelu"

    def block(self, make: TowerFactory, name: str) -> EncoderBlock:
        hidden, sizes = self.hidden_size, (self.hidden_size, self.intermediate_size)
        qkv = make.qkv(f"{name}.attention", hidden, bias=False)
        out = make.linear(f"{name}.attention.o_proj", hidden, hidden, bias=False)
        layers = [f"{name}.feed_forward.{x}_proj" for x in ("gate", "up", "down")]
        return EncoderBlock(
            make.norm(f"{name}.attention_norm", hidden, _EPS),
            make.attention(qkv, out, self.num_attention_heads, hidden),
            make.norm(f"{name}.ffn_norm", hidden, _EPS),
            make.mlp(layers, (*sizes, hidden), self.hidden_act, bias=False),
        )


class Mistral3Vision(Vision, kw_only=True):
    normalization: ClassVar[type[Normalization]] = ClipNormalization
    needs_processor_config: ClassVar[bool] = False  # Mistral Small 3.2 has none

    vision_config: _Pixtral
    image_token_id: Count = 10
    spatial_merge_size: Size = 2
    vision_feature_layer: Literal[-1] = -1
    projector_hidden_act: HiddenAct = "gelu"
    multimodal_projector_bias: bool = False

    def build(self, make: TowerFactory, text: Family) -> Tower:
        config, hidden, width = self.vision_config, self.vision_config.hidden_size, text.hidden_size
        root, after, merge = "vision_tower", "multi_modal_projector", self.spatial_merge_size
        blocks = (f"{root}.transformer.layers.{index}" for index in range(config.num_hidden_layers))
        layers, bias = [f"{after}.linear_{n}" for n in (1, 2)], self.multimodal_projector_bias
        merging = f"{after}.patch_merger.merging_layer"
        network = _Network(
            make.linear(f"{root}.patch_conv", hidden, 3 * config.patch_size**2, bias=False),
            make.norm(f"{root}.ln_pre", hidden, _EPS),
            make.rope(config.theta, hidden // config.num_attention_heads, alternates=True),
            [config.block(make, name) for name in blocks],
            make.norm(f"{after}.norm", hidden, text.rms_norm_eps),
            make.linear(merging, hidden, hidden * merge**2, bias=False),
            make.mlp(layers, (hidden, width, width), self.projector_hidden_act, bias=bias),
        )
        patching = Patching(config.patch_size, merge)
        return make.tower(network, patching, self.image_token_id, width)
