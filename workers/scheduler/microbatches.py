"""Which rows take part in a step, when several steps pass through a pipeline's stages at once."""

from dataclasses import replace

import numpy as np

from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Flags, Ints, Plan
from trunkline.workers.scheduler.rows import Rows

_NOBODY = -1


class Microbatches:
    """A prompt's chunks follow one another at once, but a decoding row waits for its token.

    So that no stage stands idle meanwhile, a step takes only one stage's share of those rows.
    """

    def __init__(self, limits: Limits, rows: Rows) -> None:
        self._limits = limits
        self._rows = rows
        self._unsampled = np.full(limits.rows, _NOBODY, np.int32)  # the epoch of whoever waits

    def choose(self, rows: Ints) -> Ints:
        """Of the rows with work to do, oldest first."""
        state, limits = self._rows, self._limits
        chosen = state.known[rows] - state.computed[rows] > 1
        prompts = int(np.count_nonzero(chosen))
        share = min(-((prompts - len(rows)) // limits.stages), limits.step_tokens - prompts)
        ready = ~chosen & (self._unsampled[rows] != state.epoch[rows])
        chosen[np.flatnonzero(ready)[:share]] = True
        return rows[chosen]

    def launch(self, sample_rows: Ints) -> None:
        self._unsampled[sample_rows] = self._rows.epoch[sample_rows]

    def sample(self, plan: Plan, alive: Flags) -> Plan:
        """Its rows may go on. Returns it with only the samples whose requests have their rows."""
        rows = plan.sample_rows[alive]
        self._unsampled[rows] = _NOBODY
        return replace(plan, sample_rows=rows, sample_tokens=plan.sample_tokens[alive])
