"""Multi-head latent attention (MLA). A token's keys and values are cached as one short vector.

Each head's key and value are linear in that vector, so neither is ever made: the key's matrix is
applied to the query, and the value's to the result.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.kv_cache.spec import CacheSpec
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.indexer import Indexer
from trunkline.workers.layers.parts import Norm, Projection
from trunkline.workers.layers.quant import QuantInput
from trunkline.workers.layers.rope import Rope, neighbours_to_halves
from trunkline.workers.parallel.group import Group
from trunkline.workers.parallel.shares import head_share
from trunkline.workers.weights.checkpoint import Part


@dataclass(frozen=True, kw_only=True)
class Latents:
    """What a family says about its latent attention."""

    heads: int
    q_rank: int | None  # None: queries come straight from the input
    kv_rank: int
    unrotated: int  # features of each query and key, before those that RoPE turns
    values: int  # features of each value
    rope: Rope
    interleaved: bool  # RoPE pairs neighbours, not halves
    scale: float
    kv_scale: float = 1.0  # on the normed latent
    bias: bool = False
    norm_eps: float = 1e-6

    def pair_halves(self, rows: Tensor) -> None:
        """Reorder the rotated features that end [heads, features, ...] for our RoPE."""
        if self.interleaved:
            neighbours_to_halves(rows[:, -self.rope.head_dim :])


@dataclass(frozen=True, slots=True)
class LatentAttention:
    layer: AttentionLayer
    compress: Projection  # to the queries or their latent, then the KV latent, then the rotated key
    expand_q: tuple[Norm, Projection] | None
    kv_norm: Norm
    keys: Tensor  # [heads, unrotated, latent]
    values: Tensor  # [heads, latent, value features]
    out: Projection
    group: Group
    input: QuantInput | None = None
    indexer: Indexer | None = None

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        tokens, width = len(x), self.layer.cache.head_dim
        heads, unrotated, latent = self.keys.shape
        compressed = self.compress(x)
        q, kv = compressed[:, :-width], compressed[:, -width:]
        if self.expand_q is not None:
            norm, linear = self.expand_q
            q = norm.apply(q.contiguous())
            if self.indexer is not None:
                self.indexer(x, q, batch)
            q = linear(q)
        q = q.unflatten(1, (heads, -1)).transpose(0, 1)  # [heads, tokens, features]

        qkv = x.new_empty((tokens, heads + 1, width))
        by_head = qkv.transpose(0, 1)
        torch.bmm(q[..., :unrotated], self.keys, out=by_head[:heads, :, :latent])
        by_head[:heads, :, latent:] = q[..., unrotated:]
        by_head[heads, :, :latent] = self.kv_norm.apply(kv[:, :latent].contiguous())
        by_head[heads, :, latent:] = kv[:, latent:]
        mixed = batch.attend(self.layer, qkv.flatten(1)).unflatten(1, (heads, latent))

        values = x.new_empty((tokens, heads, self.values.shape[2]))
        torch.bmm(mixed.transpose(0, 1), self.values, out=values.transpose(0, 1))
        return self.group.all_reduce(self.out(values.flatten(1)))


def latent_attention(make: Factory, name: str, index: int, shape: Latents) -> LatentAttention:
    """Ranks divide the heads. Each computes and caches the whole latent."""
    own, _ = head_share(shape.heads, 1, make.group.rank, make.group.size)
    rank, width = shape.kv_rank, shape.kv_rank + shape.rope.head_dim

    def heads_of(layer: str, features: int, inputs: int) -> Part:
        rows = range(own.start * features, own.stop * features)
        return Part(f"{name}.{layer}", (shape.heads * features, inputs), rows)

    def norm(layer: str, size: int, scale: float = 1) -> Norm:
        part = Part(f"{name}.{layer}.weight", (size,), range(size))
        return Norm(
            make.weights.kernels, make.weights.derived(part, lambda x: x * scale), shape.norm_eps
        )

    def pair_queries(rows: Tensor) -> None:
        shape.pair_halves(rows.unflatten(0, (len(own), -1)))

    def pair_compressed(rows: Tensor) -> None:
        shape.pair_halves(rows[None])
        if shape.q_rank is None:
            pair_queries(rows[:-width])

    q_features = shape.unrotated + shape.rope.head_dim
    if shape.q_rank is None:
        q, expand_q = heads_of("q_proj", q_features, make.hidden), None
    else:
        q = Part(f"{name}.q_a_proj", (shape.q_rank, make.hidden), range(shape.q_rank))
        q_b = heads_of("q_b_proj", q_features, shape.q_rank)
        expand_q = norm("q_a_layernorm", shape.q_rank), make.linear([q_b], False, pair_queries)
    kv = Part(f"{name}.kv_a_proj_with_mqa", (width, make.hidden), range(width))
    kv_b = heads_of("kv_b_proj.weight", shape.unrotated + shape.values, rank)
    by_head = make.weights.tensor([kv_b]).view(len(own), -1, rank)
    outputs = range(own.start * shape.values, own.stop * shape.values)
    rope = make.table(shape.rope)
    compress, reader = make.reader([q, kv], shape.bias, pair_compressed)
    return LatentAttention(
        AttentionLayer(index, len(own), CacheSpec(1, width, latent=rank), shape.scale, rope),
        compress,
        expand_q,
        norm("kv_a_layernorm", rank, shape.kv_scale),
        by_head[:, : shape.unrotated],
        by_head[:, shape.unrotated :].mT,
        make.to_hidden(f"{name}.o_proj", shape.heads * shape.values, outputs, shape.bias),
        make.group,
        reader,
    )
