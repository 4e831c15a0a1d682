"""Recurrent layers on torch's own operators: the CPU path, and the reference for the GPU's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.attention.recurrent.layer import UNIT_EPS, RecurrentLayer, Scan
from trunkline.workers.attention.recurrent.work import CHUNK
from trunkline.workers.kv_cache.cache import StateCache
from trunkline.workers.kv_cache.spec import StateSpec
from trunkline.workers.scheduler.plan import Plan


class Tokens(NamedTuple):
    """Each is float32 [heads, tokens, any]."""

    q: Tensor
    k: Tensor
    v: Tensor
    decays: Tensor  # logarithms
    strengths: Tensor

    def cut(self, start: int, stop: int) -> "Tokens":
        return Tokens(*(each[:, start:stop] for each in self))


class _Slots:
    """A copy of the slots that hold some of a row's state."""

    def __init__(self, cache: StateCache, row: int, start: int, end: int) -> None:
        planes, _, width = cache.run.shape
        slots = torch.arange(start // width, -(-end // width))
        pages = torch.from_numpy(cache.host_table[row])[slots // planes]
        self._run, self._index = cache.run, (slots % planes, pages.long())
        self.raw = cache.run[self._index].flatten()

    def write(self) -> None:
        self._run[self._index] = self.raw.view(-1, self._run.shape[2])


class Stored:
    """A row's matrix and log, as `StateLayout` has them. The log lies in `recent`."""

    def __init__(self, cache: StateCache, row: int, recent: Tensor) -> None:
        layout = cache.layout
        self.keys, self.updates, self.decays = (
            field.within(recent, layout.inputs.offset)
            for field in (layout.keys, layout.updates, layout.decays)
        )
        self._slots = _Slots(cache, row, layout.matrix.offset, layout.matrix.end)
        self.matrix = layout.matrix.within(self._slots.raw, layout.matrix.offset)

    def write(self, matrix: Tensor) -> None:
        self.matrix.copy_(matrix)
        self._slots.write()


class PlainRecurrence:
    def __init__(self, layers: Sequence[RecurrentLayer], caches: Sequence[StateCache]) -> None:
        self._caches = {layer.index: cache for layer, cache in zip(layers, caches, strict=True)}

    def prepare(self, plan: Plan) -> None:
        self._plan = plan

    def __call__(self, layer: RecurrentLayer, x: Tensor) -> Tensor:
        plan, cache, outputs = self._plan, self._caches[layer.index], []
        spans = x.split_with_sizes(plan.counts.tolist())
        for row, start, span in zip(plan.rows.tolist(), plan.starts.tolist(), spans, strict=True):
            first, channels = cache.layout.inputs.offset, layer.state.channels
            recent = _Slots(cache, row, first, cache.layout.end)
            ring = cache.layout.inputs.within(recent.raw, first)[:, :channels]
            out = _convolve(layer, span[:, :channels], ring, start)
            if layer.scan:
                tokens = _split(layer.state, layer.scan, out, span[:, channels:].float())
                out = self.scan(layer.scan, tokens, Stored(cache, row, recent.raw), start)
                if layer.scan.skip is not None:
                    out += tokens.v * layer.scan.skip[:, None, None]
                out = out.transpose(0, 1).flatten(1)
            recent.write()
            outputs.append(out)
        return torch.cat(outputs).to(x.dtype)

    def scan(self, scan: Scan, tokens: Tokens, stored: Stored, start: int) -> Tensor:
        """[heads, tokens, value_dim]"""
        keys, updates, decays = stored.keys, stored.updates, stored.decays
        count, sharers = tokens.q.shape[1], len(tokens.q) // len(keys[0])
        page, last = divmod(start - 1, PAGE_SIZE)
        if start:
            logged = slice(last + 1)
            k = keys[page % 2, :, logged].repeat_interleave(sharers, dim=0).float()
            sums = decays[page % 2, :, logged, None]
            state = fold(stored.matrix, k, updates[:, logged].float(), sums)
        else:
            state = torch.zeros_like(stored.matrix)

        # The tokens before the last one's page are folded, and the others logged.
        outputs, final = [], (start + count - 1) // PAGE_SIZE
        folded = max(final * PAGE_SIZE - start, 0)
        for first in range(0, folded, CHUNK):
            chunk = tokens.cut(first, min(first + CHUNK, folded))
            out, u, sums = _chunk(scan, state, chunk)
            outputs.append(out)
            state = fold(state, chunk.k, u, sums)
        out, u, sums = _chunk(scan, state, chunk := tokens.cut(folded, count))
        if final == page:
            sums = sums + decays[page % 2, :, last, None, None]
        else:
            stored.write(state)
        places = slice(first := (start + folded) % PAGE_SIZE, first + count - folded)
        keys[final % 2, :, places], updates[:, places] = chunk.k[::sharers], u
        decays[final % 2, :, places] = sums[..., 0]
        return torch.cat([*outputs, out], dim=1)


def _convolve(layer: RecurrentLayer, x: Tensor, ring: Tensor, start: int) -> Tensor:
    taps, end = layer.state.taps, start + len(x)
    before = ring[torch.arange(max(start - taps + 1, 0), start) % len(ring)]
    inputs = functional.pad(torch.cat([before, x]).float(), (0, 0, taps - 1 - len(before), 0))
    ring[torch.arange(start, end)[-len(ring) :] % len(ring)] = x[-len(ring) :]
    out = torch.zeros_like(x, dtype=torch.float32)
    for tap in range(taps):
        out.addcmul_(inputs[tap : tap + len(x)], layer.filters[tap])
    return out if layer.bias is None else out.add_(layer.bias)


def _split(spec: StateSpec, scan: Scan, convolved: Tensor, gates: Tensor) -> Tokens:
    keys = spec.key_heads * spec.key_dim
    qk, v = functional.silu(convolved).tensor_split([2 * keys], dim=1)
    qk, v = qk.unflatten(1, (-1, spec.key_dim)), v.unflatten(1, (spec.heads, -1))
    steps = functional.softplus(gates[:, : spec.heads] + scan.step_bias).clamp(*scan.step_limits)
    if scan.delta:
        qk = qk * (qk.square().sum(2, keepdim=True) + UNIT_EPS).rsqrt()
        qk[:, : spec.key_heads] *= spec.key_dim**-0.5
    q, k = qk.repeat_interleave(spec.heads // spec.key_heads, dim=1).chunk(2, dim=1)
    strengths = gates[:, spec.heads :].sigmoid() if scan.delta else steps
    parts = q, k, v, (steps * scan.rates)[..., None], strengths[..., None]
    return Tokens(*(each.transpose(0, 1) for each in parts))


def _chunk(scan: Scan, state: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs of tokens that follow `state`, their updates, and their decays summed."""
    q, k, v, decays, strengths = tokens
    sums = decays.cumsum(1)
    later = torch.ones(2 * [q.shape[1]], dtype=torch.bool, device=q.device).triu(1)
    between = (sums - sums.mT).masked_fill(later, -math.inf).exp()  # [heads, to, from]
    if scan.delta:  # each update depends on those before it, by a triangular system
        errors = strengths * (v - sums.exp() * (k @ state.mT))
        overlaps = strengths * (k @ k.mT) * between
        u = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    else:
        u = strengths * v
    return sums.exp() * (q @ state.mT) + ((q @ k.mT) * between) @ u, u, sums


def fold(state: Tensor, k: Tensor, u: Tensor, sums: Tensor) -> Tensor:
    total = sums[:, -1:]
    return (state * total.exp()).baddbmm_((u * (total - sums).exp()).mT, k)
