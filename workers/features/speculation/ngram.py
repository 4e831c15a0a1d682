"""Drafts from the request's own text: what followed its last few tokens when they last occurred."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from trunkline.workers.device.transfer import upload_into
from trunkline.workers.runner.cells import Cells
from trunkline.workers.sampling.sampler import Sampler
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Ints
from trunkline.workers.scheduler.rows import Rows
from trunkline.workers.scheduler.scheduler import Scheduler, Step

MATCH_LENGTHS = (2, 4, 8)  # tokens; the longest that matches is trusted


class NgramDrafter:
    least_chance = 0.15
    consistent = False

    def __init__(self, limits: Limits, last_tokens: Tensor) -> None:
        self._cells = Cells(last_tokens, limits.rows).drafts
        self._drafts = np.zeros((limits.draft_depth, limits.rows), np.int32)
        self._offsets = np.arange(2 * limits.draft_depth + 1)

    def start(self, scheduler: Scheduler) -> None:
        pass

    def offer(self, state: Rows, rows: Ints, most: Ints) -> Ints:
        counts = most.copy()
        for index in np.flatnonzero(most).tolist():
            row = rows.item(index)
            text = state.tokens[row, : state.confirmed.item(row)]
            if start := continuation(text):
                coming = text[start:].take(self._offsets, mode="wrap")  # a short one is a loop
                # Its first tokens stand for those in flight: the drafts that agree, and one more.
                skip, drafts = 0, self._drafts[:, row]
                while skip < state.slack[row] and drafts[skip] == coming[skip]:
                    skip += 1
                drafts[:] = coming[skip + state.known.item(row) - len(text) :][: len(drafts)]
            else:
                counts[index] = 0
        return counts

    def draft(self, step: Step, state: Rows, sampler: Sampler) -> None:
        """Straight into the plan."""
        if step.depths is not None:
            tokens, rows = step.plan.tokens, self._drafts.shape[1]
            drafted = ~tokens >= rows
            tokens[drafted] = self._drafts.take(~tokens[drafted] - rows)

    def read(self) -> Ints:
        upload_into(self._cells, self._drafts)
        return self._drafts

    def observe(self, step: Step, state: Rows, wanted: Callable[[], bool]) -> None:
        pass


def continuation(text: Ints) -> int:
    """Where the latest earlier occurrence of the text's ending ends, or 0 if there is none."""
    packed, size = text.tobytes(), text.itemsize
    found, end = 0, len(packed) - size
    for length in MATCH_LENGTHS:
        ending = packed[-length * size :]
        while (at := packed.rfind(ending, 0, end)) > 0 and at % size:
            end = at + len(ending) - 1  # it straddles tokens
        if at < 0:
            break
        end = at + len(ending)  # a longer match is one of these too, so it ends no later
        found = end // size
    return found
