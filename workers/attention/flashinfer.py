"""FlashInfer's paged prefill, for long prompts on Hopper, where its kernel is the fastest."""

import numpy as np
import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper
from torch import Tensor

from shared.pages import PAGE_SIZE
from workers.attention.interface import AttentionLayer
from workers.scheduler.plan import Ints, Plan

WORKSPACE_BYTES = 128 << 20
# It is planned on the host and cannot join a graph, so it takes a span only if one layer's
# attention lasts longer than Python needs to launch that layer.
MIN_FLOPS = 150e9
MIN_TOKENS = 256


def suits(layers: list[AttentionLayer], device: torch.device) -> bool:
    uniform = all(
        layer.window is None and layer.sinks is None and layer.scale == layers[0].scale
        for layer in layers
    )
    hopper = torch.cuda.get_device_capability(device)[0] == 9
    return uniform and hopper and layers[0].head_dim in (64, 128, 256)


class FlashInferPrefill:
    def __init__(
        self,
        layer: AttentionLayer,
        dtype: torch.dtype,
        device: torch.device,
        min_pairs: float,
    ) -> None:
        """Takes spans of `min_pairs` queries times keys. Compiles its module, if not cached."""
        self._layer = layer
        self._dtype = dtype
        self._min_pairs = min_pairs
        workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._wrapper = BatchPrefillWithPagedKVCacheWrapper(workspace, "HND", backend="fa3")
        self._planned = torch.cuda.Event()
        self._tokens = slice(0)
        self._plan(1, 1, np.zeros(1, np.int32))

    def prepare(self, plan: Plan, page_table: Ints) -> slice | None:
        if len(plan.tokens) < MIN_TOKENS:
            return None
        span = int(plan.counts.argmax())
        start, count = int(plan.starts[span]), int(plan.counts[span])
        if count < MIN_TOKENS or count * (start + count / 2) < self._min_pairs:
            return None
        self._plan(count, start + count, page_table[plan.rows[span]])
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
            self._layer.kv_heads,
            self._layer.head_dim,
            PAGE_SIZE,
            causal=True,
            sm_scale=self._layer.scale,
            q_data_type=self._dtype,
        )
        self._planned.record()
