"""Gemma 4: layers like its text model's, over an image of any shape, and each block's mean.

In the small models, every product's inputs and outputs are clamped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from trunkline.workers.device.transfer import upload
from trunkline.workers.kernels.interface import Kernels
from trunkline.workers.layers.encoder import EncoderBlock, EncoderMlp, HiddenAct
from trunkline.workers.layers.parts import Linear, Norm, Projection, SideBySide
from trunkline.workers.layers.rope import Positive
from trunkline.workers.models.family import Count, Family, Size
from trunkline.workers.models.gemma4 import Gemma4
from trunkline.workers.models.vision.config import Rotary, Vision
from trunkline.workers.models.vision.factory import (
    AxialRope,
    Normalization,
    PerChannel,
    TowerFactory,
)
from trunkline.workers.models.vision.interface import Tower, TwoWay
from trunkline.workers.models.vision.tower import Patches, Patching
from trunkline.workers.weights.checkpoint import Part

_LIMITS = ("input_min", "input_max", "output_min", "output_max")
_MOST_OUTPUTS = 1120  # the largest `max_soft_tokens` that its processor takes


@dataclass(frozen=True, slots=True)
class _Clamped:
    product: Linear
    limits: Sequence[Tensor]  # [1] each

    def __call__(self, x: Tensor) -> Tensor:
        return self.product(x.clamp(*self.limits[:2])).clamp_(*self.limits[2:])

    def gated(self, x: Tensor) -> Tensor:
        return self.product.kernels.gate(self(x))


@dataclass(frozen=True, slots=True)
class _Normed:
    product: Projection
    norm: Callable[[Tensor], Tensor]
    kernels: Kernels

    def __call__(self, x: Tensor) -> Tensor:
        return self.norm(self.product(x))

    def gated(self, x: Tensor) -> Tensor:
        return self.kernels.gate(self(x))


@dataclass(frozen=True, slots=True)
class _HeadNorms:
    """An RMSNorm of each head of Q, K and V."""

    weights: Tensor  # [2, 1, head_dim] V's has none
    eps: float

    def __call__(self, qkv: Tensor) -> Tensor:
        size = self.weights.shape[2]
        normed = torch.rms_norm(qkv.view(len(qkv), 3, -1, size), [size], None, self.eps)
        normed[:, :2].mul_(self.weights)
        return normed.flatten(1)


@dataclass(frozen=True, slots=True)
class _Network:
    embed: Linear
    positions: Sequence[Tensor]  # [places, hidden] of columns, and of rows
    rope: AxialRope
    blocks: Sequence[EncoderBlock]
    standard: Sequence[Tensor]  # float32 [hidden] a bias and a scale, or neither
    eps: float
    projection: Linear

    def __call__(self, patches: Patches) -> Tensor:
        pixels = patches.values.view(len(patches.values), 3, -1).mT.flatten(1)  # channels last
        x, residual = self.embed(pixels.mul(2).sub_(1)), None
        places = upload(patches.places()[:, ::-1].copy(), x.device)  # the column comes first
        for table, place in zip(self.positions, places.T, strict=True):
            x += table.index_select(0, place)
        turns = self.rope.turns(places)
        for block in self.blocks:
            x, residual = block(x, residual, patches.sequences, turns)
        assert residual is not None
        blocks = x.add_(residual).unflatten(0, (-1, patches.patching.merge**2))
        means = blocks.mean(1, dtype=torch.float32).mul_(x.shape[1] ** 0.5)
        if self.standard:
            means.sub_(self.standard[0]).mul_(self.standard[1])
        return self.projection(torch.rms_norm(means, x.shape[1:], None, self.eps).to(x.dtype))


class _Encoder(Rotary, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 16
    num_attention_heads: Size = 12
    head_dim: Size = 64
    hidden_activation: HiddenAct = "gelu_pytorch_tanh"
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 100.0
    patch_size: Size = 16
    pooling_kernel_size: Size = 3
    position_embedding_size: Size = 10_240
    use_clipped_linears: bool = False
    standardize: bool = False

    def block(self, make: TowerFactory, name: str) -> EncoderBlock:
        hidden, size, eps = self.hidden_size, self.intermediate_size, self.rms_norm_eps
        heads, attended = self.num_attention_heads, self.num_attention_heads * self.head_dim

        def norm(kind: str) -> Norm:
            return make.norm(f"{name}.{kind}_layernorm", hidden, eps)

        def ending(layer: str, inputs: int, kind: str) -> _Normed:
            last = self._product(make, [Part(f"{name}.{layer}", (hidden, inputs), range(hidden))])
            return _Normed(last, norm(kind).apply, make.kernels)

        qkv = self._qkv(make, f"{name}.self_attn")
        out = ending("self_attn.o_proj", attended, "post_attention")
        both = [Part(f"{name}.mlp.{x}_proj", (size, hidden), range(size)) for x in ("gate", "up")]
        up, down = self._product(make, both), ending("mlp.down_proj", size, "post_feedforward")
        return EncoderBlock(
            norm("input"),
            replace(make.attention(qkv, out, heads, attended), scale=1),
            norm("pre_feedforward"),
            EncoderMlp(make.kernels, up, self.hidden_activation, down, gated=True),
        )

    def _qkv(self, make: TowerFactory, name: str) -> _Normed:
        """Its RoPE pairs the halves of each half of a head, so the middle quarters swap places."""
        size, rows = self.head_dim, self.num_attention_heads * self.head_dim
        order = torch.arange(rows).view(-1, 2, 2, size // 4).transpose(1, 2).flatten()
        layers = [
            Part(f"{name}.{x}_proj", (rows, self.hidden_size), range(rows), row_order=own)
            for x, own in [("q", order), ("k", order), ("v", None)]
        ]
        norms = [
            Part(f"{name}.{x}_norm.weight", (size,), range(size), row_order=order[:size])
            for x in "qk"
        ]
        norm = _HeadNorms(make.weights.tensor(norms).view(2, 1, size), self.rms_norm_eps)
        return _Normed(self._product(make, layers), norm, make.kernels)

    def _product(self, make: TowerFactory, layers: Sequence[Part]) -> Projection:
        inner = [replace(layer, name=f"{layer.name}.linear") for layer in layers]
        if not self.use_clipped_linears:
            return make.fused(inner, bias=False)
        runs = []
        for layer, matrix in zip(layers, inner, strict=True):
            limits = [Part(f"{layer.name}.{limit}", (1,), range(1)) for limit in _LIMITS]
            product = make.fused([matrix], bias=False)
            runs.append(_Clamped(product, make.weights.tensor(limits).split(1)))
        return runs[0] if len(runs) == 1 else SideBySide(make.kernels, (*runs,))


class _Normalization(Normalization, kw_only=True):
    do_normalize: bool = False
    image_mean: PerChannel = 0.0
    image_std: PerChannel = 1.0


class Gemma4Vision(Vision, kw_only=True):
    normalization: ClassVar[type[Normalization]] = _Normalization

    vision_config: _Encoder
    image_token_id: Count = 258_880

    def build(self, make: TowerFactory, text: Family) -> Tower:
        assert isinstance(text, Gemma4)
        config, hidden, width = self.vision_config, self.vision_config.hidden_size, text.hidden_size
        table, most = "patch_embedder.position_embedding_table", config.position_embedding_size
        root, pixels = "vision_tower", 3 * config.patch_size**2
        tables = Part(f"{root}.{table}", (2, most, hidden), range(most))
        standard = [Part(f"{root}.std_{x}", (hidden,), range(hidden)) for x in ("bias", "scale")]
        layers = (f"{root}.encoder.layers.{index}" for index in range(config.num_hidden_layers))
        network = _Network(
            make.linear(f"{root}.patch_embedder.input_proj", hidden, pixels, bias=False),
            [make.weights.tensor([replace(tables, expert=axis)]) for axis in range(2)],
            make.rope(config.theta, config.head_dim),
            [config.block(make, name) for name in layers],
            [make.weights.tensor([each], torch.float32) for each in standard if config.standardize],
            config.rms_norm_eps,
            make.linear("embed_vision.embedding_projection", width, hidden, bias=False),
        )
        merge = config.pooling_kernel_size
        patching = Patching(config.patch_size, merge, most=most, most_outputs=_MOST_OUTPUTS)
        two_way: TwoWay = "windowed" if text.use_bidirectional_attention == "vision" else "none"
        return make.tower(network, patching, self.image_token_id, width, two_way=two_way)
