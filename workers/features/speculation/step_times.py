"""What drafts cost, by the time that steps take with them and without.

A drafter's passes may be free beside a large model and outlast a small one's whole step. That also
depends on the host and the load, so it is measured, for each power of two of requests. A trial
times a few steps with drafts and the next few without, and its result stands for a period.
"""

import math
import time
from collections import defaultdict
from statistics import median

from trunkline.workers.scheduler.scheduler import Step

PERIOD = 1024  # steps
SAMPLES = 5  # of each kind
SETTLING = 2  # steps of a kind that are not timed, since they overlap with the last of another


class _Trial:
    def __init__(self) -> None:
        self.cost = 0.0  # nothing, while it wants steps with drafts, and then endless
        self.age = 0
        self._drafting: list[tuple[float, int]] = []
        self._plain: list[float] = []

    def add(self, seconds: float, depth: int) -> None:
        drafting, plain = self._drafting, self._plain
        if len(plain) == SAMPLES:
            self.age += 1
        elif depth and len(drafting) < SAMPLES:
            drafting.append((seconds, depth))
            self.cost = 0 if len(drafting) < SAMPLES else math.inf
        elif not depth and len(drafting) == SAMPLES:
            plain.append(seconds)
            if len(plain) == SAMPLES:
                self.cost = median((each / median(plain) - 1) / depth for each, depth in drafting)


class StepTimes:
    def __init__(self) -> None:
        self._trials: defaultdict[int, _Trial] = defaultdict(_Trial)  # by size
        self._kind: tuple[int, bool] | None = None  # of the last step: its size, and if it drafted
        self._streak = 0
        self._last = 0.0

    def record(self, step: Step) -> None:
        """Call at the same point of every step. Those with a prompt are not timed."""
        plan, now = step.plan, time.perf_counter()
        size, depth = len(plan.rows).bit_length(), 0 if step.drafts is None else step.drafts.max()
        decoding = len(plan.tokens) == len(plan.sample_rows) and not step.admitted
        kind = (size, depth > 0) if decoding else None
        self._streak = self._streak + 1 if kind and kind == self._kind else 0
        if self._streak >= SETTLING:
            self._trials[size].add(now - self._last, depth)
            if self._trials[size].age == PERIOD:
                del self._trials[size]
        self._kind, self._last = kind, now

    def cost(self, requests: int) -> float:
        """The tokens that each depth of drafts must gain for each request, to repay its time."""
        return self._trials[requests.bit_length()].cost
