"""Sparse attention on torch's own operators: the CPU path, and the reference for the GPU's."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.attention.interface import AttentionBackend, Caches
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.attention.plain import PlainAttention, narrow
from trunkline.workers.scheduler.plan import Plan

_MAX_QUERIES = 32  # at once, since each has a score for every head and key


def plain_backend(layers: Sequence[AttentionLayer], caches: Caches) -> AttentionBackend:
    return PlainSparseAttention(caches) if layers[0].top else PlainAttention(layers, caches)


class PlainSparseAttention:
    graphable = False

    def __init__(self, caches: Caches) -> None:
        self._caches = caches
        self.chosen = torch.empty(0)  # [tokens, top] places in each one's row; any beyond its own

    def prepare(self, plan: Plan) -> None:
        self._spans = list(
            zip(plan.rows.tolist(), plan.starts.tolist(), plan.counts.tolist(), strict=True)
        )

    def choose(
        self, indexer: AttentionLayer, qk: Tensor, weights: Tensor, batch: ForwardBatch
    ) -> None:
        q = self._store(indexer, qk, batch)
        self.chosen = qk.new_zeros((len(qk), indexer.top), dtype=torch.int64)
        for tokens, keys, later in self._pieces(indexer):
            scores = (weights[tokens, None] @ (q[tokens] @ keys.T).relu_())[:, 0]
            order = scores.masked_fill_(later, -math.inf).argsort(descending=True, stable=True)
            self.chosen[tokens, : len(keys)] = order[:, : indexer.top]

    def __call__(self, layer: AttentionLayer, qkv: Tensor, batch: ForwardBatch) -> Tensor:
        q, results = self._store(layer, qkv, batch), []
        for tokens, keys, later in self._pieces(layer):
            hidden = torch.ones_like(later).scatter_(1, self.chosen[tokens], False) | later
            scores = (q[tokens] @ keys.T * layer.scale).masked_fill_(hidden[:, None], -math.inf)
            results.append(scores.softmax(-1) @ keys[:, : layer.cache.latent])
        return torch.cat(results).flatten(1).to(qkv.dtype)

    def _store(self, layer: AttentionLayer, qk: Tensor, batch: ForwardBatch) -> Tensor:
        """Rotate, and store the keys. Returns float32 [tokens, heads, head_dim] queries."""
        assert layer.rope is not None
        heads = qk.view(len(qk), layer.heads + 1, -1)
        cos, sin = layer.rope[batch.positions, None].chunk(2, dim=-1)
        low, high = heads[..., layer.cache.latent :].chunk(2, dim=-1)
        turned = low * cos - high * sin, high * cos + low * sin
        heads[..., layer.cache.latent :] = torch.cat(turned, dim=-1)

        cache, places = self._caches[layer.index], batch.cache_positions
        slots = cache.table[batch.rows, places // PAGE_SIZE], places % PAGE_SIZE
        if cache.pages.dtype.itemsize == 1:  # torch cannot scatter FP8
            cache.pages.view(torch.uint8)[slots] = narrow(layer, heads[:, -1], cache.pages.dtype)
        else:
            cache.pages[slots] = heads[:, -1].to(cache.pages.dtype)
        return heads[:, :-1].float()

    def _pieces(self, layer: AttentionLayer) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some of a span's tokens, its keys, and [tokens, keys] which come after the token."""
        cache, done = self._caches[layer.index], 0
        for row, start, count in self._spans:
            places = torch.arange(start + count, device=cache.pages.device)
            pages = cache.pages.index_select(0, cache.table[row, places[::PAGE_SIZE] // PAGE_SIZE])
            keys = pages.flatten(0, 1)[: len(places)].float()
            for own in places[start:].split(_MAX_QUERIES):
                yield slice(done, done + len(own)), keys, places > own[:, None]
                done += len(own)
