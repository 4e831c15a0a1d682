"""Reads pages from the folder into host memory, on threads, and has the ranks agree on them."""

import logging
import threading
from collections import deque
from functools import partial

import numpy as np
from msgspec import Struct

from trunkline.workers.features.kv_offload.files import PageFiles
from trunkline.workers.features.kv_offload.memory import HostMemory
from trunkline.workers.features.kv_offload.threads import Threads
from trunkline.workers.parallel.rpc import RankRPC
from trunkline.workers.parallel.tasks import RankTasks
from trunkline.workers.scheduler.plan import Flags, Ints

log = logging.getLogger(__name__)

THREADS = 8


class _Read(Struct, array_like=True):
    slots: Ints
    names: list[bytes]


class _Reading:
    """One rank's part of a read. After `stop`, no thread writes to its slots, however late."""

    def __init__(
        self, order: _Read, memory: HostMemory, files: PageFiles, threads: Threads
    ) -> None:
        self._order = order
        self._memory = memory
        self._files = files
        memory.generations[order.slots] += 1
        self._vacated = memory.launched()  # a copy may still be using the slots
        self._unread = deque(range(len(order.slots)))
        self._arrived = np.zeros(len(order.slots), np.int32)
        self._stopped = self._warned = False
        self._lock = threading.Lock()
        count = min(threads.count, len(order.slots))
        self._tasks = [threads.submit(self._work) for _ in range(count)]

    def done(self) -> bool:
        """A task that still waits for a thread, behind a stuck one, has nothing left to do."""
        return not self._unread and not any(task.running() for task in self._tasks)

    def stop(self) -> Ints:
        """1 for each page that has arrived."""
        self._stopped = True
        with self._lock:
            return self._arrived

    def _work(self) -> None:
        self._vacated.wait()
        page = np.zeros(self._memory.page_bytes, np.uint8)
        while not self._stopped:
            try:
                index = self._unread.popleft()
            except IndexError:
                return
            try:
                self._files.read(self._order.names[index], page.data)
            except OSError as error:
                if not self._warned and not isinstance(error, FileNotFoundError):
                    self._warned = True
                    log.warning("A stored page will be computed again: %s", error)
                continue
            with self._lock:
                if not self._stopped:
                    self._memory.rows[self._order.slots[index]] = page
                    self._arrived[index] = 1


class Reader:
    """One read at a time."""

    def __init__(self, memory: HostMemory, files: PageFiles, rpc: RankRPC) -> None:
        self.threads = Threads(THREADS, "page-reader")
        begin = partial(_Reading, memory=memory, files=files, threads=self.threads)
        self._tasks = RankTasks(rpc, _Read, begin, _Reading.stop)

    def begin(self, slots: Ints, names: list[bytes]) -> None:
        self._tasks.start(b"", _Read(slots, names))

    def end(self, *, now: bool) -> Flags | None:
        """Which pages every rank has read. Unless it must end `now`, None while one still reads."""
        arrived = self._tasks.poll(b"", now=now)
        return None if arrived is None else arrived.astype(np.bool_)
