"""The layers that keep a recurrent state, and how checkpoints store them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.shared.child import StartupError
from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.attention.recurrent.layer import RecurrentLayer, Scan
from trunkline.workers.kernels.interface import Kernels
from trunkline.workers.kv_cache.spec import StateSpec
from trunkline.workers.layers.factory import Factory
from trunkline.workers.layers.parts import Projection
from trunkline.workers.layers.products import Reorder, biases_of, matrices_of
from trunkline.workers.layers.quant import QuantInput
from trunkline.workers.parallel.group import Group
from trunkline.workers.parallel.shares import feature_share, head_share
from trunkline.workers.weights.allocator import Allocator
from trunkline.workers.weights.checkpoint import Part


@dataclass(frozen=True, slots=True)
class GatedNorm:
    kernels: Kernels
    weight: Tensor
    eps: float
    group: int  # features that are normed together
    gate_first: bool

    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        return self.kernels.gated_norm(x, gate, self.weight, self.eps, self.group, self.gate_first)


@dataclass(frozen=True, slots=True)
class SpanningNorm:
    """Mamba's gated norm where ranks outnumber its groups, so that each has only part of one."""

    weight: Tensor
    eps: float
    size: int  # a whole group's features
    own: int
    groups: int
    ranks: Group

    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        gated = functional.silu(gate.float()).mul_(x)
        means = gated.square().sum(1, keepdim=True).div_(self.size)
        means = self.ranks.all_reduce(functional.pad(means, (self.own, self.groups - self.own - 1)))
        gated *= (means[:, self.own, None] + self.eps).rsqrt_()
        return gated.mul_(self.weight).to(x.dtype)


@dataclass(frozen=True, slots=True)
class GatedScan:
    layer: RecurrentLayer
    project: Projection  # to the gate, and then the layer's input
    norm: GatedNorm | SpanningNorm
    out: Projection
    group: Group
    input: QuantInput | None

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        spec = self.layer.state
        gate, x = self.project(x).tensor_split([spec.heads * spec.value_dim], dim=1)
        return self.group.all_reduce(self.out(self.norm(batch.recur(self.layer, x), gate)))


@dataclass(frozen=True, slots=True)
class ShortConvolution:
    layer: RecurrentLayer
    project: Projection  # to the input's gate, the output's gate and the input
    out: Projection
    group: Group
    input: QuantInput | None

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        before, after, x = self.project(x).chunk(3, dim=1)
        return self.group.all_reduce(self.out(batch.recur(self.layer, before * x).mul_(after)))


