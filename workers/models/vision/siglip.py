"""SigLIP's encoder: square tiles, a learnt vector for each place in one, and LayerNorms."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct
from torch import Tensor

from trunkline.workers.layers.encoder import EncoderBlock, HiddenAct, LayerNorm, layer_norm
from trunkline.workers.layers.parts import Linear
from trunkline.workers.layers.rope import Positive
from trunkline.workers.models.family import Size
from trunkline.workers.models.vision.factory import TowerFactory
from trunkline.workers.models.vision.tower import Patches, Patching


@dataclass(frozen=True, slots=True)
class SiglipEncoder:
    embed: Linear
    positions: Tensor  # [1, side, side, hidden]
    blocks: Sequence[EncoderBlock]
    norm: LayerNorm

    def __call__(self, patches: Patches) -> Tensor:
        x, residual = self.embed(patches.values), None
        x.view(len(patches.grids), -1, x.shape[1]).add_(patches.patching.cut(self.positions, 1))
        for block in self.blocks:
            x, residual = block(x, residual, patches.sequences)
        return self.norm(x, residual)[0]


class Siglip(Struct, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 12
    image_size: Size = 224
    patch_size: Size = 16
    hidden_act: HiddenAct = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6

    @property
    def side(self) -> int:
        return self.image_size // self.patch_size

    def patching(self, merge: int) -> Patching:
        if not 0 < merge <= self.side or self.side % merge:
            raise ValueError(f"a side of {self.side} patches has no whole blocks of {merge}")
        return Patching(self.patch_size, merge, tile=self.side)

    def encoder(self, make: TowerFactory, root: str) -> SiglipEncoder:
        hidden = self.hidden_size
        positions = make.table(f"{root}.embeddings.position_embedding", self.side**2, hidden)
        layers = (f"{root}.encoder.layers.{index}" for index in range(self.num_hidden_layers))
        return SiglipEncoder(
            make.linear(f"{root}.embeddings.patch_embedding", hidden, 3 * self.patch_size**2),
            positions.view(1, self.side, self.side, hidden),
            [self._block(make, name) for name in layers],
            layer_norm(make.weights, f"{root}.post_layernorm", hidden, self.layer_norm_eps),
        )

    def _block(self, make: TowerFactory, name: str) -> EncoderBlock:
        hidden, eps = self.hidden_size, self.layer_norm_eps
        qkv = make.qkv(f"{name}.self_attn", hidden, bias=True)
        out = make.linear(f"{name}.self_attn.out_proj", hidden, hidden)
        sizes = hidden, self.intermediate_size, hidden
        return EncoderBlock(
            layer_norm(make.weights, f"{name}.layer_norm1", hidden, eps),
            make.attention(qkv, out, self.num_attention_heads, hidden),
            layer_norm(make.weights, f"{name}.layer_norm2", hidden, eps),
            make.mlp([f"{name}.mlp.fc1", f"{name}.mlp.fc2"], sizes, self.hidden_act),
        )
