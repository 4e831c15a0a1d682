"""Drafts from a smaller model, which computes every token that the served one does.

Its KV thus lies in the same pages, and a prefix hit or a restored page serves both. Nobody else
reads a page until it is full. So while a row has no drafts, the model computes its answer a page at
a time, and reads its KV once for all those tokens.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.attention.forward_batch import ForwardBatch
from trunkline.workers.features.speculation.passes import Passes
from trunkline.workers.models.interface import LanguageModel
from trunkline.workers.runner.interface import Network, Runner, Switch
from trunkline.workers.sampling.sampler import Sampler
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Flags, Ints, Plan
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
        self._step_tokens = limits.step_tokens
        self._passes: Passes | None = None
        # A snapshot of recurrent state may be taken within a page.
        self._may_lag = not limits.state_pages and limits.step_tokens >= PAGE_SIZE
        self._given = np.zeros(limits.rows, np.int32)  # the tokens that a row was admitted with
        self._lag = np.zeros(limits.rows, np.int32)  # that only the served model has computed

    def offer(self, state: Rows, rows: Ints, most: Ints) -> Ints:
        return most

    def draft(self, step: Step, state: Rows, sampler: Sampler) -> None:
        plan = step.plan
        for request in step.admitted:
            self._given[request.row], self._lag[request.row] = len(request.tokens), 0
        if step.depths is None:
            ends = plan.starts + plan.counts
            waits = (plan.starts >= self._given[plan.rows]) & (ends % PAGE_SIZE > 0) & self._may_lag
            if plan.slack is not None:  # its page may be full
                waits &= plan.slack == 0
            self._lag[plan.rows[waits]] += 1
            self._catch_up(plan, state, ~waits, ends)
            return
        if (lagging := self._lag[plan.rows] > 0).any():  # none of which has slack
            self._catch_up(plan, state, lagging, plan.starts)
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

    def observe(self, step: Step, state: Rows, wanted: Callable[[], bool]) -> None:
        """Each last draft's KV, in case it holds."""
        if step.depths is not None:
            passes = Passes(self._runner, step, self._rows)
            spans = passes.deeper_than(0)
            depths = passes.drafts[spans]
            passes.run_singly(spans, depths, passes.cells(spans, depths - 1))

    def _catch_up(self, plan: Plan, state: Rows, chosen: Flags, ends: Ints) -> None:
        """Compute the chosen spans' rows as far as their `ends`, in as few passes as hold them."""
        spans = np.flatnonzero(chosen).astype(np.int32)
        rows = plan.rows[spans]
        starts = plan.starts[spans] - self._lag[rows]
        counts, self._lag[rows] = ends[spans] - starts, 0
        while len(rows):
            offsets = counts.cumsum(dtype=np.int32)
            fit = int(offsets.searchsorted(self._step_tokens, "right"))
            token_rows = rows[:fit].repeat(counts[:fit])
            positions = np.arange(len(token_rows), dtype=np.int32)
            positions += (starts + counts - offsets)[:fit].repeat(counts[:fit])
            unread = positions >= state.confirmed[token_rows]
            tokens = np.where(unread, ~token_rows, state.tokens[token_rows, positions])
            part = replace(plan, rows=rows[:fit], starts=starts[:fit], counts=counts[:fit])
            slack = plan.slack_of(spans[:fit])
            self._runner.forward(replace(part, tokens=tokens, positions=positions, slack=slack))
            spans, rows, starts, counts = spans[fit:], rows[fit:], starts[fit:], counts[fit:]
