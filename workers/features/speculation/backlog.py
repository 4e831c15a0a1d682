"""Which rows a draft model follows, and which of their pages it has yet to compute.

A busy worker drafts for nobody, so the draft model skips the requests that come then. Once the
worker is quiet, such a request earns credit in each step that could have had drafts for it, and is
caught up when that covers its tokens. So only answers that are long enough to repay it cost that.
"""

import numpy as np

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.scheduler.plan import Ints, Plan
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler

CHEAP_TOKENS_PER_REQUEST = 4  # with fewer, the draft model's passes cost more than they gain
FIRST_CREDIT = 4  # full steps of tokens, for a request that finds the worker quiet
CREDIT_PER_STEP = 16  # tokens
SHORTEST_ANSWER = 3  # that can have a draft


class Backlog:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._limits = limits = scheduler.limits
        self._table = scheduler.tables.table[0]
        # Neither a state nor a window can be computed later from what is still there.
        self.may_skip = not (limits.state_pages or scheduler.tables.sliding)
        self.followed = np.ones(limits.rows, np.bool_)
        self._has_draft = np.zeros(limits.pages, np.bool_)  # its KV, or will by the page's end
        self._checked = np.zeros(limits.rows, np.int32)  # leading pages that have it
        self._credit = np.zeros(limits.rows, np.int64)  # how far the row may be, to be caught up
        scheduler.pool.on_allocated = lambda pages: self._has_draft.put(pages, False)

    def is_quiet(self, requests: int) -> bool:
        return requests * CHEAP_TOKENS_PER_REQUEST <= self._limits.cheap_tokens

    def admit(self, request: Request, start: int) -> None:
        """`start` of its tokens come from the cache."""
        if not self.may_skip:
            return
        row, limits, scheduler = request.row, self._limits, self._scheduler
        had = self._has_draft[self._table[row, : start // PAGE_SIZE]]
        self._checked[row], self._credit[row] = 0, np.count_nonzero(had) * PAGE_SIZE
        coming = min(len(scheduler.rows.requests) + scheduler.waiting.requests, limits.rows)
        self.followed[row] = (
            self.is_quiet(coming)
            and start - self._credit[row] < FIRST_CREDIT * limits.step_tokens
            and request.job.sampling.max_tokens >= SHORTEST_ANSWER
        )

    def earn(self, rows: Ints, positions: Ints) -> None:
        self._credit[rows] += CREDIT_PER_STEP
        self.followed[rows] |= self._credit[rows] > positions

    def gaps(self, plan: Plan) -> tuple[Ints, Ints]:
        """For each span, the start and end of what to compute again before it, in whole pages.

        They are looked at as the row passes them, since until then the cache may swap them.
        """
        starts, ends = np.zeros_like(plan.rows), np.zeros_like(plan.rows)
        followed = self.followed[plan.rows]
        if not (self.may_skip and followed.any()):
            return starts, ends
        own = followed.repeat(plan.counts)
        places = plan.rows.repeat(plan.counts)[own], plan.positions[own] // PAGE_SIZE
        self._has_draft[self._table[places]] = True
        passed = plan.starts // PAGE_SIZE
        for span in np.flatnonzero(followed & (passed > self._checked[plan.rows])).tolist():
            row = plan.rows.item(span)
            first, self._checked[row] = self._checked.item(row), passed[span]
            pages = self._table[row, first : passed[span]]
            if len(lacking := np.flatnonzero(~self._has_draft[pages]) + first):
                starts[span], ends[span] = lacking[0], lacking[-1] + 1
                self._has_draft[pages] = True
        return starts * PAGE_SIZE, ends * PAGE_SIZE
