"""Holds a new request, up to a deadline, while the folder's pages for it come to host memory."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress

from trunkline.protocol.wire import Load
from trunkline.workers.features.interface import Feature, Released
from trunkline.workers.features.kv_offload.files import PageFiles
from trunkline.workers.features.kv_offload.reader import Reader
from trunkline.workers.features.kv_offload.slots import Slots
from trunkline.workers.features.kv_offload.threads import Threads
from trunkline.workers.scheduler.pages import NO_PAGE
from trunkline.workers.scheduler.plan import Ints
from trunkline.workers.scheduler.prefix import PrefixLookup
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler

LOOKING_THREADS = 4
ROUND_BYTES = 256 * 2**20  # past this, further requests wait for the next round
ROUND_SHARE = 0.75  # of host memory, at most; evicted pages need the rest meanwhile


@dataclass(frozen=True, slots=True)
class _Lookup:
    deadline: float
    found: Future[list[bytes]]  # the folder's pages of the longest hit


@dataclass(frozen=True, slots=True)
class _Round:
    """One read for several requests, so that a prefix which they share is read once."""

    requests: list[Request]
    deadline: float
    slots: Ints
    names: list[bytes]


class Fetcher(Feature):
    def __init__(
        self, slots: Slots, files: PageFiles, reader: Reader, page_bytes: int, timeout: float
    ) -> None:
        self._slots = slots
        self._files = files
        self._reader = reader
        self._timeout = timeout
        self._most_pages = max(int(slots.capacity * ROUND_SHARE), 1)
        self._round_pages = min(max(ROUND_BYTES // page_bytes, 1), self._most_pages)
        self._lookups: dict[Request, _Lookup] = {}
        self._round: _Round | None = None
        self._hit_pages = self._errors = self._timeouts = 0

    @property
    def busy(self) -> bool:
        return self._round is not None

    def start(self, scheduler: Scheduler) -> None:
        self._scheduler, self._pool = scheduler, scheduler.pool
        self._threads = Threads(LOOKING_THREADS, "page-finder")

    def holds(self, request: Request) -> bool:
        lookup = self._scheduler.lookup(request)
        if lookup.longest(self._slots.__contains__).end == lookup.pages:
            return False
        if self._threads.stuck(self._timeout) or self._reader.threads.stuck(self._timeout):
            self._timeouts += 1
            return False
        found = self._threads.submit(partial(self._look, lookup))
        self._lookups[request] = _Lookup(time.monotonic() + self._timeout, found)
        return True

    def poll(self) -> Sequence[Released]:
        if not (self._lookups or self._round):
            return ()
        now = time.monotonic()
        served = set(self._end_round(self._round, now) if self._round else ())
        released, readable = [], []
        for request, lookup in self._lookups.items():
            known = lookup.found.done()
            if request in served or (known and not lookup.found.result()):
                released.append(request)
            elif now > lookup.deadline:
                self._timeouts += 1
                released.append(request)
            elif known:
                readable.append(request)
        if readable and self._round is None:
            released += self._begin_round(readable)
        for request in released:
            self.drop(request)
        return [(request, None) for request in released]

    def drop(self, request: Request) -> None:
        if lookup := self._lookups.pop(request, None):
            lookup.found.cancel()

    def report(self, load: Load) -> None:
        load.storage_hit_pages, load.storage_read_errors = self._hit_pages, self._errors
        load.storage_timeouts = self._timeouts

    def close(self) -> None:
        self._threads.close()
        self._reader.threads.close()

    def _look(self, lookup: PrefixLookup) -> list[bytes]:
        """On a thread. It only spares slots for pages that are not there; the read decides."""
        stored = cache(self._files.has)
        hit = lookup.longest(lambda name: name in self._slots or stored(name))
        return [page.name for page in hit.missing if stored(page.name)]

    def _begin_round(self, readable: list[Request]) -> list[Request]:
        """Returns the requests that turn out to need no read."""
        wanted: dict[bytes, None] = {}
        requests: list[Request] = []
        satisfied: list[Request] = []
        for request in readable:
            lacking = [
                name
                for name in self._lookups[request].found.result()
                if name not in self._slots and self._pool.find(name) == NO_PAGE
            ]
            more = dict.fromkeys(each for each in lacking[: self._most_pages] if each not in wanted)
            if wanted and more and len(wanted) + len(more) > self._round_pages:
                break
            (requests if lacking else satisfied).append(request)
            wanted |= more
        if wanted:
            deadline = self._lookups[requests[0]].deadline
            self._round = _Round(requests, deadline, self._slots.take(len(wanted)), list(wanted))
            self._reader.begin(self._round.slots, self._round.names)
        return satisfied

    def _end_round(self, current: _Round, now: float) -> list[Request]:
        """Returns its requests if it is over. One cut short leaves those with time for another."""
        late = now > current.deadline
        if (arrived := self._reader.end(now=late)) is None:
            return []
        self._round = None
        self._slots.name(current.slots[arrived], list(compress(current.names, arrived)))
        self._slots.release(current.slots)
        self._hit_pages += int(arrived.sum())
        if late and not arrived.all():
            return []
        self._errors += int((~arrived).sum())
        return current.requests
