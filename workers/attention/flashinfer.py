"""FlashInfer's paged prefill, for long prompts on Hopper, where its kernel is the fastest.

It reads 16 bits. Of an FP8 cache, each layer first widens the prompts' pages into a buffer.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.attention.kernels.fp8 import widen_pages
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.attention.work import runs
from trunkline.workers.device.traits import traits_of
from trunkline.workers.device.transfer import upload
from trunkline.workers.kv_cache.cache import LayerCache
from trunkline.workers.scheduler.plan import Ints, Plan

WORKSPACE_BYTES = 1 << 20  # which this kernel asks for, and does not use
WIDENED_BYTES = 256 << 20
# It is planned on the host and cannot join a graph, so it takes a step out of one only if a layer's
# attention lasts longer than Python needs to launch that layer.
MIN_FLOPS = 150 * 10**9
MIN_TOKENS = 256  # of a span


def suits(layers: Sequence[AttentionLayer], device: torch.device) -> bool:
    spec = layers[0].cache
    plain = all(layer.sinks is None and layer.soft_cap is None for layer in layers)
    uniform = plain and all(layer.scale == layers[0].scale for layer in layers)
    shaped = spec.window is None and spec.head_dim in (64, 128, 256)
    return uniform and shaped and traits_of(device).hopper


class Bounds(NamedTuple):
    """Of the spans that it takes. Ranks must agree, since such a step runs outside the graphs."""

    graphed_tokens: int  # in a step of up to so many,
    min_pairs: int  # they must have this many queries times keys
    widened_pages: int  # of an FP8 cache, the most that they may have

    @classmethod
    def of(cls, layer: AttentionLayer, cache: LayerCache, graphed_tokens: int) -> "Bounds":
        pairs = MIN_FLOPS // (4 * layer.heads * layer.cache.head_dim)
        pages = min(WIDENED_BYTES // (2 * cache.pages[0].numel()), len(cache.pages))
        return cls(graphed_tokens, pairs, pages)


class FlashInferPrefill:
    def __init__(
        self, layer: AttentionLayer, cache: LayerCache, dtype: torch.dtype, bounds: Bounds
    ) -> None:
        """Compiles its module, if that is not cached."""
        from flashinfer import BatchPrefillWithPagedKVCacheWrapper

        self._layer = layer
        self._cache = cache
        self._dtype = dtype
        self._bounds = bounds
        self._widened: Tensor | None = None
        if cache.pages.dtype != dtype:
            shape = bounds.widened_pages, *cache.pages.shape[1:]
            self._widened = cache.pages.new_empty(shape, dtype=dtype)
        workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=cache.pages.device)
        self._wrapper = BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend="fa3")
        self._planned = torch.cuda.Event()
        self._tokens = slice(0)
        one = np.ones(1, np.int32)
        self._plan(one - 1, one, one)
        self._read(layer, cache.pages)  # compiles

    def prepare(self, plan: Plan) -> slice | None:
        """It takes the longest span, and its neighbours while they are long too."""
        if len(plan.tokens) - len(plan.counts) < MIN_TOKENS - 1:
            return None
        if plan.counts[longest := plan.counts.argmax()] < MIN_TOKENS:
            return None
        short = np.concatenate(([-1], np.flatnonzero(plan.counts < MIN_TOKENS), [len(plan.counts)]))
        after = short.searchsorted(longest)
        spans = slice(short.item(after - 1) + 1, short.item(after))
        starts, counts = plan.starts[spans], plan.counts[spans]
        graphed = len(plan.tokens) <= self._bounds.graphed_tokens
        if graphed and counts @ (starts + counts / 2) < self._bounds.min_pairs:
            return None
        if self._widened is not None and _page_counts(starts + counts).sum() > len(self._widened):
            return None
        self._plan(plan.rows[spans], counts, starts + counts)
        first = int(plan.counts[: spans.start].sum())
        self._tokens = slice(first, first + int(counts.sum()))
        return spans

    def __call__(self, layer: AttentionLayer, q: Tensor, cache: Tensor, out: Tensor) -> None:
        self._wrapper.run(q[self._tokens], self._read(layer, cache), out=out[self._tokens])

    def _read(self, layer: AttentionLayer, cache: Tensor) -> Tensor:
        if self._widened is None:
            return cache
        widen_pages(cache, self._sources, layer.scales_in(cache.dtype), self._widened)
        return self._widened

    def _plan(self, rows: Ints, counts: Ints, lengths: Ints) -> None:
        span, place = runs(sizes := _page_counts(lengths))
        pages = self._cache.host_table[rows[span], place]
        if self._widened is not None:
            self._sources = upload(pages, self._widened.device)
            pages = np.arange(len(pages), dtype=np.int32)
        lists = np.append(0, counts.cumsum()), np.append(0, sizes.cumsum()), pages
        lasts = (lengths - 1) % PAGE_SIZE + 1
        # `plan` copies from one pinned buffer, which the step before may not have read yet.
        self._planned.synchronize()
        self._wrapper.plan(
            *(torch.from_numpy(each.astype(np.int32)).pin_memory() for each in (*lists, lasts)),
            self._layer.heads,
            self._layer.cache.kv_heads,
            self._layer.cache.head_dim,
            PAGE_SIZE,
            causal=True,
            sm_scale=self._layer.scale,
            q_data_type=self._dtype,
        )
        self._planned.record()


def _page_counts(lengths: Ints) -> Ints:
    return -(-lengths // PAGE_SIZE)
