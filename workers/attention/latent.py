"""Latent attention (MLA) on a GPU, in our own kernel, which also reads a cache in FP8."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
from torch import Tensor

from shared.child import StartupError
from shared.pages import PAGE_SIZE
from workers.attention.interface import AttentionLayer
from workers.attention.storage import Storage
from workers.attention.worklist import Tiling, WorkList, has_shared_memory
from workers.kernels.cache import rotate_and_store_latent
from workers.kernels.chain import can_chain
from workers.kernels.latent import attend_latent
from workers.scheduler.plan import Ints, Plan
from workers.scheduler.scheduler import Limits

# Chosen on an H100, for a latent of 512 in FP8.
NARROW = Tiling(rows=16, block=32, warps=4, stages=2, shortest=64, programs_per_sm=2)
WIDE = Tiling(rows=64, block=64, warps=8, stages=3, shortest=64, programs_per_sm=1)
WIDE_SHARED_MEMORY = 224 << 10
SIZES = 16, 32, 64, 128, 256, 512


def _tilings(heads: int, cached: torch.dtype, device: torch.device) -> tuple[Tiling, Tiling]:
    """Blocks of 16 bits are half as long, to fit shared memory."""
    narrow, wide = (replace(each, block=each.block // cached.itemsize) for each in (NARROW, WIDE))
    assert narrow.block % PAGE_SIZE == wide.block % PAGE_SIZE == 0
    if not has_shared_memory(device, WIDE_SHARED_MEMORY):
        return narrow, narrow
    return narrow if heads <= narrow.rows else wide, wide


def store_latent(layer: AttentionLayer, qkv: Tensor, cache: Tensor, work: Tensor) -> None:
    block = triton.next_power_of_2(layer.heads)
    rotate_and_store_latent[(len(qkv),)](
        qkv, cache, work, layer.rope, layer.heads, layer.head_dim, layer.latent, block
    )


class LatentAttention:
    graphable = True

    def __init__(
        self,
        layers: Sequence[AttentionLayer],
        limits: Limits,
        dtype: torch.dtype,
        device: torch.device,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        heads, latent, dim = layers[0].heads, layers[0].latent, layers[0].head_dim
        if latent not in SIZES or dim - latent not in SIZES[:4]:
            raise StartupError(
                "On a GPU, kv_lora_rank must be a power of two from 16 to 512, and "
                "qk_rope_head_dim one from 16 to 128."
            )
        tilings = _tilings(heads, cache_dtype or dtype, device)
        self._group = min(heads, tilings[0].rows)
        self._chain = can_chain(device)
        self._storage = Storage(len(layers), (PAGE_SIZE, dim), limits, cache_dtype or dtype, device)
        self.pages = self._storage.pages
        self._list = WorkList(tilings, self._group, (heads, latent), limits, dtype, device)

    def prepare(self, plan: Plan, page_table: Ints) -> None:
        self._storage.apply(plan)
        self._list.prepare(plan, page_table)

    def __call__(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        cache, table = self._storage.layers[layer.index], self._storage.table
        out = qkv.new_empty((len(qkv), layer.heads * layer.latent))
        store_latent(layer, qkv, cache, self._list.work)
        for launch in self._list.launches(len(qkv)):
            attend_latent[(launch.programs,)](
                qkv,
                out,
                cache,
                table,
                self._list.work,
                self._list.partials,
                self._list.log_totals,
                table.shape[1],
                layer.scale * math.log2(math.e),
                LIST=int(launch.which),
                HEADS=layer.heads,
                GROUP=self._group,
                DIM=layer.head_dim,
                LATENT=layer.latent,
                BLOCK_M=launch.tiling.rows,
                BLOCK_N=launch.tiling.block,
                STAGES=launch.tiling.stages,
                CHAIN=self._chain,
                ALONGSIDE=launch.alongside,
                num_warps=launch.tiling.warps,
                num_stages=launch.tiling.stages,
                launch_pdl=self._chain,
            )
        self._list.merge(out)
        return out
