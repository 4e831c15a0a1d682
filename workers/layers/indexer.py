"""The indexer of sparse attention: small heads with one key, which choose what a token sees."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.kv_cache.spec import CacheSpec
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.moe import Float32Linear
from trunkline.workers.layers.parts import Projection
from trunkline.workers.layers.products import biases_of, matrices_of, reordered
from trunkline.workers.layers.rope import Rope, neighbours_to_halves
from trunkline.workers.weights.checkpoint import Part

NORM_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class Indexing:
    """What a family says about its indexers."""

    heads: int
    head_dim: int
    q_rank: int
    top: int  # tokens that it chooses
    rope: Rope  # which turns a head's first features
    interleaved: bool


@dataclass(frozen=True, slots=True)
class Indexer:
    layer: AttentionLayer
    queries: Projection
    key: Projection
    key_norm: tuple[Tensor, Tensor]  # a LayerNorm's weight and bias
    weights: Float32Linear  # of the heads. Constant factors are left out, as they change no choice

    def __call__(self, x: Tensor, q_latent: Tensor, batch: ForwardBatch) -> None:
        key = self.key(x)
        key = functional.layer_norm(key, key.shape[1:], *self.key_norm, NORM_EPS)
        batch.choose(self.layer, torch.cat([self.queries(q_latent), key], dim=1), self.weights(x))


def indexer(make: Factory, name: str, index: int, shape: Indexing) -> Indexer:
    """Every rank has all of it, so all make the same choice."""
    size, rotated = shape.head_dim, shape.rope.head_dim

    def as_latent(rows: Tensor) -> None:
        """Put the rotated features last, where latent attention has them."""
        heads = rows.unflatten(0, (-1, size))
        if shape.interleaved:
            neighbours_to_halves(heads[:, :rotated])
        heads.copy_(heads.roll(-rotated, 1))

    def whole(layer: str, *sizes: int) -> list[Part]:
        return [Part(f"{name}.{layer}", sizes, range(sizes[0]))]

    norm = reordered(whole("k_norm", size), as_latent)
    weights = matrices_of(whole("weights_proj", shape.heads, make.hidden))
    cache = CacheSpec(1, size, latent=size - rotated)
    return Indexer(
        AttentionLayer(~index, shape.heads, cache, 1.0, make.table(shape.rope), top=shape.top),
        make.linear(whole("wq_b", shape.heads * size, shape.q_rank), False, as_latent),
        make.linear(whole("wk", size, make.hidden), False, as_latent),
        (make.weights.tensor(matrices_of(norm)), make.weights.tensor(biases_of(norm))),
        Float32Linear(make.weights.tensor(weights, torch.float32), None),
    )
