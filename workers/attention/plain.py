"""Paged attention on torch's own operators: the CPU path, and the reference for the GPU's.

A step's spans are sorted into a few batches of like shape. Each batch gathers its keys and values
from the cache and makes one attention call, so padding stays small however uneven the step is.
Short spans that follow one long prefix make a batch that gathers it once.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.attention.interface import Caches
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.attention.sharing import find_shared
from trunkline.workers.kv_cache.cache import LayerCache
from trunkline.workers.scheduler.plan import Flags, Ints, Plan

_MAX_QUERIES = 128  # longer spans are cut, so that early queries skip the keys after them
_MAX_GATHERED = 4096  # keys in a batch of several spans, which then stay in the CPU's cache
_FREE_PADDING = 48  # keys; reading these costs less than another call would
_MIN_SHARED = 1024  # keys; spans with a shorter prefix take no more calls in batches of like shape
_MIN_SHARERS = 4  # a span shares a call only if so many like it would fit in one


@dataclass(frozen=True, slots=True)
class Batch:
    """Spans padded to one shape. Padding repeats a span's own last query and key."""

    queries: Tensor  # [spans * width] indices into the step's tokens
    slots: Tensor  # [spans * keys]
    mask: Tensor  # [spans, 1, width, keys] added to the scores


@dataclass(frozen=True, slots=True)
class Layout:
    batches: list[Batch]
    order: Tensor | None  # [tokens] each token's place in the batches' output, unless its own
    slots: Tensor  # [tokens] where its K and V go


