"""Drafts and their verification.

A token is a function of the logits, the seed and the position. So the token after each draft is
sampled as it would be without speculation, and a draft holds if it is the token sampled before it.
The answer is thus the very same, greedy or not, whatever the drafter does.

The device accepts drafts, and runs the next forward pass from where they end. The host reads the
same tokens during that pass, and so knows the positions by the time that it samples.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np
from torch import Tensor

from trunkline.protocol.wire import Load
from trunkline.workers.features.interface import Feature
from trunkline.workers.features.speculation.lengths import Lengths
from trunkline.workers.features.speculation.step_times import StepTimes
from trunkline.workers.features.speculation.verification import NO_DRAFT, Verifier
from trunkline.workers.sampling.sampler import Sampler
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Flags, Ints, Plan
from trunkline.workers.scheduler.rows import Rows
from trunkline.workers.scheduler.scheduler import Scheduler, Step

LEAST_GAIN = 0.1  # tokens for each request; to verify drafts makes a step about this much longer


class Drafter(Protocol):
    least_chance: float  # a draft that is less likely to hold does not repay its cost
    consistent: bool  # how its drafts fare in one request tells how they will in the next

    def start(self, scheduler: Scheduler) -> None:
        """Before any other call."""

    def offer(self, state: Rows, rows: Ints, most: Ints) -> Ints:
        """How many drafts it has for each of `rows`, up to `most`."""

    def draft(self, step: Step, state: Rows, sampler: Sampler) -> None:
        """Before every step's forward pass: make its drafts, if it has any."""

    def read(self) -> Ints:
        """[depths, rows] those drafts, which are now in their cells too. The pass is running."""

    def observe(self, step: Step, state: Rows, wanted: Callable[[], bool]) -> None:
        """After every step's sampling has been launched. `wanted()`: the next may have drafts."""


class Speculator(Feature):
    def __init__(
        self,
        drafter: Drafter,
        times: StepTimes | None,
        limits: Limits,
        last_tokens: Tensor,
        *,
        waits: bool,
    ) -> None:
        """`waits`: the runners need exact positions."""
        self._drafter = drafter
        self._times = times
        self._limits = limits
        self._lengths = Lengths(limits, drafter.least_chance, shared=drafter.consistent)
        self._verifier = Verifier(last_tokens, limits.rows)
        self._waits = waits
        self._moves = np.zeros(limits.rows, np.int32)  # the drafts that `verify` last accepted
        self._drafted = self._accepted = 0

    @property
    def needs_positions(self) -> bool:
        return self._waits

    def start(self, scheduler: Scheduler) -> None:
        self._drafter.start(scheduler)

    def offer(self, state: Rows, rows: Ints, most: Ints) -> Ints:
        counts = self._lengths.choose(rows, most)
        if self._worthwhile(rows, counts):
            counts = self._drafter.offer(state, rows, counts)
            if self._worthwhile(rows, counts):
                return counts
        return np.zeros_like(counts)

    def draft(self, step: Step, state: Rows, sampler: Sampler) -> None:
        self._drafter.draft(step, state, sampler)

    def with_positions(self, step: Step) -> Step:
        """A step with slack, once the one before it is verified."""
        plan = step.plan
        assert plan.slack is not None
        return replace(step, plan=plan.moved(np.minimum(self._moves[plan.rows], plan.slack)))

    def observe(self, step: Step, state: Rows, drafts: Ints | None) -> None:
        rows = step.plan.sample_rows
        for request in step.admitted:
            self._lengths.reset(request.row)
        self._lengths.update(step.plan.rows)
        if self._times:
            self._times.record(step)
        if drafts is None:
            self._drafter.observe(step, state, lambda: self._would_draft(step.plan))
        else:
            assert step.depths is not None
            self._verifier.count(rows, step.depths, drafts)
            self._drafter.observe(step, state, lambda: True)  # which reads the cells of all depths
            self._verifier.advance()

    def drafts(self, step: Step, state: Rows) -> Ints | None:
        """For each sample, the draft of its token, if the answer could go on from that draft."""
        rows, depths = step.plan.sample_rows, step.depths
        if depths is None:
            return None
        drafts = np.full_like(rows, NO_DRAFT)
        drafts[:-1] = np.where(depths, self._drafter.read()[depths - 1, rows], NO_DRAFT)[1:]
        drafts[state.stopped(rows, drafts)] = NO_DRAFT
        return drafts

    def verify(self, step: Step, drafts: Ints, tokens: Ints, alive: Flags) -> Flags:
        """Which of the `alive` samples follow no wrong draft."""
        assert step.depths is not None
        rows, depths = step.plan.sample_rows, step.depths
        right = tokens == drafts
        misses = (~right).cumsum() + right  # before each sample, plus one
        standing: Flags = misses == misses[np.arange(len(rows)) - depths]
        self._moves[rows[standing]] = depths[standing]  # where a row recurs, its last value stands
        standing &= alive
        tried = standing & (drafts != NO_DRAFT)
        self._lengths.record(rows[tried], right[tried])
        self._drafted += int(np.count_nonzero(depths[alive]))
        self._accepted += int(np.count_nonzero(depths[standing]))
        return standing

    def report(self, load: Load) -> None:
        load.drafted_tokens, load.accepted_drafts = self._drafted, self._accepted

    def _would_draft(self, plan: Plan) -> bool:
        """In the next step. To ready a drafter in a large one would cost more than it gains."""
        limits, rows = self._limits, plan.sample_rows
        if len(plan.tokens) > limits.cheap_tokens:
            return False
        if not len(rows) or (depth := limits.cheap_tokens // len(rows) - 1) <= 0:
            return False
        most = np.full_like(rows, min(depth, limits.draft_depth))
        return self._worthwhile(rows, self._lengths.choose(rows, most))

    def _worthwhile(self, rows: Ints, counts: Ints) -> bool:
        if (gain := self._lengths.gain(rows, counts)) < LEAST_GAIN:
            return False
        return not self._times or gain / counts.max() >= self._times.cost(len(rows))
