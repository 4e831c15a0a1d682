"""Sends each new page to the folder, so that it is there for other workers and after a crash."""

import sys
import time
from collections.abc import Sequence
from itertools import compress

from trunkline.protocol.wire import Load
from trunkline.workers.features.interface import Feature, Released
from trunkline.workers.features.kv_offload.host import HostTier
from trunkline.workers.features.kv_offload.slots import NO_SLOT
from trunkline.workers.features.kv_offload.writer import Writer
from trunkline.workers.scheduler.groups import DIGEST_BYTES
from trunkline.workers.scheduler.pages import NO_PAGE
from trunkline.workers.scheduler.scheduler import Scheduler

GATHER_SECONDS = 0.05  # so that small steps share a copy
PERIOD_SECONDS = 60.0
PERIOD_SHARE = 0.25  # of the folder


class Archiver(Feature):
    """A page is of no use without those before it, which may stay on the device for days.

    So a new page also sends its ancestors and their windows, once in each period, and the folder
    does not sweep a busy system prompt away as unused. A period ends by the clock, or by the pages
    sent in it.
    """

    def __init__(self, host: HostTier, writer: Writer, folder_pages: int) -> None:
        self._host = host
        self._writer = writer
        self._period_pages = folder_pages * PERIOD_SHARE
        self._period_ends = 0.0
        self._sent: set[int] = set()  # in this period; with a page, so are all its ancestors
        self._new_pages = 0  # in this period
        self._due: dict[bytes, None] = {}
        self._due_at = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._due)

    def start(self, scheduler: Scheduler) -> None:
        self._pool, self._sliding = scheduler.pool, scheduler.tables.sliding
        self._pool.on_settled = self._note

    def poll(self) -> Sequence[Released]:
        if self._due and time.monotonic() > self._due_at:
            self._send()
        return ()

    def flush(self) -> None:
        """The folder keeps its pages: it is other workers' too."""
        self._pool.settle()
        self._send()

    def report(self, load: Load) -> None:
        load.storage_written_pages = self._writer.written
        load.storage_write_errors = self._writer.errors

    def close(self) -> None:
        # A step that failed has published pages that it never wrote. They must not outlive it.
        if sys.exception() is None:
            self.flush()
            self._writer.close()

    def _note(self, pages: list[int]) -> None:
        pool, now = self._pool, time.monotonic()
        if now > self._period_ends or self._new_pages > self._period_pages:
            self._period_ends, self._new_pages = now + PERIOD_SECONDS, 0
            self._sent.clear()
        if not self._due:
            self._due_at = now + GATHER_SECONDS
        self._new_pages += len(pages)
        for page in pages:
            line = [page]
            while (page := pool.parent(page)) != NO_PAGE and page not in self._sent:
                line.append(page)
            self._sent.update(line)
            for name in filter(None, map(pool.name, reversed(line))):
                self._due[name] = None
                for group in self._sliding if len(name) == DIGEST_BYTES else ():
                    if pool.find(window := group.name(name)):
                        self._due[window] = None

    def _send(self) -> None:
        names = list(self._due)[: self._host.slots.available]  # the leading pages matter most
        self._due.clear()
        pages = list(map(self._pool.find, names))  # an evicted one is in host memory already
        self._host.save(list(filter(None, pages)), list(compress(names, pages)))
        slots = self._host.slots.find(names)
        if (kept := slots != NO_SLOT).any():
            self._writer.write(slots[kept], list(compress(names, kept)))
