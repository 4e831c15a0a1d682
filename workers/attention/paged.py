"""Attention on a GPU: the launches of one layer, over a cache of keys and values."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch
import triton
from torch import Tensor

from shared.pages import PAGE_SIZE
from workers.attention.interface import AttentionLayer, check_scales
from workers.attention.storage import Storage
from workers.attention.worklist import Launch, Tiling, WorkList, has_shared_memory
from workers.kernels.attention import attend
from workers.kernels.cache import rotate_and_store
from workers.kernels.chain import can_chain
from workers.scheduler.plan import Ints, Plan
from workers.scheduler.scheduler import Limits

# Chosen on an H100, for heads of 128.
NARROW = Tiling(rows=16, block=64, warps=4, stages=3, shortest=64, programs_per_sm=3)
WIDE = Tiling(rows=64, block=64, warps=4, stages=3, shortest=512, programs_per_sm=2)
NARROW_FP8 = Tiling(rows=16, block=32, warps=2, stages=3, shortest=64, programs_per_sm=6)


def _fitted(tiling: Tiling, group: int, head_dim: int, device: torch.device) -> Tiling:
    """Made to hold a group, and to fit shared memory where heads are larger or the GPU has less."""
    return replace(
        tiling,
        rows=max(tiling.rows, triton.next_power_of_2(group)),
        block=tiling.block if head_dim <= 128 else tiling.block // 2,
        stages=tiling.stages if has_shared_memory(device, 2**17) else 2,
    )


class LongPrefill(Protocol):
    """Another kernel for the spans that it computes faster. It cannot run in a graph."""

    def prepare(self, plan: Plan, page_table: Ints) -> slice | None:
        """Choose the spans of this step to take, if any."""

    def __call__(self, q: Tensor, cache: Tensor, out: Tensor) -> None: ...


class PagedAttention:
    def __init__(
        self,
        layers: Sequence[AttentionLayer],
        limits: Limits,
        dtype: torch.dtype,
        device: torch.device,
        long_prefill: LongPrefill | None = None,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        heads, kv_heads, dim = layers[0].heads, layers[0].kv_heads, layers[0].head_dim
        group, cached = heads // kv_heads, cache_dtype or dtype
        self._chain = can_chain(device)
        self._long_prefill = long_prefill
        self._long_spans: slice | None = None
        check_scales(layers, cached)
        self.storage = Storage(len(layers), (2, kv_heads, PAGE_SIZE, dim), limits, cached, device)
        self.pages = self.storage.pages
        narrow = _fitted(NARROW_FP8 if cached.itemsize == 1 else NARROW, group, dim, device)
        tilings = narrow, _fitted(WIDE, group, dim, device)
        self._list = WorkList(tilings, group, (heads, dim), limits, dtype, device)

    @property
    def graphable(self) -> bool:
        return self._long_spans is None

    def prepare(self, plan: Plan, page_table: Ints) -> None:
        self.storage.apply(plan)
        if self._long_prefill:
            self._long_spans = self._long_prefill.prepare(plan, page_table)
        self._list.prepare(plan, page_table, self._long_spans)

    def __call__(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        tokens, cache = len(qkv), self.storage.layers[layer.index]
        heads, dim = layer.heads, layer.head_dim
        out = qkv.new_empty((tokens, heads * dim))
        rotate_and_store[(tokens,)](
            qkv,
            cache,
            self._list.work,
            layer.rope,
            layer.q_norm,
            layer.k_norm,
            layer.scales_in(cache.dtype),
            layer.norm_eps,
            HEADS=heads,
            KV_HEADS=layer.kv_heads,
            DIM=dim,
            BLOCK_Q=triton.next_power_of_2(heads),
            BLOCK_KV=triton.next_power_of_2(layer.kv_heads),
            BLOCK_HALF=triton.next_power_of_2(dim // 2),
            CHAIN=self._chain,
            launch_pdl=self._chain,
        )
        for launch in self._list.launches(tokens):
            self._attend(launch, layer, qkv, out)
        self._list.merge(out)
        if self._long_prefill and self._long_spans:
            q = qkv.view(tokens, -1, dim)[:, :heads]
            self._long_prefill(q, cache, out.view(tokens, heads, dim))
        return out

    def _attend(self, launch: Launch, layer: AttentionLayer, qkv: Tensor, out: Tensor) -> None:
        attend[(launch.programs,)](
            qkv,
            out,
            self.storage.layers[layer.index],
            self.storage.table,
            self._list.work,
            self._list.partials,
            self._list.log_totals,
            layer.sinks,
            layer.scales_in(self.pages.dtype),
            self.storage.table.shape[1],
            layer.scale * math.log2(math.e),
            LIST=int(launch.which),
            HEADS=layer.heads,
            KV_HEADS=layer.kv_heads,
            DIM=layer.head_dim,
            WINDOW=layer.window or 0,
            BLOCK_M=launch.tiling.rows,
            BLOCK_N=launch.tiling.block,
            BLOCK_D=max(triton.next_power_of_2(layer.head_dim), 16),
            CHAIN=self._chain,
            ALONGSIDE=launch.alongside,
            num_warps=launch.tiling.warps,
            num_stages=launch.tiling.stages,
            launch_pdl=self._chain,
        )
