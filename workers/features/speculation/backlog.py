"""How far a draft model is behind the served one, and for which rows it is to keep up.

A busy worker drafts for nobody, so the draft model skips the requests that come then. Once the
worker is quiet, such a request earns credit in each step that could have had drafts for it, and is
caught up when that covers its tokens. So only answers that are long enough to repay it cost that.
"""

import numpy as np

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.scheduler.plan import Flags, Ints
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler

CHEAP_TOKENS_PER_REQUEST = 4  # with fewer, the draft model's passes cost more than they gain
FIRST_CREDIT_STEPS, CREDIT_PER_STEP = 4, 16  # the tokens of so many full steps; tokens


class Backlog:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._limits = limits = scheduler.limits
        # Neither a state nor a window can be computed later from what is still there.
        self._may_skip = not (limits.state_pages or scheduler.tables.sliding)
        self._names = [b""] * limits.pages  # of each page, when the draft model last computed it
        self._credit = np.zeros(limits.rows, np.int64)
        self.lag = np.zeros(limits.rows, np.int32)  # tokens that only the served model has computed

    def is_quiet(self, requests: int) -> bool:
        return requests * CHEAP_TOKENS_PER_REQUEST <= self._limits.cheap_tokens

    def admit(self, request: Request, start: int) -> None:
        """`start` of its tokens come from the cache."""
        row, limits = request.row, self._limits
        if not self._may_skip:
            self.lag[row], self._credit[row] = 0, limits.context_length
            return
        done, name = 0, self._scheduler.pool.name
        for page in self._pages(row, start):
            if self._names[page] != name(page):
                break
            done += PAGE_SIZE
        self.lag[row] = start - done
        coming = len(self._scheduler.rows.requests) + self._scheduler.waiting.requests
        quiet = self.is_quiet(min(coming, limits.rows))
        self._credit[row] = quiet * FIRST_CREDIT_STEPS * limits.step_tokens

    def follows(self, rows: Ints) -> Flags:
        return self.lag[rows] < self._credit[rows]

    def earn(self, rows: Ints) -> None:
        self._credit[rows] += CREDIT_PER_STEP

    def computed(self, row: int, end: int) -> None:
        """Spare later requests the row's cached pages, among its first `end` tokens."""
        if self._may_skip:
            pages = self._pages(row, end)
            for page, name in zip(pages, self._scheduler.pool.names(pages), strict=True):
                self._names[page] = name

    def _pages(self, row: int, end: int) -> list[int]:
        tables = self._scheduler.tables
        count = min(end // PAGE_SIZE, tables.published.item(row))
        pages: list[int] = tables.table[0, row, :count].tolist()
        return pages
