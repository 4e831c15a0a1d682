"""Each row's matcher, and the masks of a step's rows, filled on threads."""

import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workers.grammar.matchers import Matchers
from workers.grammar.native import Matcher
from workers.scheduler.plan import Ints

NO_TOKEN = -1
MAX_THREADS = 8  # beyond this they only queue for the GIL
# What each further thread costs the step, in waking it and in passing it the GIL. So n threads take
# work / n + n * this, which is least where n is the square root of work / this.
_THREAD_SECONDS = 200e-6

# A mask cannot be interrupted, and every row waits for it. After a slow one the rows are timed one
# by one for a while, and a row that overdraws its allowance is ended.
_SLOW_SECONDS = 0.02
_TIMED_STEPS = 32
_ALLOWANCE_SECONDS = 1.0
_ALLOWANCE_PER_STEP = 0.01

log = logging.getLogger(__name__)


class Batch:
    """A row's last token waits until its next mask, so that a step wakes the threads only once."""

    def __init__(self, matchers: Matchers, rows: int, threads: int) -> None:
        self._native = matchers
        self._threads = max(1, min(threads, MAX_THREADS))
        self._pool = ThreadPoolExecutor(self._threads, "grammar-mask")
        self._matchers = np.empty(rows, np.object_)
        self.unread = np.full(rows, NO_TOKEN, np.int32)
        self._spared = np.zeros((rows, len(matchers.special_words)), np.int32)
        self._debt = np.zeros(rows)  # seconds; infinite for a row that cannot go on
        self._debt_step = np.zeros(rows, np.int64)
        self._step = 0
        self._timed_until = 0
        self._row_seconds = 20e-6
        self._last = np.zeros(rows, np.int32)

    def place(self, row: int, matcher: Matcher, spared: NDArray[np.int32], last: int) -> None:
        """`last` is the latest token, which the matcher has read."""
        self._matchers[row] = matcher
        self._spared[row] = spared
        self._last[row] = last
        self.unread[row] = NO_TOKEN
        self._debt[row] = 0

    def vacate(self, row: int, *, keep: bool) -> int:
        """With `keep`, the matcher is brought up to date. Returns the latest token."""
        token = int(self.unread[row])
        if keep and token != NO_TOKEN:
            self._native.accept([self._matchers[row]], [token])
        self._matchers[row] = None
        return int(self._last[row]) if token == NO_TOKEN else token

    def fill(self, rows: Ints, out: NDArray[np.int32]) -> None:
        native, count = self._native, len(rows)
        self._step += 1
        tokens = self.unread[rows]
        self.unread[rows] = NO_TOKEN
        self._last[rows] = last = np.where(tokens == NO_TOKEN, self._last[rows], tokens)

        best = math.isqrt(int(count * self._row_seconds / _THREAD_SECONDS))
        parts = min(self._threads, count, best) or 1
        work = self._fill_timed if self._step <= self._timed_until else self._fill_together
        cuts = [slice(count * k // parts, count * (k + 1) // parts) for k in range(parts)]
        others = [self._pool.submit(work, rows[cut], tokens[cut], out[cut]) for cut in cuts[1:]]
        first = cuts[0]
        seconds = [work(rows[first], tokens[first], out[first]), *(job.result() for job in others)]
        self._row_seconds += (sum(seconds) / count - self._row_seconds) / 8
        if max(seconds) > _SLOW_SECONDS:
            self._timed_until = self._step + _TIMED_STEPS

        out[:, native.special_words] &= self._spared[rows]
        for index in np.flatnonzero(native.leads_surrogate[last]):
            out[index] &= native.no_surrogate
        out[self._debt[rows] > _ALLOWANCE_SECONDS] = 0

    def retract(self, rows: Ints, counts: Ints) -> None:
        if len(rows):
            self._native.roll_back(self._matchers[rows].tolist(), counts.tolist())

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    def _fill_together(self, rows: Ints, tokens: NDArray[Any], out: NDArray[np.int32]) -> float:
        started = time.thread_time()
        matchers = self._matchers[rows]
        moved = tokens != NO_TOKEN
        for refused in self._native.accept(matchers[moved].tolist(), tokens[moved].tolist()):
            self._debt[rows[moved][refused]] = np.inf
        try:
            self._native.fill(matchers.tolist(), out)
        except RuntimeError:
            if len(rows) > 1:
                self._fill_timed(rows, np.full(len(rows), NO_TOKEN), out)
            else:
                log.exception("A grammar's mask failed")
                self._debt[rows] = np.inf
        return time.thread_time() - started

    def _fill_timed(self, rows: Ints, tokens: NDArray[Any], out: NDArray[np.int32]) -> float:
        total = 0.0
        for index, row in enumerate(rows.tolist()):
            one = slice(index, index + 1)
            total += (seconds := self._fill_together(rows[one], tokens[one], out[one]))
            repaid = (self._step - self._debt_step[row]) * _ALLOWANCE_PER_STEP
            self._debt[row] = max(self._debt[row] - repaid, 0) + seconds
            self._debt_step[row] = self._step
            if _ALLOWANCE_SECONDS < self._debt[row] < np.inf:
                log.warning("Ending a request whose grammar takes %.0f ms a token", seconds * 1e3)
        return total
