"""Writes a rank's pages from host memory to the folder, on threads."""

import logging
import threading
import time
from collections import deque
from concurrent.futures import Future, wait
from functools import partial

from msgspec import Struct

from trunkline.workers.device.streams import Event
from trunkline.workers.features.kv_offload.bound import Bound
from trunkline.workers.features.kv_offload.files import HEADER_BYTES, PageFiles
from trunkline.workers.features.kv_offload.memory import HostMemory
from trunkline.workers.features.kv_offload.threads import Threads
from trunkline.workers.parallel.rpc import RankRPC
from trunkline.workers.scheduler.plan import Ints

log = logging.getLogger(__name__)

THREADS = 4
TASK_PAGES = 32
CLOSING_SECONDS = 5.0
WARN_EVERY = 60.0  # seconds


class _Write(Struct, array_like=True):
    slots: Ints
    names: list[bytes]


class Writer:
    """It holds no slot, so a slow folder costs host memory nothing: a page whose slot is reused
    first is not written. The ranks need not agree, since a read takes only what all of them have.
    """

    def __init__(self, memory: HostMemory, files: PageFiles, bound: Bound, rpc: RankRPC) -> None:
        self._memory = memory
        self._files = files
        self._bound = bound
        self._group = rpc.group
        self._threads = Threads(THREADS, "page-writer")
        self._tasks: deque[Future[None]] = deque([self._threads.submit(self._sweep)])
        self._lock = threading.Lock()  # over the counts
        self._backlog = 0  # pages
        self._quiet_until = 0.0
        self.written = self.errors = 0  # this rank's pages

        self._write = rpc.on_every_rank(_Write, self._on_write)
        self._close = rpc.on_every_rank(float, self._on_close)

    def write(self, slots: Ints, names: list[bytes]) -> None:
        """Store these pages, or mark them as used if the folder has them."""
        self._write(_Write(slots, names))

    def close(self) -> None:
        self._close(CLOSING_SECONDS)

    def _on_write(self, order: _Write) -> None:
        memory, tasks = self._memory, self._tasks
        while tasks and tasks[0].done():
            tasks.popleft().result()
        if self._backlog > len(memory.rows) // 2:  # or every page would be stale by its turn
            self._fail(len(order.slots), "it is slower than the pages come")
            return
        with self._lock:
            self._backlog += len(order.slots)
        slots, generations = order.slots.tolist(), memory.generations[order.slots].tolist()
        pages = list(zip(order.names, slots, generations, strict=True))
        for first in range(0, len(pages), TASK_PAGES):
            task = partial(self._store_all, pages[first : first + TASK_PAGES], memory.launched())
            tasks.append(self._threads.submit(task))

    def _on_close(self, seconds: float) -> None:
        wait(self._tasks, seconds)
        self._threads.close()
        self._group.minimum(0)  # the first rank to exit takes the others with it

    def _store_all(self, pages: list[tuple[bytes, int, int]], arrival: Event) -> None:
        arrival.wait()
        for page in pages:
            try:
                self._store(*page)
            except OSError as error:
                self._fail(1, str(error))
        with self._lock:
            self._backlog -= len(pages)

    def _store(self, name: bytes, slot: int, generation: int) -> None:
        if self._files.touch(name):
            return
        memory = self._memory
        self._bound.make_room(HEADER_BYTES + memory.page_bytes)
        contents = memory.rows[slot].data
        self._files.write(name, contents, lambda: memory.generations.item(slot) == generation)
        with self._lock:
            self.written += 1

    def _sweep(self) -> None:
        """The bound may be lower than at the last start."""
        try:
            self._bound.sweep()
        except OSError as error:
            self._fail(0, str(error))

    def _fail(self, pages: int, cause: str) -> None:
        with self._lock:
            self.errors += pages
            if time.monotonic() < self._quiet_until:
                return
            self._quiet_until = time.monotonic() + WARN_EVERY
        log.warning("Pages are not being kept in --hicache-storage-dir: %s", cause)
