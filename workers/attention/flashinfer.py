"""FlashInfer's paged prefill, for long prompts on Hopper, where its kernel is the fastest."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.device.traits import traits_of
from trunkline.workers.kv_cache.cache import LayerCache
from trunkline.workers.scheduler.plan import Ints, Plan

WORKSPACE_BYTES = 128 << 20
# It is planned on the host and cannot join a graph, so it takes a span only if one layer's
# attention lasts longer than Python needs to launch that layer.
MIN_FLOPS = 150e9
MIN_TOKENS = 256


def suits(layers: Sequence[AttentionLayer], device: torch.device) -> bool:
    spec = layers[0].cache
    plain = all(layer.sinks is None and layer.soft_cap is None for layer in layers)
    uniform = plain and all(layer.scale == layers[0].scale for layer in layers)
    shaped = spec.window is None and spec.head_dim in (64, 128, 256)
    return uniform and shaped and traits_of(device).hopper


class FlashInferPrefill:
    def __init__(self, layer: AttentionLayer, cache: LayerCache, min_pairs: float) -> None:
        """Takes spans of `min_pairs` queries times keys. Compiles its module, if not cached."""
        from flashinfer import BatchPrefillWithPagedKVCacheWrapper

        self._layer = layer
        self._cache = cache
        self._min_pairs = min_pairs
        workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=cache.pages.device)
        self._wrapper = BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend="fa3")
        self._planned = torch.cuda.Event()
        self._tokens = slice(0)
        self._plan(1, 1, np.zeros(1, np.int32))

    def prepare(self, plan: Plan) -> slice | None:
        if len(plan.tokens) < MIN_TOKENS:
            return None
        span = int(plan.counts.argmax())
        start, count = int(plan.starts[span]), int(plan.counts[span])
        if count < MIN_TOKENS or count * (start + count / 2) < self._min_pairs:
            return None
        self._plan(count, start + count, self._cache.host_table[plan.rows[span]])
        first = int(plan.counts[:span].sum())
        self._tokens = slice(first, first + count)
        return slice(span, span + 1)

    def __call__(self, q: Tensor, cache: Tensor, out: Tensor) -> None:
        self._wrapper.run(q[self._tokens], cache, out=out[self._tokens])

    def _plan(self, queries: int, length: int, pages: Ints) -> None:
        # `plan` copies from one pinned buffer, which the step before may not have read yet.
        self._planned.synchronize()
        whole, last = divmod(length - 1, PAGE_SIZE)
        self._wrapper.plan(
            torch.tensor([0, queries], dtype=torch.int32),
            torch.tensor([0, whole + 1], dtype=torch.int32),
            torch.from_numpy(pages[: whole + 1]).pin_memory(),
            torch.tensor([last + 1], dtype=torch.int32),
            self._layer.heads,
            self._layer.cache.kv_heads,
            self._layer.cache.head_dim,
            PAGE_SIZE,
            causal=True,
            sm_scale=self._layer.scale,
            q_data_type=self._cache.pages.dtype,
        )
        self._planned.record()