class ScanShape(NamedTuple):
    """Of the whole layer."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.keys + self.values

    def share(self, group: Group) -> tuple[range, range, StateSpec]:
        """A rank's heads, key heads and state. Ranks divide the heads as they do attention's."""
        if self.heads % self.key_heads:
            raise StartupError(
                f"config.json is wrong: {self.heads} recurrent heads cannot form {self.key_heads} "
                "equal groups."
            )
        own, own_keys = head_share(self.heads, self.key_heads, group.rank, group.size)
        held = self._replace(heads=len(own), key_heads=len(own_keys))
        return own, own_keys, StateSpec(held.channels, self.taps, *held[:4])


def delta_rule(
    make: Factory, name: str, index: int, shape: ScanShape, eps: float, *, interleaved: bool
) -> GatedScan:
    (own, own_keys, spec), weights = shape.share(make.group), make.weights
    features = _features(own, shape.value_dim)
    qkv = [_features(own_keys, shape.key_dim, start) for start in (0, shape.keys)]
    qkv.append(_features(own, shape.value_dim, 2 * shape.keys))
    if interleaved:
        projections, reorder = _interleaved(name, make.hidden, shape, own, own_keys)
    else:
        reorder, projections = None, [
            Part(f"{name}.in_proj_z", (shape.values, make.hidden), features),
            *(Part(f"{name}.in_proj_qkv", (shape.channels, make.hidden), rows) for rows in qkv),
            *(Part(f"{name}.in_proj_{x}", (shape.heads, make.hidden), own) for x in "ab"),
        ]  # fmt: skip
    project, reader = make.reader(projections, False, reorder)
    filters, _ = _convolution(weights, f"{name}.conv1d", (shape.channels, shape.taps), qkv, False)
    scan = Scan(True, *_decay(weights, name, shape.heads, own))
    norm_weight = make.vector(f"{name}.norm.weight", shape.value_dim)
    return GatedScan(
        RecurrentLayer(index, spec, filters, scan=scan),
        project,
        GatedNorm(weights.kernels, norm_weight, eps, shape.value_dim, gate_first=False),
        make.to_hidden(f"{name}.out_proj", shape.values, features, bias=False),
        make.group,
        reader,
    )


def mamba(
    make: Factory,
    name: str,
    index: int,
    shape: ScanShape,
    eps: float,
    *,
    step_limits: tuple[float, float],
    bias: bool,
    conv_bias: bool,
) -> GatedScan:
    """Mamba-2, whose groups are key heads. It stores the gate, V, K, Q and the step, in turn."""
    (own, own_keys, spec), weights = shape.share(make.group), make.weights
    values, channels, features = shape.values, shape.channels, _features(own, shape.value_dim)
    qkv = [_features(own_keys, shape.key_dim, values + start) for start in (shape.keys, 0)]
    qkv.append(features)
    rows = features, *(_features(at, 1, values) for at in qkv), _features(own, 1, values + channels)
    whole = values + channels + shape.heads, make.hidden
    project, reader = make.reader([Part(f"{name}.in_proj", whole, at) for at in rows], bias)
    convolution = _convolution(weights, f"{name}.conv1d", (channels, shape.taps), qkv, conv_bias)
    skip = weights.tensor([Part(f"{name}.D", (shape.heads,), own)], torch.float32)
    scan = Scan(False, *_decay(weights, name, shape.heads, own), step_limits, skip)

    norm_weight = weights.tensor([Part(f"{name}.norm.weight", (values,), features)])
    size, norm = values // shape.key_heads, None
    if make.group.size > shape.key_heads:
        norm = SpanningNorm(norm_weight, eps, size, own_keys.start, shape.key_heads, make.group)
    return GatedScan(
        RecurrentLayer(index, spec, *convolution, scan),
        project,
        norm or GatedNorm(weights.kernels, norm_weight, eps, size, gate_first=True),
        make.to_hidden(f"{name}.out_proj", values, features, bias),
        make.group,
        reader,
    )


def short_convolution(
    make: Factory, name: str, index: int, taps: int, *, bias: bool
) -> ShortConvolution:
    hidden = make.hidden
    own = feature_share(hidden, make.group.rank, make.group.size)
    thirds = (_features(own, 1, third * hidden) for third in range(3))
    parts = [Part(f"{name}.in_proj", (3 * hidden, hidden), rows) for rows in thirds]
    project, reader = make.reader(parts, bias)
    convolution = _convolution(make.weights, f"{name}.conv", (hidden, taps), [own], bias)
    layer = RecurrentLayer(index, StateSpec(len(own), taps), *convolution)
    out = make.to_hidden(f"{name}.out_proj", hidden, own, bias)
    return ShortConvolution(layer, project, out, make.group, reader)


def _interleaved(
    name: str, hidden: int, shape: ScanShape, own: range, own_keys: range
) -> tuple[list[Part], Reorder | None]:
    """Qwen3-Next stores Q, K, V and the gate key head by key head, and so strength and step."""
    served = shape.heads // shape.key_heads
    ours = _features(own, 1, -own_keys.start * served)[:served]  # of each key head's

    def fields(size: int, start: int) -> list[range]:
        return [_features(ours, size, start + at * served * size) for at in range(2)]

    q, k = range(shape.key_dim), range(shape.key_dim, 2 * shape.key_dim)
    (v, gate), (strength, step) = fields(shape.value_dim, k.stop), fields(1, 0)
    parts, order = list[Part](), list[int]()
    for layer, rows, wanted in (
        (f"{name}.in_proj_qkvz", shape.channels + shape.values, (gate, q, k, v)),
        (f"{name}.in_proj_ba", 2 * shape.heads, (step, strength)),
    ):
        held = _features(own_keys, stride := rows // shape.key_heads)
        if len(own_keys) == 1:  # which other ranks may have some heads of
            parts += [Part(layer, (rows, hidden), _features(at, 1, held.start)) for at in wanted]
        else:
            parts.append(Part(layer, (rows, hidden), held))
            starts = range(len(order), len(order) + len(held), stride)
            order += [start + row for at in wanted for start in starts for row in at]

    def reorder(rows: Tensor) -> None:
        rows.copy_(rows[order])

    return parts, reorder if order else None


def _convolution(
    weights: Allocator, name: str, shape: tuple[int, int], channels: Sequence[range], bias: bool
) -> tuple[Tensor, Tensor | None]:
    layers = [Part(name, shape, rows) for rows in channels]
    return weights.columns(matrices_of(layers)), weights.tensor(biases_of(layers)) if bias else None


def _decay(weights: Allocator, name: str, heads: int, own: range) -> tuple[Tensor, Tensor]:
    """A scan's rates, and its step's bias."""
    rates, bias = (Part(f"{name}.{tensor}", (heads,), own) for tensor in ("A_log", "dt_bias"))
    return (
        weights.derived(rates, lambda logarithms: -logarithms.exp(), torch.float32),
        weights.tensor([bias], torch.float32),
    )


def _features(heads: range, size: int, start: int = 0) -> range:
    return range(start + heads.start * size, start + heads.stop * size)
