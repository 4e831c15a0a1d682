"""Latent attention (MLA) on a GPU, in our own kernel, which also reads a cache in FP8."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
from torch import Tensor

from trunkline.shared.child import StartupError
from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.attention.interface import Caches
from trunkline.workers.attention.kernels.latent import attend_latent
from trunkline.workers.attention.kernels.store import rotate_and_store_latent
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.attention.worklist import Tiling, WorkList
from trunkline.workers.device.traits import traits_of
from trunkline.workers.kernels.pdl import dependent
from trunkline.workers.kv_cache.cache import LayerCache
from trunkline.workers.kv_cache.spec import CacheSpec
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Plan

# Chosen on an H100, for a latent of 512 in FP8.
NARROW = Tiling(rows=16, block=32, warps=4, stages=2, shortest=64, programs_per_sm=2)
WIDE = Tiling(rows=64, block=64, warps=8, stages=3, shortest=64, programs_per_sm=1)
SIZES = 16, 32, 64, 128, 256, 512


def check_sizes(spec: CacheSpec) -> None:
    if spec.latent not in SIZES or spec.head_dim - spec.latent not in SIZES[:4]:
        raise StartupError(
            "On a GPU, kv_lora_rank must be a power of two from 16 to 512, and "
            "qk_rope_head_dim one from 16 to 128."
        )


def tilings_for(heads: int, cached: torch.dtype, device: torch.device) -> tuple[Tiling, Tiling]:
    """Blocks of 16 bits are half as long, to fit shared memory."""
    narrow, wide = (replace(each, block=each.block // cached.itemsize) for each in (NARROW, WIDE))
    assert narrow.block % PAGE_SIZE == wide.block % PAGE_SIZE == 0
    if not traits_of(device).hopper:  # a B200 has as much, but its wide tile needs more
        return narrow, narrow
    return narrow if heads <= narrow.rows else wide, wide


def store_latent(
    layer: AttentionLayer, qkv: Tensor, cache: LayerCache, batch: ForwardBatch
) -> None:
    rotate_and_store_latent[(len(qkv),)](
        qkv,
        cache.pages,
        cache.table,
        batch.rows,
        batch.cache_positions,
        batch.positions,
        layer.rope,
        cache.table.shape[1],
        PAGE_STRIDE=cache.pages.stride(0),
        HEADS=layer.heads,
        DIM=layer.cache.head_dim,
        LATENT=layer.cache.latent,
        BLOCK=triton.next_power_of_2(layer.heads),
    )


class PagedLatentAttention:
    graphable = True

    def __init__(
        self,
        layers: Sequence[AttentionLayer],
        caches: Caches,
        limits: Limits,
        dtype: torch.dtype,
        work_list: type[WorkList] = WorkList,
    ) -> None:
        heads, spec, cache = layers[0].heads, layers[0].cache, caches[layers[0].index]
        latent, device = spec.latent, cache.pages.device
        check_sizes(spec)
        tilings = tilings_for(heads, cache.pages.dtype, device)
        self._caches = caches
        self._group = min(heads, tilings[0].rows)
        self._pdl = traits_of(device).pdl
        self._list = work_list(tilings, self._group, (heads, latent), limits, dtype, cache, None)

    def prepare(self, plan: Plan) -> None:
        self._list.prepare(plan)

    def __call__(self, layer: AttentionLayer, qkv: Tensor, batch: ForwardBatch) -> Tensor:
        spec, cache = layer.cache, self._caches[layer.index]
        out = qkv.new_empty((len(qkv), layer.heads * spec.latent))
        store_latent(layer, qkv, cache, batch)
        for launch in self._list.launches(len(qkv)):
            attend_latent[(launch.programs,)](
                qkv,
                out,
                cache.pages,
                cache.table,
                batch.cache_positions,
                self._list.work,
                self._list.partials,
                self._list.log_totals,
                cache.table.shape[1],
                layer.scale * math.log2(math.e),
                LIST=int(launch.which),
                PAGE_STRIDE=cache.pages.stride(0),
                HEADS=layer.heads,
                GROUP=self._group,
                DIM=spec.head_dim,
                LATENT=spec.latent,
                BLOCK_M=launch.tiling.rows,
                BLOCK_N=launch.tiling.block,
                STAGES=launch.tiling.stages,
                PDL=self._pdl,
                ALONGSIDE=launch.alongside,
                enable_fp_fusion=not launch.invariant,
                num_warps=launch.tiling.warps,
                num_stages=launch.tiling.stages,
                **dependent(self._pdl),
            )
        self._list.merge(out)
        return out
