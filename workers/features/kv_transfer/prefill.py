"""A prefill worker's part in a KV transfer: it keeps cached pages in place while they are read."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import takewhile

import numpy as np

from trunkline.workers.features.interface import Feature, Released
from trunkline.workers.features.kv_transfer.messages import Acquire
from trunkline.workers.features.kv_transfer.thread import Task, TransferTasks
from trunkline.workers.scheduler.scheduler import Scheduler


class KVExporter(Feature):
    def __init__(self, tasks: TransferTasks, address: str, cleanup: ExitStack) -> None:
        self.address = address
        self._tasks = tasks
        self._cleanup = cleanup
        self._asked: deque[Acquire] = deque()
        self._held: dict[bytes, list[int]] = {}  # by lease

    @property
    def busy(self) -> bool:
        return bool(self._asked or self._held)

    def ask(self, acquire: Acquire) -> None:
        """From the transfer thread."""
        self._asked.append(acquire)
        self.wake()

    def start(self, scheduler: Scheduler) -> None:
        self._pool = scheduler.pool

    def poll(self) -> Sequence[Released]:
        for lease in [lease for lease in self._held if self._tasks.poll(lease) is not None]:
            for page in self._held.pop(lease):
                self._pool.release(page)
        while self._asked:
            if (acquire := self._asked.popleft()).lease not in self._held:
                self._grant(acquire)
        return ()

    def close(self) -> None:
        self._cleanup.close()

    def _grant(self, acquire: Acquire) -> None:
        pages = self._held[acquire.lease] = [
            *takewhile(bool, map(self._pool.find, acquire.names()))
        ]
        for page in pages:
            self._pool.hold(page)
        self._tasks.start(acquire.lease, Task(acquire.lease, np.array(pages, np.int32)))
