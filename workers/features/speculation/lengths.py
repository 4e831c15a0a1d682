"""How many tokens are worth drafting for each request, by how its recent drafts have fared."""

import math

import numpy as np

from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Flags, Ints

HOPE = 0.75  # the acceptance assumed without evidence; it counts as one trial
MEMORY = 0.97  # evidence fades by this each step, so a request that has backed off tries again
SHARED_MEMORY = 0.99  # likewise for that of all requests, in which a step counts as one of them
SHARED_WEIGHT = 32  # the most of a request's own trials that this is worth


class Lengths:
    """`update` does the arithmetic beforehand, as the device may idle while drafts are chosen."""

    def __init__(self, limits: Limits, least_chance: float, *, shared: bool) -> None:
        self._shared = shared
        self._log_least = math.log(least_chance)
        self._depths = np.arange(limits.draft_depth + 1)
        self._hits = np.zeros(limits.rows)
        self._trials = np.zeros(limits.rows)
        self._shared_hits = self._shared_trials = 0.0
        self._worth = np.zeros(limits.rows, np.int32)
        self._gains = np.zeros((limits.rows, len(self._depths)))  # tokens, by the number of drafts

    def choose(self, rows: Ints, most: Ints) -> Ints:
        return np.minimum(self._worth[rows], most)

    def gain(self, rows: Ints, counts: Ints) -> float:
        """The tokens to expect of so many drafts, for each request."""
        return float(self._gains[rows, counts].sum()) / len(rows)

    def reset(self, row: int) -> None:
        self._hits[row] = self._trials[row] = 0

    def record(self, rows: Ints, held: Flags) -> None:
        np.add.at(self._trials, rows, 1)
        np.add.at(self._hits, rows[held], 1)
        if self._shared and len(held):
            requests = np.count_nonzero(np.diff(rows)) + 1
            self._shared_hits += np.count_nonzero(held) / requests
            self._shared_trials += len(held) / requests

    def update(self, rows: Ints) -> None:
        """Each draft holds only if all before it do, so its chance is a power of the acceptance."""
        self._hits *= MEMORY
        self._trials *= MEMORY
        self._shared_hits *= SHARED_MEMORY
        self._shared_trials *= SHARED_MEMORY
        # Or each new request would have to find out for itself what a drafter is worth.
        hope = (self._shared_hits + HOPE) / (self._shared_trials + 1)
        weight = min(self._shared_trials + 1, SHARED_WEIGHT)
        rate = (self._hits[rows] + weight * hope) / (self._trials[rows] + weight)
        self._worth[rows] = self._log_least / np.log(rate)
        self._gains[rows] = (rate[:, None] ** self._depths).cumsum(axis=1) - 1
