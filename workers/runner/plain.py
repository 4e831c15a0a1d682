"""Runs a step on torch's own operators: the CPU's runner, and the reference for the GPU's."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from trunkline.workers.attention.forward_batch import Attend, ForwardBatch
from trunkline.workers.attention.interface import NetworkAttention
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.attention.recurrent.layer import RecurrentLayer
from trunkline.workers.runner.cells import Cells
from trunkline.workers.runner.images import ImageFeed
from trunkline.workers.runner.interface import Network
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Ints, Plan


def batch_of(plan: Plan, attention: Attend, device: torch.device) -> ForwardBatch:
    arrays = plan.tokens, plan.positions, plan.rows.repeat(plan.counts)
    tokens, positions, rows = (torch.from_numpy(each).to(device) for each in arrays)
    return ForwardBatch(tokens, positions, rows, positions, attention)


class _NoAttention:
    """For a pass whose one token is padding."""

    def __call__(self, layer: AttentionLayer, qkv: Tensor, batch: ForwardBatch) -> Tensor:
        return qkv.new_zeros(1, layer.heads * (layer.cache.latent or layer.cache.head_dim))

    def choose(
        self, indexer: AttentionLayer, qk: Tensor, weights: Tensor, batch: ForwardBatch
    ) -> None:
        pass

    def recur(self, layer: RecurrentLayer, x: Tensor) -> Tensor:
        spec = layer.state
        return x.new_zeros(1, spec.heads * spec.value_dim if layer.scan else spec.channels)


class PlainRunner:
    def __init__(
        self,
        model: Network,
        attention: NetworkAttention,
        limits: Limits,
        last_tokens: Tensor,
        feed: ImageFeed | None = None,
    ) -> None:
        self._model = model
        self._attention = attention
        self._feed = feed or ImageFeed()
        self._cells = Cells(last_tokens, limits.rows)
        self.last_tokens = last_tokens
        self.hidden = torch.empty(0)

    def forward(self, plan: Plan) -> None:
        if not len(plan.tokens):
            token = self.last_tokens.new_zeros(1)
            self._model.forward(ForwardBatch(token, token, token - 1, token, _NoAttention()))
            return
        if plan.slack is not None:
            plan = plan.moved(np.minimum(self._cells.accepted.cpu().numpy()[plan.rows], plan.slack))
        self._attention.prepare(self._feed.for_attention(plan))
        ids, unread = plan.tokens.copy(), plan.tokens < 0
        ids[unread] = self.last_tokens.cpu().numpy()[~ids[unread]]
        batch = batch_of(replace(plan, tokens=ids), self._attention, self.last_tokens.device)
        if self._feed.shifts is not None:
            positions = torch.from_numpy(self._feed.positions(plan)).to(batch.tokens.device)
            batch = replace(batch, positions=positions)
        self.hidden = self._model.forward(self._feed.add_to(batch))

    def logits(self, tokens: Ints) -> Tensor:
        return self._model.logits(self.hidden[torch.from_numpy(tokens)])
