"""The real scheduler and tiers under seeded loads, with copies as late as a GPU's could be.

A slot of the simulated cache holds a hash of its salt and of every token up to it, so a page that
is overwritten too early, restored too late or taken for another is seen at once. So does each
page of a recurrent state.
"""

import random
import threading
import time
import zlib
from collections import deque
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.harness.cache import cache_for
from tests.harness.engine import job
from trunkline.protocol.wire import Load
from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.engine.pending import PendingRequests
from trunkline.workers.features.kv_offload import archive, host
from trunkline.workers.features.kv_offload.archive import Archiver
from trunkline.workers.features.kv_offload.bound import Bound
from trunkline.workers.features.kv_offload.fetch import Fetcher
from trunkline.workers.features.kv_offload.files import PageFiles
from trunkline.workers.features.kv_offload.host import HostTier
from trunkline.workers.features.kv_offload.memory import HostMemory
from trunkline.workers.features.kv_offload.reader import Reader
from trunkline.workers.features.kv_offload.writer import Writer
from trunkline.workers.kv_cache.mover import PageMover
from trunkline.workers.kv_cache.spec import CacheSpec
from trunkline.workers.parallel.group import Group
from trunkline.workers.parallel.rpc import RankRPC
from trunkline.workers.scheduler.kv_import import KVImport
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.prefix import SNAPSHOT, snapshot_names, whole_pages_digest
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler


class LateMover(PageMover):
    """Runs its copies in order, but only when something waits for them, or by chance."""

    def __init__(self, cache):
        super().__init__(cache)
        self.queue, self.lock = deque(), threading.Lock()

    def gather(self, *arguments):
        return LateCopy(self, super().gather, arguments)

    def scatter(self, *arguments):
        return LateCopy(self, super().scatter, arguments)


class LateCopy:
    def __init__(self, mover, move, arguments):
        self.mover, self.move, self.arguments, self.done = mover, move, arguments, False
        mover.queue.append(self)

    def wait(self):
        with self.mover.lock:
            while not self.done:
                copy = self.mover.queue.popleft()
                copy.move(*copy.arguments)
                copy.done = True

    precede_steps = wait


def values(request, tokens, group):
    weights = np.arange(1, len(tokens) + 1, dtype=np.int64) ** 2
    return (weights * (tokens + 1)).cumsum() + zlib.crc32(request.salt.seed) + group * 2**40


def state_after(request, tokens, pages):
    """[pages, 1]"""
    return values(request, tokens, 0)[-1] + np.arange(1, pages + 1)[:, None] * 2**44


