"""Attention with keys and values for each head: its projections and norms, divided among ranks."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.kernels.interface import Kernels
from trunkline.workers.kv_cache.spec import CacheSpec
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.parts import Projection
from trunkline.workers.layers.quant import QuantInput
from trunkline.workers.layers.rope import Rope, Temperature, neighbours_to_halves
from trunkline.workers.parallel.group import Group
from trunkline.workers.parallel.shares import head_share
from trunkline.workers.weights.checkpoint import Part


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


class QkNorm(NamedTuple):
    """An RMSNorm of the queries and one of the keys, before RoPE."""

    eps: float
    name: str | None = "norm"  # after `q_` and `k_`; None if they have no weights
    offset: float = 0  # added to the weights
    across_heads: bool = False  # else of each head
    values: bool = False  # whether each head of values gets one too, without weights


@dataclass(frozen=True, slots=True)
class NormAcrossHeads:
    """Of all a token's queries, and of all its keys. Ranks add up their squares."""

    weights: tuple[Tensor, Tensor]  # of this rank's queries and keys
    shares: Tensor  # float32 [2, 1, 1] what each of its squares counts toward the mean
    eps: float
    group: Group

    def __call__(self, qkv: Tensor) -> None:
        parts = qkv.tensor_split([*accumulate(map(len, self.weights))], dim=1)[:2]
        lengths = [each.norm(dim=1, keepdim=True, dtype=torch.float32) for each in parts]
        means = self.group.all_reduce(torch.stack(lengths).square_().mul_(self.shares))
        inverses = means.add_(self.eps).rsqrt_()
        for part, inverse, weight in zip(parts, inverses, self.weights, strict=True):
            torch.mul(part * inverse, weight, out=part)


@dataclass(frozen=True, slots=True)
class Attention:
    layer: AttentionLayer
    qkv: Projection
    out: Projection
    group: Group
    input: QuantInput | None = None
    gating: Kernels | None = None  # if `qkv` begins with a gate for the output
    norm: NormAcrossHeads | None = None

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        layer, x = self.layer, self.qkv(x)
        if self.norm is not None:
            self.norm(x)
        if self.gating is None:
            x = batch.attend(layer, x)
        else:
            gate, qkv = x.tensor_split([layer.heads * layer.cache.head_dim], dim=1)
            x = self.gating.sigmoid_gate(batch.attend(layer, qkv), gate)
        return self.group.all_reduce(self.out(x))


