"""Drafts from a smaller model, which computes every token that the served one does.

Its KV thus lies in the same pages, and a prefix hit or a restored page serves both.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.features.speculation.passes import Passes
from trunkline.workers.models.interface import LanguageModel
from trunkline.workers.runner.interface import Network, Runner, Switch
from trunkline.workers.sampling.sampler import Sampler
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Ints
from trunkline.workers.scheduler.rows import Rows
from trunkline.workers.scheduler.scheduler import Step


class DraftModel:
    """A model made to fit another's vocabulary. Sizes of one family differ in their padding."""

    def __init__(self, model: LanguageModel, vocab_size: int) -> None:
        self.hidden_size, self.dtype = model.hidden_size, model.dtype
        self.attention_layers = model.attention_layers
        self.recurrent_layers = model.recurrent_layers
        self.switch = Switch()
        self._model = model
        self._missing = vocab_size - model.vocab_size

    def watch(self, model: Network, tokens: int, device: torch.device) -> Network:
        """It needs nothing of the served model."""
        return model

    def forward(self, batch: ForwardBatch) -> Tensor:
        if self._missing > 0:
            batch = replace(batch, tokens=batch.tokens.clamp(max=self._model.vocab_size - 1))
        return self._model.forward(batch)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._model.logits(hidden)
        if self._missing:
            return functional.pad(logits, (0, self._missing), value=-float("inf"))
        return logits


class StandaloneDrafter:
    least_chance = 0.3

    def __init__(self, runner: Runner, limits: Limits) -> None:
        self._runner = runner
        self._rows = limits.rows
        self._passes: Passes | None = None

    def offer(self, state: Rows, rows: Ints, most: Ints) -> Ints:
        return most

    def draft(self, step: Step, sampler: Sampler) -> None:
        plan = step.plan
        if step.depths is None:
            self._runner.forward(plan)
            return
        self._passes = passes = Passes(self._runner, step, self._rows)
        known = np.ones(len(plan.tokens), np.bool_)
        known[plan.sample_tokens[step.depths > 0]] = False
        counts = plan.counts - passes.drafts
        tokens, positions = plan.tokens[known], plan.positions[known]
        self._runner.forward(replace(plan, counts=counts, tokens=tokens, positions=positions))

        spans = passes.deeper_than(0)
        passes.guess(sampler, spans, 1, counts.cumsum(dtype=np.int32)[spans] - 1)
        for depth in range(1, passes.drafts.max()):
            spans = passes.deeper_than(depth)
            passes.run_singly(spans, depth, passes.cells(spans, depth))
            passes.guess(sampler, spans, depth + 1, np.arange(len(spans), dtype=np.int32))

    def read(self) -> Ints:
        assert self._passes is not None
        return self._passes.read()

    def observe(self, step: Step, state: Rows, wanted: bool) -> None:
        """Each last draft's KV, in case it holds. The host would leave the device idle by now."""
        passes, self._passes = self._passes, None
        if passes:
            spans = passes.deeper_than(0)
            depths = passes.drafts[spans]
            passes.run_singly(spans, depths, passes.cells(spans, depths - 1))