class Worker:
    def __init__(self, rng, folder, pages, step_tokens, slots, windows=(None,), state_pages=0):
        self.rng = rng
        pages += state_pages and 2 * state_pages + 1
        limits = Limits(4, (pages - 1) * len(windows) + 1, 200, step_tokens, 999, 10**6)
        cache, _ = cache_for([CacheSpec(1, 1)], torch.int32, limits)
        self.cache = cache.runs[0][0].zero_().view(torch.int64).numpy()  # [pages, PAGE_SIZE]
        self.mover = LateMover(cache)
        limits = replace(limits, windows=windows, state_pages=state_pages)
        rpc = RankRPC(Group.single())
        memory = HostMemory(self.mover, slots, rpc)
        self.features = [tier := HostTier(memory, limits)]
        if folder:
            files = PageFiles(folder, bytes(32))
            writer = Writer(memory, files, Bound(folder, 10**6), rpc)
            reader = Reader(memory, files, rpc)
            fetcher = Fetcher(tier.slots, files, reader, memory.page_bytes, rng.choice([1e-3, 60]))
            self.features[:0] = Archiver(tier, writer, 1000), fetcher
        self.slots, self.pending = tier.slots, PendingRequests(self.features)
        self.scheduler = Scheduler(limits, tier.restoring)
        self.requests = []
        self.each("start", self.scheduler)

    def each(self, method, *arguments):
        for feature in self.features:
            getattr(feature, method)(*arguments)

    def submit(self, request):
        self.requests.append(request)
        if not self.pending.holds(request):
            assert self.scheduler.add(request)

    def end(self, request):
        self.requests.remove(request)
        if not self.pending.remove(request):
            self.scheduler.remove(request)
        self.each("drop", request)

    def receive(self, request):
        """As pages that another worker hands over."""
        lookup = self.scheduler.lookup(request)
        hit = lookup.longest(lambda _: True)
        if self.scheduler.spare_pages(request, hit) < 0:
            return
        kv_import = KVImport(self.scheduler, lookup, hit)
        tokens, pages, states = request.tokens[: hit.tokens], self.scheduler.limits.state_pages, {}
        if hit.missing and pages:
            salt = request.salt
            names = snapshot_names(tokens, salt, whole_pages_digest(tokens, salt), pages)
            states = dict(zip(names, state_after(request, tokens, pages), strict=True))
        for page, (group, place, name) in zip(kv_import.pages, hit.missing, strict=True):
            contents = values(request, tokens, 0 if group is SNAPSHOT else group.index)
            self.cache[page] = np.resize(states.get(name, contents[place * PAGE_SIZE :]), PAGE_SIZE)
        kv_import.finish(self.rng.choice([len(hit.missing), len(hit.missing) // 2]))

    def step(self):
        for request, _ in self.pending.released():
            assert self.scheduler.add(request)
        step = self.scheduler.schedule()
        if step:
            self.each("prepare", step)
        if self.rng.random() < 0.3:  # all of them, before the step has run
            for copy in list(self.mover.queue):
                copy.wait()
        if step:
            self.run(step.plan, step.changes, step.snapshots)
        return step

    def finish(self):
        while self.requests or any(feature.busy for feature in self.features):
            if not self.step():
                time.sleep(1e-3)  # as a worker's loop does, or the files' threads wait for the GIL

    def run(self, plan, changes, snapshots):
        state, tables, cache = self.scheduler.rows, self.scheduler.tables.table, self.cache
        if changes:
            cache[changes.copies[1]] = cache[changes.copies[0]]
        reads = []
        for row, start, count in zip(plan.rows, plan.starts, plan.counts, strict=True):
            for group, window in enumerate(self.scheduler.limits.windows):
                wanted = values(state.requests[row], state.tokens[row, : start + count], group)
                places, within = np.divmod(np.arange(len(wanted)), PAGE_SIZE)
                slots = tables[group, row, places] * PAGE_SIZE + within
                cache.ravel()[slots[start:]] = wanted[start:]
                oldest = max(start - window + 1, 0) if window else 0
                reads.append((slots[oldest:], wanted[oldest:]))
            request, pages = state.requests[row], self.scheduler.tables.state(row)
            if start:
                before = state_after(request, state.tokens[row, :start], len(pages))
                assert (cache[pages] == before).all()
            cache[pages] = state_after(request, state.tokens[row, : start + count], len(pages))
        assert all((cache.ravel()[slots] == wanted).all() for slots, wanted in reads)
        if snapshots:
            cache[snapshots.copies[1]] = cache[snapshots.copies[0]]
        rows = plan.sample_rows
        _, full = self.scheduler.confirm(rows, np.ones(len(rows), np.int32))
        for row in rows[full].tolist():
            self.end(state.requests[row])


def request_for(prompt, key=0, max_tokens=1, salt=b"", boundaries=()):
    work = job(prompt, max_tokens, salt=salt, boundaries=boundaries)
    return Request(key, "gateway", key, work, np.array(prompt, np.int32))


def simulate(seed, folder, windows, state_pages):
    rng = random.Random(seed)
    sizes = map(rng.choice, ([14, 40, 70], [16, 64, 256], [3, 30, 300]))
    worker = Worker(rng, folder, *sizes, windows, state_pages)
    texts = [[rng.randrange(99) for _ in range(150)] for _ in range(9)]
    for key in range(90):
        prompt = rng.choice(texts)[: rng.randint(1, 150)] + [key] * rng.randrange(20)
        boundaries = tuple(end for end in (21, 64, 100) if end < len(prompt) and key % 4)
        request = request_for(
            prompt, key, rng.randint(1, 20), rng.choice([b"", b"", b"other"]), boundaries
        )
        (worker.receive if rng.random() < 0.1 else worker.submit)(request)
        for _ in range(rng.choice([0, 0, 1, 9])):
            worker.step()
        if worker.requests and rng.random() < 0.1:
            worker.end(rng.choice(worker.requests))
        if rng.random() < 0.02:
            worker.each("flush")
            worker.scheduler.pool.evict(worker.scheduler.pool.idle)
    worker.finish()
    worker.each("close")
    worker.scheduler.pool.audit()
    assert worker.slots.available == worker.slots.capacity
    worker.each("report", load := Load())
    return load


@pytest.fixture(autouse=True)
def small_scale(monkeypatch):
    monkeypatch.setattr(host, "BRIEF_BYTES", 3 * 8 * PAGE_SIZE)
    monkeypatch.setattr(host, "AHEAD_SHARE", 0.1)
    monkeypatch.setattr(archive, "GATHER_SECONDS", 0)


WINDOWS = (None,), (None, 20), (40,), (None, None, 33)
CACHES = [*((each, 0) for each in WINDOWS), ((None,), 1), ((None,), 4)]


@pytest.mark.parametrize("cache", CACHES, ids=str)
def test_no_step_sees_a_wrong_page_and_none_is_lost(cache, seeds):
    loads = [simulate(seed, None, *cache) for seed in seeds(4, CACHES.index(cache))]
    assert sum(load.host_hit_pages for load in loads) > 10 * len(loads)


@pytest.mark.parametrize("cache", CACHES, ids=str)
def test_the_same_with_a_folder(tmp_path, cache, seeds):
    loads = [simulate(seed, tmp_path / str(seed), *cache) for seed in seeds(2, CACHES.index(cache))]
    assert sum(load.storage_hit_pages for load in loads) > 0
    assert not any(load.storage_read_errors for load in loads)


def test_a_restore_spares_the_idle_page_that_the_same_step_copies_from():
    worker = Worker(random.Random(0), None, 14, 256, 30)
    for prompt in ([1] * 49, [2] * 33, [3] * 150):
        worker.submit(request_for(prompt))
        worker.finish()
        if prompt[0] == 1:
            worker.scheduler.pool.evict_ahead(3)
    partial, restored = request_for([2] * 24 + [4], 0), request_for([1] * 49, 1)
    worker.submit(partial)
    worker.submit(restored)
    worker.finish()
    assert (partial.cached_tokens, restored.cached_tokens) == (24, 48)
