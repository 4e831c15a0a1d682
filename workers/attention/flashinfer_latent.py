"""Latent attention (MLA) over a 16-bit cache, where FlashInfer's kernel is the fastest.

That kernel is persistent and reads its work from memory, so one plan's graph runs any other plan,
provided that both have the same grid.
"""

from collections.abc import Sequence

import numpy as np
import torch
from flashinfer.mla import BatchMLAPagedAttentionWrapper
from torch import Tensor

from shared.pages import PAGE_SIZE
from workers.attention.interface import AttentionLayer
from workers.attention.latent import store_latent
from workers.attention.storage import Storage
from workers.attention.work import HEADER_SIZE, TOKEN_SIZE, Header
from workers.runner.transfer import upload_into
from workers.scheduler.plan import Ints, Plan
from workers.scheduler.scheduler import Limits

WORKSPACE_BYTES = 64 << 20
TILE_ROWS = 64  # queries times heads; doubled, with another grid, if the batch's mean exceeds it
MOST_TILES = 15_000  # FlashInfer's work list holds 16,384, splits included


def suits(layer: AttentionLayer, limits: Limits) -> bool:
    # The kernel drops a query's own key if a tile ends among that query's heads.
    whole_tiles = 2 * TILE_ROWS % layer.heads == 0
    listable = _tiles(layer, limits) + limits.rows <= MOST_TILES
    return (layer.latent, layer.head_dim) == (512, 576) and whole_tiles and listable


def _tiles(layer: AttentionLayer, limits: Limits) -> int:
    return -(-limits.step_tokens * layer.heads // max(TILE_ROWS, layer.heads))


class FlashInferLatent:
    graphable = True

    def __init__(
        self,
        layers: Sequence[AttentionLayer],
        limits: Limits,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        layer = self._layer = layers[0]
        self._storage = Storage(len(layers), (PAGE_SIZE, layer.head_dim), limits, dtype, device)
        self.pages = self._storage.pages
        self._step = self._storage.table.new_zeros(HEADER_SIZE + TOKEN_SIZE * limits.step_tokens)
        # With many heads the mean is always over a tile. With few, empty spans keep it under.
        self._least_spans = _tiles(layer, limits) if layer.heads <= TILE_ROWS else 0
        workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._wrapper = BatchMLAPagedAttentionWrapper(workspace)
        self._planned = torch.cuda.Event()
        zero = np.zeros(1, np.int32)
        self._plan(zero, zero, zero + 1)  # for the runs that compile and capture

    def prepare(self, plan: Plan, page_table: Ints) -> None:
        self._storage.apply(plan)
        step = np.zeros(HEADER_SIZE + TOKEN_SIZE * len(plan.tokens), np.int32)  # a list of no items
        step[Header.TOKENS], per_token = len(plan.tokens), step[HEADER_SIZE:]
        per_token[::TOKEN_SIZE], per_token[1::TOKEN_SIZE] = plan.positions, plan.slots
        upload_into(self._step[: len(step)], step)
        self._plan(plan.rows, plan.starts, plan.counts)

    def __call__(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        tokens, cache = len(qkv), self._storage.layers[layer.index]
        store_latent(layer, qkv, cache, self._step)
        sizes = layer.latent, layer.head_dim - layer.latent
        q = qkv.view(tokens, -1, layer.head_dim)[:, : layer.heads]
        out = qkv.new_empty((tokens, layer.heads, layer.latent))
        self._wrapper.run(*q.split(sizes, dim=-1), *cache.split(sizes, dim=-1), out=out)
        return out.view(tokens, -1)

    def _plan(self, rows: Ints, starts: Ints, counts: Ints) -> None:
        lists = np.zeros((3, max(len(rows), self._least_spans) + 1), np.int32)
        lists[0, 1 : len(rows) + 1] = counts
        lists[0] = lists[0].cumsum()
        lists[1, : len(rows)] = rows * self._storage.table.shape[1]
        lists[2, : len(rows)] = starts + counts
        query_offsets, page_offsets, lengths = torch.from_numpy(lists).pin_memory()
        layer, dtype = self._layer, self._storage.pages.dtype
        # `plan` copies from one pinned buffer, which the step before may not have read yet.
        self._planned.synchronize()
        self._wrapper.plan(
            query_offsets,
            page_offsets,
            self._storage.table.view(-1),  # a span's pages are read where they lie, from its row
            lengths[:-1],
            layer.heads,
            layer.latent,
            layer.head_dim - layer.latent,
            PAGE_SIZE,
            causal=True,
            sm_scale=layer.scale,
            q_data_type=dtype,
            kv_data_type=dtype,
        )
        self._planned.record()
