"""The tier in host memory: takes the pages that the pool evicts, and brings them back for a hit."""

from collections.abc import Sequence

import numpy as np

from trunkline.protocol.wire import Load
from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.features.interface import Feature, Released
from trunkline.workers.features.kv_offload.memory import HostMemory
from trunkline.workers.features.kv_offload.slots import NO_SLOT, Slots
from trunkline.workers.scheduler.groups import pages_for
from trunkline.workers.scheduler.kv_import import KVImport
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Ints
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler, Step

# Pages are evicted ahead of need, so that neither a step nor a restore has to wait for their copies
# before it overwrites them.
AHEAD_STEPS = 4
AHEAD_SHARE = 1 / 16  # of the cache, at most
# A step would rather wait for this much, a few milliseconds of PCIe, than leave without a request.
BRIEF_BYTES = 128 * 2**20


class HostTier(Feature):
    def __init__(self, memory: HostMemory, limits: Limits) -> None:
        self.slots = Slots(len(memory.rows))
        self._memory = memory
        self._step_pages = pages_for(limits.step_tokens) * len(limits.groups)
        self._reserve = min(AHEAD_STEPS * self._step_pages, int(limits.pages * AHEAD_SHARE))
        self._last_copies = np.zeros(
            limits.pages, np.int64
        )  # of the last copy that reads each page
        self._preceded = 0  # steps wait for the copies up to this number
        self._restore: tuple[KVImport, int] | None = None  # with its copy's number
        self._admitting = False  # the step being planned may have admitted someone already
        self._hit_pages = 0

    @property
    def busy(self) -> bool:
        return self._restore is not None

    def start(self, scheduler: Scheduler) -> None:
        self._scheduler, self._pool = scheduler, scheduler.pool
        self._pool.lower = self

    def poll(self) -> Sequence[Released]:
        pool, self._admitting = self._pool, False
        short = self._reserve - (pool.available - pool.idle)
        if short > 0 and pool.idle:  # a quarter more, so that it is not due again at every step
            pool.evict_ahead(min(short + self._reserve // 4, pool.idle))
        self._finish_restore(0)
        return ()

    def restoring(self, request: Request) -> bool:
        pool, admitting, self._admitting = self._pool, self._admitting, True
        scheduler, lookup = self._scheduler, self._scheduler.lookup(request)
        if scheduler.spare_pages(request, lookup.longest()) < 0:
            return self._restore is not None  # the scheduler has no room for it either
        hit = lookup.longest(self.has)
        if not hit.missing:
            return False
        # An idle page may be the source of a copy for a request that this step has just admitted.
        if self._restore or (admitting and len(hit.missing) > pool.available - pool.idle):
            return True
        if scheduler.spare_pages(request, hit) < 0:
            return False
        slots = self.slots.find(page.name for page in hit.missing)
        self.slots.hold(slots)  # from the pages that make room for them
        kv_import = KVImport(scheduler, lookup, hit, protect=False)
        self._restore = kv_import, self._memory.load(kv_import.pages, slots)
        self.slots.release(slots)
        self._finish_restore(BRIEF_BYTES)
        return self._restore is not None

    def prepare(self, step: Step) -> None:
        plan, table = step.plan, self._scheduler.tables.table
        # A page that the step copies to is among those that it writes.
        for each in (plan,) if plan.slack is None else (plan, plan.moved(plan.slack)):
            self.protect(table[:, each.rows.repeat(each.counts), each.positions // PAGE_SIZE])
        self.protect(step.state_pages)

    def flush(self) -> None:
        self.slots.clear()

    def report(self, load: Load) -> None:
        load.host_pages, load.host_hit_pages = len(self.slots), self._hit_pages

    def has(self, name: bytes) -> bool:
        return name in self.slots

    def save(self, pages: list[int], names: list[bytes]) -> None:
        """Copy those pages that host memory lacks. If they do not all fit, the last are kept."""
        known = self.slots.find(names)
        self.slots.touch(known[known != NO_SLOT])
        lacking = np.flatnonzero(known == NO_SLOT)
        lacking = lacking[max(len(lacking) - self.slots.available, 0) :]
        if not len(lacking):
            return
        sources, slots = np.array(pages, np.int32)[lacking], self.slots.take(len(lacking))
        # In parts, so that the first chunk of a long prompt waits only for its own pages.
        for first in range(0, len(slots), self._step_pages):
            part = slice(first, first + self._step_pages)
            self._last_copies[sources[part]] = self._memory.save(sources[part], slots[part])
        self.slots.name(slots, [names[index] for index in lacking.tolist()])
        self.slots.release(slots)

    def protect(self, pages: Ints) -> None:
        self._precede(int(self._last_copies[pages].max(initial=0)))

    def _precede(self, number: int) -> None:
        if number > self._preceded:
            self._preceded = number
            self._memory.precede(number)

    def _finish_restore(self, within_bytes: int) -> None:
        """Publish the pages on their way, if no more than this is left to copy."""
        if self._restore is None:
            return
        kv_import, number = self._restore
        if self._memory.pending_bytes(number) <= within_bytes:
            self._precede(number)
            kv_import.finish(len(kv_import.pages))
            self._hit_pages += len(kv_import.pages)
            self._restore = None
