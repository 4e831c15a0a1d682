"""Drafts from a checkpoint's own prediction layer.

At each position that layer reads the model's hidden state and the *next* token, so it follows each
step's sampling. Its output at a row's newest token gives the first draft, and fed back, the others.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.device.transfer import upload
from trunkline.workers.features.speculation.passes import Passes
from trunkline.workers.models.decoder import declared_by
from trunkline.workers.models.predictor import Predictor
from trunkline.workers.parallel.rpc import RankRPC
from trunkline.workers.runner.interface import Runner
from trunkline.workers.sampling.sampler import Sampler
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Ints
from trunkline.workers.scheduler.rows import Rows
from trunkline.workers.scheduler.scheduler import Step


class PredictionNetwork:
    """The layer as a runner takes it, with its second input in a buffer that graphs can read."""

    def __init__(self, predictor: Predictor) -> None:
        embedding = predictor.vocabulary.embedding
        self.hidden_size, self.dtype = embedding.shape[1], embedding.dtype
        self.attention_layers, self.recurrent_layers = declared_by([predictor.layer])
        self.states = embedding[:0]
        self._predictor = predictor

    def reserve(self, tokens: int) -> None:
        self.states = self.states.new_zeros((tokens, self.hidden_size))

    def forward(self, batch: ForwardBatch) -> Tensor:
        return self._predictor.forward(self.states[: len(batch.tokens)], batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._predictor.vocabulary.logits(hidden)


class NextnDrafter:
    least_chance = 0.25

    def __init__(
        self, network: PredictionNetwork, model: Runner, own: Runner, limits: Limits, rpc: RankRPC
    ) -> None:
        def read_model(count: int) -> None:
            network.states[:count] = model.hidden[:count]

        def read_own(tokens: Ints) -> None:
            index = upload(tokens, network.states.device)
            torch.index_select(own.hidden, 0, index, out=network.states[: len(tokens)])

        self._read_model = rpc.on_every_rank(int, read_model)
        self._read_own = rpc.on_every_rank(Ints, read_own)
        self._runner = own
        self._rows = limits.rows
        self._passes: Passes | None = None
        # Of the last step: the index of a row's token there, less its position; and if it sampled.
        self._offset = np.zeros(limits.rows, np.int32)
        self._sampled = np.zeros(limits.rows, np.bool_)

    def offer(self, state: Rows, rows: Ints, most: Ints) -> Ints:
        counts: Ints = most * self._sampled[rows]
        return counts

    def draft(self, step: Step, sampler: Sampler) -> None:
        plan = step.plan
        self._passes = passes = Passes(self._runner, step, self._rows)
        if step.depths is None:
            return
        spans = passes.deeper_than(0)
        sources = self._offset[plan.rows[spans]] + plan.starts[spans] - 1
        passes.guess(sampler, spans, 1, sources)
        for depth in range(1, passes.drafts.max()):
            self._read_own(sources[passes.drafts[spans] > depth])
            spans = passes.deeper_than(depth)
            passes.run_singly(spans, depth - 1, passes.cells(spans, depth))
            sources = np.arange(len(spans), dtype=np.int32)
            passes.guess(sampler, spans, depth + 1, sources)

    def read(self) -> Ints:
        assert self._passes is not None
        return self._passes.read()

    def observe(self, step: Step, state: Rows) -> None:
        plan, depths = step.plan, 0 if step.depths is None else step.depths
        following = state.tokens[plan.rows.repeat(plan.counts), plan.positions + 1]
        following[plan.sample_tokens] = ~(plan.sample_rows + depths * self._rows)
        self._read_model(len(following))
        self._runner.forward(replace(plan, tokens=following))
        self._offset[plan.rows] = plan.counts.cumsum() - plan.counts - plan.starts
        self._sampled[:] = False
        self._sampled[plan.sample_rows] = True
