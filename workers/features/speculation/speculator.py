"""Drafts and their verification.

A token is a function of the logits, the seed and the position. So the token after each draft is
sampled as it would be without speculation, and a draft holds if it is the token sampled before it.
The answer is thus the very same, greedy or not, whatever the drafter does.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from trunkline.protocol.wire import Load
from trunkline.workers.features.interface import Feature
from trunkline.workers.features.speculation.lengths import Lengths
from trunkline.workers.sampling.sampler import Sampler
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Flags, Ints
from trunkline.workers.scheduler.rows import Rows
from trunkline.workers.scheduler.scheduler import Step

NO_DRAFT = -2  # equal to no sample, not even NO_TOKEN


class Drafter(Protocol):
    least_chance: float  # a draft that is less likely to hold does not repay its cost

    def offer(self, state: Rows, rows: Ints, most: Ints) -> Ints:
        """How many drafts it has for each of `rows`, up to `most`."""

    def draft(self, step: Step, state: Rows, sampler: Sampler) -> None:
        """Before every step's forward pass: make its drafts, if it has any."""

    def read(self) -> Ints:
        """[depths, rows] those drafts, which are now in their cells too. The pass is running."""

    def observe(self, step: Step, state: Rows, wanted: Callable[[], bool]) -> None:
        """After every step's sampling has been launched. `wanted()`: the next may have drafts."""


class _Verdict(NamedTuple):
    """Of a step's samples."""

    rows: Ints
    depths: Ints
    drafts: Ints
    right: Flags
    alive: Flags
    standing: Flags


class Speculator(Feature):
    def __init__(self, drafter: Drafter, limits: Limits) -> None:
        self._drafter = drafter
        self._limits = limits
        self._lengths = Lengths(limits, drafter.least_chance)
        self._verdicts: list[_Verdict] = []
        self._drafted = self._accepted = 0

    def offer(self, state: Rows, rows: Ints, most: Ints) -> Ints:
        counts = self._lengths.choose(rows, most)
        if counts.any():
            counts = self._drafter.offer(state, rows, counts)
        return counts if self._lengths.worthwhile(rows, counts) else np.zeros_like(counts)

    def draft(self, step: Step, state: Rows, sampler: Sampler) -> None:
        self._drafter.draft(step, state, sampler)

    def observe(self, step: Step, state: Rows) -> None:
        if step.depths is not None:  # first, since the device will not run ahead of this step
            self._drafter.observe(step, state, lambda: True)
        self._tally()
        for request in step.admitted:
            self._lengths.reset(request.row)
        self._lengths.update(step.plan.rows)
        if step.depths is None:
            self._drafter.observe(step, state, lambda: self._would_draft(step.plan.sample_rows))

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
        standing: Flags = alive & (misses == misses[np.arange(len(rows)) - depths])
        self._verdicts.append(_Verdict(rows, depths, drafts, right, alive, standing))
        return standing

    def report(self, load: Load) -> None:
        self._tally()
        load.drafted_tokens, load.accepted_drafts = self._drafted, self._accepted

    def _would_draft(self, rows: Ints) -> bool:
        """For a step of these rows alone."""
        limits = self._limits
        if not len(rows) or (depth := limits.cheap_tokens // len(rows) - 1) <= 0:
            return False
        most = np.full_like(rows, min(depth, limits.draft_depth))
        return self._lengths.worthwhile(rows, self._lengths.choose(rows, most))

    def _tally(self) -> None:
        """Not in `verify`, for which the device waits."""
        for rows, depths, drafts, right, alive, standing in self._verdicts:
            tried = standing & (drafts != NO_DRAFT)
            self._lengths.record(rows[tried], right[tried])
            self._drafted += int(np.count_nonzero(depths[alive]))
            self._accepted += int(np.count_nonzero(depths[standing]))
        self._verdicts.clear()
