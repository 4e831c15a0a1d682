"""What drafts cost, by the time that steps take with them and without.

A drafter's passes may be free beside a large model and outlast a small one's whole step. That also
depends on the host and the load, so it is measured, for each power of two of requests. Now and then
a few steps go each way whatever it costs, so that neither time grows stale.
"""

import math
import time
from collections import defaultdict, deque
from statistics import median

from trunkline.workers.scheduler.scheduler import Step

PERIOD = 1024  # steps
TRIAL = 6  # steps with drafts, and then as many without, that begin each period
SETTLING = 2  # steps of a kind that are not timed, since they overlap with the last of another
SAMPLES = 2 * (TRIAL - SETTLING) - 1  # so that those of a trial are the majority


class _Times:
    def __init__(self) -> None:
        self.steps = 0
        self.plain: deque[float] = deque(maxlen=SAMPLES)
        self.drafting: deque[float] = deque(maxlen=SAMPLES)


class StepTimes:
    def __init__(self) -> None:
        self._by_size: defaultdict[int, _Times] = defaultdict(_Times)
        self._samples: deque[float] | None = None  # that the last step would add to
        self._streak = 0
        self._last = 0.0

    def record(self, step: Step) -> None:
        """Call at the same point of every step."""
        plan, now = step.plan, time.perf_counter()
        times, samples = self._by_size[len(plan.rows).bit_length()], None
        if len(plan.tokens) == len(plan.sample_rows) and not step.admitted:  # it has no prompt
            samples = times.plain if step.drafts is None else times.drafting
            times.steps += 1
        self._streak = self._streak + 1 if samples is self._samples else 0
        if samples is not None and self._streak >= SETTLING:
            samples.append(now - self._last)
        self._samples, self._last = samples, now

    def cost(self, requests: int) -> float:
        """The tokens that drafts must gain for each request, to repay their time."""
        times = self._by_size[requests.bit_length()]
        trial = times.steps % PERIOD // TRIAL
        if trial == 1:
            return math.inf
        if trial == 0 or not (times.plain and times.drafting):
            return 0
        return median(times.drafting) / median(times.plain) - 1
