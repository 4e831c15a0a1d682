"""The work list, read as the kernels read it, on seeded steps of the real scheduler."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.harness.engine import job
from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.attention.work import DIRECT, HEADER_SIZE, Header, Tile, WorkPlanner
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler


def steps(rng, step_tokens, window):
    limits = Limits(rng.choice([3, 24]), 2000, 2048, step_tokens, 100, 10**6)
    limits = replace(limits, draft_depth=rng.choice([0, 4]), cheap_tokens=128, windows=(window,))
    scheduler = Scheduler(limits, offer=lambda _, __, most: most)
    texts = [[n] * rng.choice([3, 260, 400]) for n in range(4)]
    for key in range(rng.choice([1, 3, 20])):
        prompt = [t for _ in range(3) for t in rng.choice(texts[: rng.choice([1, 4])])]
        prompt += [rng.randrange(9) for _ in range(rng.randrange(40))]
        request = Request(key, "", key, job(prompt, rng.randint(1, 45)), np.array(prompt, np.int32))
        scheduler.add(request)
    last = None
    while (step := scheduler.schedule(last)) or last:
        accepted = rng.randrange(5)  # of the last step's drafts
        if step:
            plan = step.plan
            exact = plan if plan.slack is None else plan.moved(np.minimum(plan.slack, accepted))
            yield plan, exact.positions, scheduler.tables.table[0]
        if last:
            depths = 0 * last.plan.sample_rows if last.depths is None else last.depths
            stand = scheduler.still_running(last) & (depths <= accepted)
            rows = last.plan.sample_rows[stand]
            for row in rows[scheduler.confirm(rows, 0 * rows, depths[stand])[1]].tolist():
                scheduler.remove(scheduler.rows.requests[row])
        last = step


def entries(work, which, size):
    count, at = work[which], work[which + 1]
    return work[at : at + count * size].reshape(count, size).tolist()


@pytest.mark.parametrize("seed", range(18))
def test_each_token_reads_each_of_its_keys_once_within_the_buffers(seed):
    rng = random.Random(seed)
    step_tokens = rng.choice([100, 700])
    window = (None, None, 100, None, 800, 1100)[seed % 6]
    planner = WorkPlanner(Tile(rng.choice([1, 8]), 64, 64, 50), Tile(32, 64, 128, 33), window)
    for plan, position, table in steps(rng, step_tokens, window):
        tokens, rows = len(plan.tokens), plan.rows.repeat(plan.counts)
        if (changed := planner.plan(plan, table, use_wide=tokens > 8, skip=None)) is not None:
            work = changed
        assert len(work) <= planner.most_words(step_tokens)
        partial = work[HEADER_SIZE:][:tokens]
        oldest = np.maximum(position - (window or 2048) + 1, 0)

        reads = np.zeros((tokens, 2048), np.int8)
        parts = [[] for _ in range(tokens)]
        for which, tile in ((Header.NARROW, planner.narrow), (Header.WIDE, planner.wide)):
            for first, count, row, start, end, part in entries(work, which, 6):
                assert 0 < count <= tile.queries and start % PAGE_SIZE == 0
                for token in work[work[Header.QUERIES_AT] + first :][:count].tolist():
                    since, seen = max(start, oldest[token]), min(end, position[token] + 1)
                    pages = slice(since // PAGE_SIZE, -(-seen // PAGE_SIZE))
                    assert (table[row, pages] == table[rows[token], pages]).all()
                    reads[token, since:seen] += 1
                    parts[token].append(part)
        keys = np.arange(2048)
        assert (reads == ((oldest[:, None] <= keys) & (keys <= position[:, None]))).all()

        merges = {token: (first, n) for token, first, n in entries(work, Header.MERGES, 3)}
        for token, numbers in enumerate(parts):
            first, count = merges.get(token, (DIRECT, 1))
            assert partial[token] == first and sorted(numbers) == list(range(count))
        used = [first + n for first, count in merges.values() for n in range(count)]
        assert len(set(used)) == len(used)
        assert max(used, default=0) < planner.most_partials(step_tokens)
