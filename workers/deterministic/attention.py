"""A GPU's attention with one kernel and one tile for every query, and no KV range split or shared.

A token folds in the blocks of its KV from first to last. Those that its tile reads for other
queries are masked, and change no bit.
"""

from collections.abc import Iterator

import numpy as np
import triton
from torch import Tensor

from trunkline.workers.attention.work import DIRECT, HEADER_SIZE, OPEN, Header, WorkPlanner, runs
from trunkline.workers.attention.worklist import Launch, WorkList
from trunkline.workers.device.traits import traits_of
from trunkline.workers.scheduler.plan import Ints, Plan

PROGRAMS_PER_SM = 16  # at most; they loop


class _WholePlanner(WorkPlanner):
    def most_partials(self, tokens: int) -> int:
        return 1  # which none writes

    def _lay_out(self, plan: Plan, page_table: Ints, use_wide: bool, skip: slice | None) -> Ints:
        counts, height, tokens = plan.counts, self.wide.queries, len(plan.tokens)
        span, tile = runs(-(-counts // height))
        skipped, zero = tile * height, np.zeros_like(span)
        first = (counts.cumsum() - counts)[span] + skipped
        size = np.minimum(counts[span] - skipped, height)
        items = np.array((first, size, plan.rows[span], zero, zero + OPEN, zero)).T
        items = items[np.argsort(-plan.positions[first])]  # the longest start first
        header = np.zeros(HEADER_SIZE, np.int32)
        header[Header.QUERIES_AT] = HEADER_SIZE + tokens
        header[Header.WIDE : Header.WIDE + 2] = len(items), HEADER_SIZE + 2 * tokens
        parts = header, np.full(tokens, DIRECT), np.arange(tokens), items
        return np.concatenate(parts, None, dtype=np.int32)


class WholeWorkList(WorkList):
    planner = _WholePlanner

    def launches(self, tokens: int) -> Iterator[Launch]:
        items = min(tokens, self._rows + triton.cdiv(tokens, self._planner.wide.queries))
        most = PROGRAMS_PER_SM * traits_of(self.work.device).multiprocessors
        programs = min(items * self._groups, most)
        yield Launch(Header.WIDE, self._tilings[1], programs, alongside=False, invariant=True)

    def merge(self, out: Tensor) -> None:
        """Each token has one item."""
