"""Latent attention (MLA) over a 16-bit cache, where FlashInfer's kernel is the fastest.

That kernel is persistent and reads its work from memory, so one plan's graph runs any other plan,
provided that both have the same grid.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.attention.interface import Caches
from trunkline.workers.attention.latent import store_latent
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Ints, Plan

WORKSPACE_BYTES = 64 << 20
TILE_ROWS = 64  # queries times heads; doubled, with another grid, if the batch's mean exceeds it
MOST_TILES = 15_000  # FlashInfer's work list holds 16,384, splits included


def suits(layer: AttentionLayer, limits: Limits) -> bool:
    # The kernel drops a query's own key if a tile ends among that query's heads.
    whole_tiles = 2 * TILE_ROWS % layer.heads == 0
    listable = _tiles(layer, limits) + limits.rows <= MOST_TILES
    return (layer.cache.latent, layer.cache.head_dim) == (512, 576) and whole_tiles and listable


def _tiles(layer: AttentionLayer, limits: Limits) -> int:
    return -(-limits.step_tokens * layer.heads // max(TILE_ROWS, layer.heads))


class FlashInferLatent:
    graphable = True

    def __init__(self, layers: Sequence[AttentionLayer], caches: Caches, limits: Limits) -> None:
        """The layers must have one page table."""
        from flashinfer.mla import BatchMLAPagedAttentionWrapper

        layer = self._layer = layers[0]
        self._caches = caches
        self._table, device = caches[layer.index].table, caches[layer.index].pages.device
        # With many heads the mean is always over a tile. With few, empty spans keep it under.
        self._least_spans = _tiles(layer, limits) if layer.heads <= TILE_ROWS else 0
        workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._wrapper = BatchMLAPagedAttentionWrapper(workspace)
        self._planned = torch.cuda.Event()
        self._plan_padding()  # for the runs that compile and capture

    def prepare(self, plan: Plan) -> None:
        if len(plan.rows):
            self._plan(plan.rows, plan.starts, plan.counts)
        else:
            self._plan_padding()

    def __call__(self, layer: AttentionLayer, qkv: Tensor, batch: ForwardBatch) -> Tensor:
        tokens, spec, cache = len(qkv), layer.cache, self._caches[layer.index]
        store_latent(layer, qkv, cache, batch)
        sizes = spec.latent, spec.head_dim - spec.latent
        q = qkv.view(tokens, -1, spec.head_dim)[:, : layer.heads]
        out = qkv.new_empty((tokens, layer.heads, spec.latent))
        self._wrapper.run(*q.split(sizes, dim=-1), *cache.pages.split(sizes, dim=-1), out=out)
        return out.view(tokens, -1)

    def _plan_padding(self) -> None:
        zero = np.zeros(1, np.int32)
        self._plan(zero, zero, zero + 1)

    def _plan(self, rows: Ints, starts: Ints, counts: Ints) -> None:
        lists = np.zeros((3, max(len(rows), self._least_spans) + 1), np.int32)
        lists[0, 1 : len(rows) + 1] = counts
        lists[0] = lists[0].cumsum()
        lists[1, : len(rows)] = rows * self._table.shape[1]
        lists[2, : len(rows)] = starts + counts
        query_offsets, page_offsets, lengths = torch.from_numpy(lists).pin_memory()
        layer, dtype = self._layer, self._caches[self._layer.index].pages.dtype
        # `plan` copies from one pinned buffer, which the step before may not have read yet.
        self._planned.synchronize()
        self._wrapper.plan(
            query_offsets,
            page_offsets,
            self._table.view(-1),  # a span's pages are read where they lie, from its row
            lengths[:-1],
            layer.heads,
            layer.cache.latent,
            layer.cache.head_dim - layer.cache.latent,
            PAGE_SIZE,
            causal=True,
            sm_scale=layer.scale,
            q_data_type=dtype,
            kv_data_type=dtype,
        )
        self._planned.record()
