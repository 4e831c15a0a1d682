"""Sparse attention on a GPU. Its launches depend on nothing but the number of tokens."""

import math
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from trunkline.shared.child import StartupError
from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.attention.interface import Caches, sole_table
from trunkline.workers.attention.latent import check_sizes, store_latent, tilings_for
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.attention.sparse import SCORE_BYTES
from trunkline.workers.attention.sparse.kernels import (
    attend_chosen,
    choose_best,
    merge_pieces,
    score_keys,
)
from trunkline.workers.device.traits import traits_of
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Plan

SCORE_BLOCK, CHOICE_BLOCK = 128, 8192
SCORE_PROGRAMS = 4096  # to aim for. Those of a short context leave at once
LEAST_SCORE_PIECES, MOST_SCORE_PIECES = 16, 256
MOST_PIECES = 32  # of one token's choice


class CudaSparseAttention:
    graphable = True

    def __init__(self, layers: Sequence[AttentionLayer], caches: Caches, limits: Limits) -> None:
        layer, pages = layers[0], caches[layers[0].index].pages
        assert layer.indexer is not None
        check_sizes(layer.cache)
        keys = layer.indexer.cache
        if keys.head_dim != 2 * keys.latent or layer.top > CHOICE_BLOCK:
            raise StartupError(
                "On a GPU, index_head_dim must be twice qk_rope_head_dim, and index_topk at most "
                f"{CHOICE_BLOCK:,}."
            )
        if sole_table(caches) is None:  # a choice names pages, for several layers
            raise StartupError(
                "On a GPU, sparse attention cannot share its cache with a model that has sliding "
                "windows; choose another --speculative-draft-model-path."
            )
        self._caches = caches
        self._tiling = tilings_for(layer.heads, pages.dtype, pages.device)[0]
        self._programs = traits_of(pages.device).multiprocessors * self._tiling.programs_per_sm
        width = triton.cdiv(limits.context_length, 16) * 16
        at_once = min(max(SCORE_BYTES // (4 * width), 1), limits.step_tokens)
        self._scores = pages.new_empty((at_once, width), dtype=torch.int32)
        self.chosen = pages.new_zeros((limits.step_tokens, layer.top), dtype=torch.int32)

    def prepare(self, plan: Plan) -> None:
        """The batch says all that the kernels need."""

    def choose(
        self, indexer: AttentionLayer, qk: Tensor, weights: Tensor, batch: ForwardBatch
    ) -> None:
        cache, (at_once, width) = self._caches[indexer.index], self._scores.shape
        store_latent(indexer, qk, cache, batch)
        for first in range(0, len(qk), at_once):
            tokens = min(len(qk) - first, at_once)
            pieces = min(max(SCORE_PROGRAMS // tokens, LEAST_SCORE_PIECES), MOST_SCORE_PIECES)
            score_keys[tokens, min(pieces, triton.cdiv(width, 4 * SCORE_BLOCK))](
                qk,
                weights,
                self._scores,
                cache.pages,
                cache.table,
                batch.rows,
                batch.cache_positions,
                first,
                width,
                cache.table.shape[1],
                PAGE_STRIDE=cache.pages.stride(0),
                HEADS=indexer.heads,
                DIM=indexer.cache.head_dim,
                TOP=indexer.top,
                BLOCK_H=max(triton.next_power_of_2(indexer.heads), 16),
                BLOCK_N=SCORE_BLOCK,
                num_stages=2,
            )
            choose_best[(tokens,)](
                self._scores,
                self.chosen,
                cache.table,
                batch.rows,
                batch.cache_positions,
                first,
                width,
                cache.table.shape[1],
                TOP=indexer.top,
                BLOCK=CHOICE_BLOCK,
                num_warps=16,
            )

    def __call__(self, layer: AttentionLayer, qkv: Tensor, batch: ForwardBatch) -> Tensor:
        spec, cache, tiling = layer.cache, self._caches[layer.index], self._tiling
        tokens, heads = len(qkv), layer.heads
        programs = tokens * triton.cdiv(heads, tiling.rows)
        pieces = min(self._programs // programs, layer.top // tiling.shortest, MOST_PIECES) or 1
        out = qkv.new_empty((tokens, heads * spec.latent))
        partials = qkv.new_empty((tokens, pieces, heads, spec.latent)) if pieces > 1 else out
        log_totals = qkv.new_empty((tokens, pieces, heads), dtype=torch.float32)
        store_latent(layer, qkv, cache, batch)
        attend_chosen[programs, pieces](
            qkv,
            partials,
            log_totals,
            self.chosen,
            cache.pages,
            batch.rows,
            batch.cache_positions,
            layer.scale * math.log2(math.e),
            PAGE_STRIDE=cache.pages.stride(0),
            HEADS=heads,
            DIM=spec.head_dim,
            LATENT=spec.latent,
            TOP=layer.top,
            BLOCK_M=tiling.rows,
            BLOCK_N=tiling.block,
            STAGES=tiling.stages,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if pieces > 1:
            merge_pieces[tokens, heads](
                out, partials, log_totals, batch.rows, pieces, heads, spec.latent, MOST_PIECES
            )
        return out