class Slots(NamedTuple):
    """A layer's cache as one matrix, of which some rows are tokens and the rest lie in its gaps."""

    matrix: Tensor  # [any, keys then values]
    page_rows: int  # from one page to the next
    token_rows: int

    @classmethod
    def of(cls, pages: Tensor) -> "Slots":
        page, values = pages.stride(0), pages.shape[2]
        row = math.gcd(page, values)
        rows = ((len(pages) - 1) * page + (PAGE_SIZE - 1) * values) // row + 1
        return cls(pages.as_strided((rows, values), (row, 1)), page // row, values // row)


class PlainAttention:
    graphable = False

    def __init__(self, layers: Sequence[AttentionLayer], caches: Caches) -> None:
        self._window, self._chunked = layers[0].cache.window, layers[0].cache.chunked
        self._caches = caches
        self._slots = {index: Slots.of(cache.pages) for index, cache in caches.items()}
        self._device = caches[layers[0].index].pages.device
        # Of this step, made for the first layer that needs them.
        self._layouts: dict[tuple[int, int, int, bool], Layout] = {}
        self._rotations: dict[int, tuple[Tensor, Tensor]] = {}

    def prepare(self, plan: Plan) -> None:
        self._plan = plan
        self._layouts.clear()
        self._rotations.clear()

    def __call__(self, layer: AttentionLayer, qkv: Tensor, batch: ForwardBatch) -> Tensor:
        self._norm_and_rotate(layer, qkv, batch.positions)
        split = layer.heads * layer.cache.head_dim
        q, kv = qkv.split_with_sizes([split, qkv.shape[1] - split], dim=1)
        own, slots = self._caches[layer.index], self._slots[layer.index]
        last_seen = batch.last_seen(layer)
        key = own.group, slots.page_rows, slots.token_rows, last_seen is None
        if key not in self._layouts:
            self._layouts[key] = self.lay_out(own, slots, qkv.dtype, last_seen)
        layout, cache = self._layouts[key], slots.matrix
        if layer.stores and cache.dtype.itemsize == 1:  # torch cannot scatter FP8
            cache.view(torch.uint8).index_copy_(0, layout.slots, narrow(layer, kv, cache.dtype))
        elif layer.stores:
            cache.index_copy_(0, layout.slots, kv.to(cache.dtype))

        if not layer.attends:
            return q
        if layout.order is None:
            return _attend(layer, q, cache, layout.batches[0])
        outputs = [
            _attend(layer, q.index_select(0, each.queries), cache, each) for each in layout.batches
        ]
        return torch.cat(outputs).index_select(0, layout.order)

    def _norm_and_rotate(self, layer: AttentionLayer, qkv: Tensor, positions: Tensor) -> None:
        spec = layer.cache
        heads = qkv.view(qkv.shape[0], -1, spec.head_dim)
        qk, v = heads.tensor_split([layer.heads + spec.kv_heads], dim=1)
        if layer.q_norm is not None:
            q = qk[:, : layer.heads]
            q.copy_(torch.rms_norm(q, [spec.head_dim], layer.q_norm, layer.norm_eps))
        if layer.k_norm is not None:
            k = qk[:, layer.heads :]
            k.copy_(torch.rms_norm(k, [spec.head_dim], layer.k_norm, layer.norm_eps))
        if layer.v_norm:
            v.copy_(torch.rms_norm(v, [spec.head_dim], None, layer.norm_eps))
        if layer.q_scales is not None:
            qk[:, : layer.heads] *= layer.q_scales[positions, None, None]
        if layer.rope is None:
            return
        if (key := id(layer.rope)) not in self._rotations:
            cos, sin = layer.rope[positions, None].chunk(2, dim=-1)
            self._rotations[key] = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
        cos, signed_sin = self._rotations[key]  # [tokens, 1, rotated]
        qk = qk.narrow(2, spec.latent, cos.shape[2])
        torch.addcmul(qk * cos, qk.roll(qk.shape[2] // 2, -1), signed_sin, out=qk)

    def lay_out(
        self, cache: LayerCache, slots: Slots, dtype: torch.dtype, last_seen: Tensor | None
    ) -> Layout:
        plan, window, find = self._plan, self._window, partial(self._find, cache, slots)
        tokens = len(plan.positions)
        span_of = np.repeat(np.arange(len(plan.counts)), plan.counts)
        firsts = np.flatnonzero((plan.positions - plan.starts[span_of]) % _MAX_QUERIES == 0)
        counts = np.diff(firsts, append=tokens).astype(np.int32)
        rows = plan.rows[span_of[firsts]]
        starts = plan.positions[firsts]
        oldest = np.maximum(starts - window + 1, 0) if window else np.zeros_like(starts)
        last = plan.positions if last_seen is None else last_seen.cpu().numpy()
        lengths = last[firsts + counts - 1] + 1 - oldest

        batches = []
        order = np.empty(tokens, np.int32)
        done, alone = 0, np.ones(len(counts), np.bool_)
        for members, shared in () if window else _sharers(rows, starts, counts, cache.host_table):
            # As one span. Its keys are the prefix, then the rest of each member's.
            alone[members] = False
            asker, offsets = _ranges(counts[members])
            owner, beyond = _ranges(lengths[members] - shared)
            queries = firsts[members][asker] + offsets
            order[queries] = done + np.arange(len(queries))
            done += len(queries)

            own = shared + beyond
            hidden = (owner != asker[:, None]) | (own > last[queries, None])
            mask = torch.zeros(1, 1, len(queries), shared + len(own), dtype=dtype)
            mask[..., shared:].masked_fill_(torch.from_numpy(hidden), -math.inf)
            parts = find(rows[members[:1]], np.arange(shared)), find(rows[members][owner], own)
            batches.append(Batch(self._indices(queries), torch.cat(parts), mask.to(self._device)))

        for members in _like_shapes(counts, lengths, alone):
            spans = members[:, None]
            columns = np.arange(counts[members].max())
            offsets = np.minimum(columns, counts[spans] - 1)  # [spans, width]
            queries = firsts[spans] + offsets
            real = np.flatnonzero(offsets == columns)
            order[queries.ravel()[real]] = done + real
            done += queries.size

            keys = oldest[spans] + np.arange(lengths[members].max())  # [spans, keys] positions
            stored = np.minimum(keys, (oldest + lengths - 1)[spans])
            mask = self._mask(plan.positions[queries], last[queries], self._indices(keys), dtype)
            batches.append(Batch(self._indices(queries.ravel()), find(rows[spans], stored), mask))
        in_order = len(batches) == 1 and done == tokens and alone.all()
        written = find(plan.rows[span_of], plan.positions)
        return Layout(batches, None if in_order else self._indices(order), written)

    def _find(
        self, cache: LayerCache, slots: Slots, rows: Ints, positions: NDArray[np.integer]
    ) -> Tensor:
        pages = cache.host_table[rows, positions // PAGE_SIZE].astype(np.int64)
        found = pages * slots.page_rows + positions % PAGE_SIZE * slots.token_rows
        return self._indices(found.ravel())

    def _mask(self, positions: Ints, last: Ints, keys: Tensor, dtype: torch.dtype) -> Tensor:
        keys = keys[:, None, None, :]
        hidden = keys > self._indices(last)[:, None, :, None]
        if window := self._window:
            behind = positions % window if self._chunked else window - 1
            hidden |= keys < self._indices(positions - behind)[:, None, :, None]
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)

    def _indices(self, values: NDArray[np.integer]) -> Tensor:
        return torch.from_numpy(values.astype(np.int64)).to(self._device)


def _ranges(sizes: Ints) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For ranges of these sizes, end to end: each element's range, and its place in that."""
    which = np.repeat(np.arange(len(sizes)), sizes)
    return which, np.arange(len(which)) - (sizes.cumsum() - sizes)[which]


def _sharers(rows: Ints, starts: Ints, counts: Ints, table: Ints) -> Iterator[tuple[Ints, int]]:
    """Batches of spans, each with the length of the prefix that its spans share.

    Every query is scored against all the batch's keys, so at least half of those are the prefix.
    """
    free = (starts >= _MIN_SHARED) & (counts <= _MAX_QUERIES // _MIN_SHARERS)
    for level in find_shared(rows, starts * free, table)[0]:
        groups = np.split(level.spans, level.firsts[1:])
        for group, shared in zip(groups, level.end.tolist(), strict=True):
            own = starts + counts - shared
            left = group[free[group] & (own[group] <= shared // _MIN_SHARERS)].astype(np.int32)
            while shared >= _MIN_SHARED and len(left) > 1:
                fits = (own[left].cumsum() <= shared) & (counts[left].cumsum() <= _MAX_QUERIES)
                free[left[fits]] = False
                yield left[fits], shared
                left = left[~fits]


def _like_shapes(counts: Ints, lengths: Ints, wanted: Flags) -> Iterator[Ints]:
    """Divide spans, given their queries and keys, into batches that need little padding."""
    widths = np.ceil(np.log2(counts))
    for width in np.unique(widths[wanted]):
        left = np.flatnonzero(wanted & (widths == width)).astype(np.int32)
        left = left[np.argsort(-lengths[left])]
        while left.size:
            longest = lengths[left[0]]
            alike = np.count_nonzero(lengths[left] >= 0.75 * longest - _FREE_PADDING)
            size = max(1, min(alike, _MAX_GATHERED // longest))
            yield np.sort(left[:size])
            left = left[size:]


def narrow(layer: AttentionLayer, kv: Tensor, fp8: torch.dtype) -> Tensor:
    """[tokens, cached values] -> their bytes. What is too large becomes the largest number."""
    kv, most = kv.float(), torch.finfo(fp8).max
    if layer.kv_scales is not None:
        kv = kv / layer.kv_scales.flatten().repeat_interleave(layer.cache.head_dim)
    return kv.clamp(-most, most).to(fp8).view(torch.uint8)


def _attend(layer: AttentionLayer, q: Tensor, cache: Tensor, batch: Batch) -> Tensor:
    """[spans * width, heads * head_dim] -> [spans * width, heads * (latent or head_dim)]"""
    mask, spec = batch.mask, layer.cache
    spans, _, width, keys = mask.shape
    kv = cache.index_select(0, batch.slots).view(spans, keys, -1, spec.kv_heads, spec.head_dim)
    if (scales := layer.scales_in(cache.dtype)) is not None:
        kv = kv.float().mul_(scales[..., None])
    kv = kv.to(q.dtype)
    kv = kv.permute(2, 0, 3, 1, 4)  # [K and V or K alone, spans, kv_heads, keys, head_dim]
    if layer.sinks is not None:
        # A sink is one more token, whose key and value are zeros. The mask gives its score.
        kv = pad(kv, (0, 0, 0, 1))
        mask = pad(mask.expand(-1, layer.heads, -1, -1), (0, 1))
        mask[..., -1] = layer.sinks[:, None]
        if width == 1:
            mask = mask.reshape(spans, spec.kv_heads, -1, keys + 1)
    k, v = kv[0], kv[-1]
    if width == 1:
        # The heads that share a KV head stand in for a run of queries, and read it once.
        q = q.view(spans, spec.kv_heads, -1, spec.head_dim)
        out = _weighted_values(layer, q, k, v, mask)
    else:
        q = q.view(spans, width, layer.heads, spec.head_dim).transpose(1, 2)
        out = _weighted_values(layer, q, k, v, mask).transpose(1, 2)
    if spec.latent:  # cut only now: torch's fast kernel needs V as wide as K
        out = out[..., : spec.latent].contiguous()
    return out.reshape(spans * width, -1)


def _weighted_values(
    layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor, mask: Tensor
) -> Tensor:
    """All are [spans, heads, tokens, head_dim], where K and V may have fewer heads."""
    group, cap = q.shape[1] // k.shape[1], layer.soft_cap
    if cap is None:
        return scaled_dot_product_attention(q, k, v, mask, scale=layer.scale, enable_gqa=group > 1)
    k, v = (each.float().repeat_interleave(group, 1) for each in (k, v))
    scores = (q.float() @ k.mT).mul_(layer.scale / cap).tanh_().mul_(cap)
    return (scores.add_(mask).softmax(-1) @ v).to(q.dtype)