def self_attention(
    make: Factory,
    name: str,
    index: int,
    shape: Heads,
    *,
    rope: Rope | None,
    inputs: int | None = None,  # if not the hidden size
    interleaved: bool = False,  # RoPE pairs neighbours, not halves
    temperature: Temperature | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    window: int | None = None,
    chunked: bool = False,
    qkv_bias: bool = False,
    out_bias: bool = False,
    qk_norm: QkNorm | None = None,
    sinks: bool = False,
    gated: bool = False,  # each head's rows of `q_proj` are followed by those of its output's gate
    fused: bool = False,  # Q, K and V are stored as one `qkv_proj`
    value_name: str = "v_proj",
    out_name: str = "o_proj",
    kv_of: AttentionLayer | None = None,  # an earlier layer, whose K and V this one reads
) -> Attention:
    heads, kv_heads, head_dim = shape
    own, own_kv = head_share(heads, kv_heads, make.group.rank, make.group.size)
    q_rows, inputs = (1 + gated) * head_dim, inputs or make.hidden
    projections = [
        Part(f"{name}.q_proj", (heads * q_rows, inputs), _rows(own, q_rows)),
        Part(f"{name}.k_proj", (kv_heads * head_dim, inputs), _rows(own_kv, head_dim)),
        Part(f"{name}.{value_name}", (kv_heads * head_dim, inputs), _rows(own_kv, head_dim)),
    ][: 1 if kv_of else 3]
    slides = window is not None and 0 < window < make.positions
    own_sinks = Part(f"{name}.sinks", (heads,), own)
    layer = AttentionLayer(
        index=index,
        heads=len(own),
        cache=CacheSpec(len(own_kv), head_dim, window if slides else None, 0, chunked and slides),
        windowed=bool(window),
        scale=head_dim**-0.5 if scale is None else scale,
        rope=None if rope is None else make.table(rope),
        sinks=make.weights.tensor([own_sinks], torch.float32) if sinks else None,
        kv_scales=kv_of.kv_scales if kv_of else make.weights.cache_scales(name, kv_heads, own_kv),
        q_scales=None if temperature is None else make.table(temperature),
        soft_cap=soft_cap,
    )
    if kv_of:
        layer = replace(layer, index=kv_of.index, stores=False)
    across = None
    if qk_norm and qk_norm.across_heads:
        across = _norm_across_heads(make, name, shape, qk_norm)
    elif qk_norm:
        layer = _with_norms(make, name, layer, qk_norm)

    def gates_first(rows: Tensor) -> None:
        pairs = rows[: len(own) * q_rows]
        pairs.copy_(pairs.unflatten(0, (-1, 2, head_dim)).transpose(0, 1).flip(0).flatten(0, 2))

    def pair_halves(rows: Tensor) -> None:
        assert rope is not None
        by_head = rows.unflatten(0, (-1, head_dim))
        neighbours_to_halves(by_head[: len(own) + len(own_kv), : rope.head_dim])

    reorder = gates_first if gated else pair_halves if interleaved and rope else None
    stored = _fused(f"{name}.qkv_proj", projections) if fused else projections
    qkv, reader = make.reader(stored, qkv_bias, reorder)
    out = make.to_hidden(f"{name}.{out_name}", heads * head_dim, _rows(own, head_dim), out_bias)
    gating = make.weights.kernels if gated else None
    return Attention(layer, qkv, out, make.group, reader, gating, across)


def _rows(heads: range, size: int, start: int = 0) -> range:
    return range(start + heads.start * size, start + heads.stop * size)


def _fused(name: str, layers: list[Part]) -> list[Part]:
    """The same rows, of a tensor that holds these layers one below the other."""
    *starts, height = accumulate((layer.shape[0] for layer in layers), initial=0)
    return [
        Part(name, (height, layer.shape[1]), _rows(layer.rows, 1, start))
        for layer, start in zip(layers, starts, strict=True)
    ]


def _with_norms(make: Factory, name: str, layer: AttentionLayer, norm: QkNorm) -> AttentionLayer:
    def weight(of: str) -> Tensor:
        size, weights = layer.cache.head_dim, make.weights
        if norm.name is None:
            return weights.constant(torch.ones(size, dtype=weights.dtype, device=weights.device))
        return make.norm_weight(f"{name}.{of}_{norm.name}", size, norm.offset)

    layer = replace(layer, q_norm=weight("q"), norm_eps=norm.eps)
    return replace(layer, k_norm=weight("k"), v_norm=norm.values) if layer.stores else layer


def _norm_across_heads(make: Factory, name: str, shape: Heads, norm: QkNorm) -> NormAcrossHeads:
    group, (heads, kv_heads, size) = make.group, shape
    everyones = [head_share(heads, kv_heads, rank, group.size) for rank in range(group.size)]
    own, own_kv = everyones[group.rank]
    copies = sum(kv == own_kv for _, kv in everyones)
    q, k = (
        make.weights.tensor([Part(f"{name}.{x}_{norm.name}.weight", (count * size,), rows)])
        for x, count, rows in [("q", heads, _rows(own, size)), ("k", kv_heads, _rows(own_kv, size))]
    )
    counts = torch.tensor([heads * size, kv_heads * size * copies], device=make.weights.device)
    return NormAcrossHeads((q, k), make.weights.constant(1 / counts.view(2, 1, 1)), norm.eps, group)
