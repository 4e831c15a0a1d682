"""Attention on a GPU: the launches of one layer, over a cache of keys and values."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch
import triton
from torch import Tensor

from trunkline.shared.child import StartupError
from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.attention.interface import Caches
from trunkline.workers.attention.kernels.paged import attend
from trunkline.workers.attention.kernels.store import rotate_and_store
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.attention.worklist import Launch, Tiling, WorkList
from trunkline.workers.device.traits import traits_of
from trunkline.workers.kernels.pdl import dependent
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Plan

# Chosen on an H100, for heads of 128.
NARROW = Tiling(rows=16, block=64, warps=4, stages=3, shortest=64, programs_per_sm=3)
WIDE = Tiling(rows=64, block=64, warps=4, stages=3, shortest=512, programs_per_sm=2)
NARROW_FP8 = Tiling(rows=16, block=32, warps=1, stages=4, shortest=64, programs_per_sm=8)
# Where one warp's registers would not hold the sums, or the bytes of V.
NARROW_FP8_SHARED = replace(NARROW_FP8, warps=2, stages=3, programs_per_sm=6)
# For heads of 256, which halve its block. Only Hopper has the shared memory.
WIDE_256 = Tiling(rows=128, block=128, warps=8, stages=2, shortest=512, programs_per_sm=1)
# For heads of 512, which halve theirs too. These fit the registers, and were not timed.
NARROW_512 = Tiling(rows=16, block=32, warps=4, stages=3, shortest=64, programs_per_sm=2)
WIDE_512 = Tiling(rows=64, block=64, warps=8, stages=2, shortest=512, programs_per_sm=1)
LARGE_TOKEN = 12_288  # values of Q, K and V, beyond which four warps have too few registers


def _tilings(head_dim: int, group: int, cached: torch.dtype, hopper: bool) -> tuple[Tiling, Tiling]:
    if head_dim > 512:
        raise StartupError(f"On a GPU, a head may have up to 512 values, and not {head_dim}.")
    if head_dim > 256:
        return NARROW_512, WIDE_512 if hopper else NARROW_512
    narrow = NARROW
    if cached.itemsize == 1:
        fits = hopper and head_dim <= 128 and group <= NARROW_FP8.rows
        narrow = NARROW_FP8 if fits else NARROW_FP8_SHARED
    return narrow, WIDE_256 if head_dim == 256 and hopper else WIDE


def _fitted(tiling: Tiling, group: int, head_dim: int, device: torch.device) -> Tiling:
    """Made to hold a group, and to fit shared memory where heads are larger or the GPU has less."""
    return replace(
        tiling,
        rows=max(tiling.rows, triton.next_power_of_2(group)),
        block=tiling.block if head_dim <= 128 else tiling.block // 2,
        stages=tiling.stages if traits_of(device).shared_memory >= 2**17 else 2,
    )


class LongPrefill(Protocol):
    """Another kernel for the spans that it computes faster. It cannot run in a graph."""

    def prepare(self, plan: Plan) -> slice | None:
        """Choose the spans of this step to take, if any."""

    def __call__(self, layer: AttentionLayer, q: Tensor, cache: Tensor, out: Tensor) -> None: ...


class PagedAttention:
    def __init__(
        self,
        layers: Sequence[AttentionLayer],
        caches: Caches,
        limits: Limits,
        dtype: torch.dtype,
        long_prefill: LongPrefill | None = None,
        work_list: type[WorkList] = WorkList,
    ) -> None:
        heads, spec, cache = layers[0].heads, layers[0].cache, caches[layers[0].index]
        group, dim, device = heads // spec.kv_heads, spec.head_dim, cache.pages.device
        self._caches = caches
        self._pdl, self._hopper = traits_of(device).pdl, traits_of(device).hopper
        self._long_prefill = long_prefill
        self._long_spans: slice | None = None
        narrow, wide = _tilings(dim, group, cache.pages.dtype, self._hopper)
        tilings = _fitted(narrow, group, dim, device), _fitted(wide, group, dim, device)
        self._list = work_list(tilings, group, (heads, dim), limits, dtype, cache, spec.window)

    @property
    def graphable(self) -> bool:
        return self._long_spans is None

    def prepare(self, plan: Plan) -> None:
        if self._long_prefill:
            self._long_spans = self._long_prefill.prepare(plan) if plan.causal else None
        self._list.prepare(plan, self._long_spans)

    def __call__(self, layer: AttentionLayer, qkv: Tensor, batch: ForwardBatch) -> Tensor:
        tokens, cache = len(qkv), self._caches[layer.index]
        heads, kv_heads, dim = layer.heads, layer.cache.kv_heads, layer.cache.head_dim
        out = qkv.new_empty((tokens, heads * dim))
        rotate_and_store[(tokens,)](
            qkv,
            out,
            cache.pages,
            cache.table,
            batch.rows,
            batch.cache_positions,
            batch.positions,
            layer.rope,
            layer.q_norm,
            layer.k_norm,
            layer.scales_in(cache.pages.dtype),
            layer.q_scales,
            cache.table.shape[1],
            layer.norm_eps,
            QKV_STRIDE=qkv.stride(0),
            PAGE_STRIDE=cache.pages.stride(0),
            HEADS=heads,
            KV_HEADS=kv_heads,
            DIM=dim,
            ROTATED=dim if layer.rope is None else layer.rope.shape[1],
            V_NORM=layer.v_norm,
            STORES=layer.stores,
            BLOCK_Q=triton.next_power_of_2(heads),
            BLOCK_KV=triton.next_power_of_2(kv_heads),
            BLOCK_HALF=triton.next_power_of_2(dim // 2),
            PDL=self._pdl,
            num_warps=16 if dim > 128 and qkv.shape[1] > LARGE_TOKEN else 4,
            **dependent(self._pdl),
        )
        if not layer.attends:
            return out
        for launch in self._list.launches(tokens):
            self._attend(launch, layer, qkv, batch, out)
        self._list.merge(out)
        if self._long_prefill and self._long_spans:
            q = qkv.view(tokens, -1, dim)[:, :heads]
            self._long_prefill(layer, q, cache.pages, out.view(tokens, heads, dim))
        return out

    def _attend(
        self, launch: Launch, layer: AttentionLayer, qkv: Tensor, batch: ForwardBatch, out: Tensor
    ) -> None:
        spec, cache = layer.cache, self._caches[layer.index]
        attend[(launch.programs,)](
            qkv,
            out,
            cache.pages,
            cache.table,
            batch.cache_positions,
            batch.last_seen(layer),
            self._list.work,
            self._list.partials,
            self._list.log_totals,
            layer.sinks,
            layer.scales_in(cache.pages.dtype),
            cache.table.shape[1],
            layer.scale * math.log2(math.e),
            LIST=int(launch.which),
            QKV_STRIDE=qkv.stride(0),
            PAGE_STRIDE=cache.pages.stride(0),
            HEADS=layer.heads,
            KV_HEADS=spec.kv_heads,
            DIM=spec.head_dim,
            WINDOW=spec.window or 0,
            CHUNKED=spec.chunked,
            CAP=(layer.soft_cap or 0) * math.log2(math.e),
            BLOCK_M=launch.tiling.rows,
            BLOCK_N=launch.tiling.block,
            BLOCK_D=max(triton.next_power_of_2(spec.head_dim), 16),
            HOPPER_FP8=self._hopper and cache.pages.itemsize == 1,
            PDL=self._pdl,
            ALONGSIDE=launch.alongside,
            INVARIANT=launch.invariant,
            enable_fp_fusion=not launch.invariant,
            num_warps=launch.tiling.warps,
            num_stages=launch.tiling.stages,
            **dependent(self._pdl),
        )
