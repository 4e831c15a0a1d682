"""What is expected of drafts, against drafts that each hold by a known chance."""

import numpy as np
import pytest

from trunkline.workers.features.speculation.lengths import Lengths
from trunkline.workers.scheduler.limits import Limits

DEPTH = 4


@pytest.mark.parametrize("requests", [1, 5])
@pytest.mark.parametrize("chance", [0.5, 0.8])
def test_a_new_request_is_expected_to_fare_as_others_did_despite_a_first_miss(requests, chance):
    limits = Limits(requests, 9, 64, 64, 0, 0, draft_depth=DEPTH)
    lengths, rng = Lengths(limits, 0.25, shared=True), np.random.default_rng(0)
    rows = np.arange(requests, dtype=np.int32)
    for _ in range(400):
        first_miss = rng.geometric(1 - chance, requests)
        tried = np.minimum(first_miss, DEPTH)
        held = np.concatenate([np.arange(1, DEPTH + 1)[:each] < each for each in first_miss])
        lengths.record(rows.repeat(tried), held)
        lengths.update(rows)
    lengths.reset(0)
    lengths.record(rows[:1], np.array([False]))
    lengths.update(rows)
    assert lengths.gain(rows[:1], np.ones(1, np.int32)) == pytest.approx(chance, abs=0.08)
