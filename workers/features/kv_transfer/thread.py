"""Each rank's thread for sockets and copies, and the tasks that rank 0 starts on all of them."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

import msgspec
import torch

from trunkline.workers.device.streams import Event, Stream, launched, make_current
from trunkline.workers.parallel.rpc import RankRPC
from trunkline.workers.parallel.tasks import RankTasks
from trunkline.workers.scheduler.plan import Ints

T = TypeVar("T")

log = logging.getLogger(__name__)


class Task(msgspec.Struct):
    lease: bytes
    pages: Ints
    names: list[bytes] = []
    senders: list[str] = []  # by rank


Work: TypeAlias = Callable[[Task], Coroutine[Any, Any, int]]


class TransferThread:
    """Nothing that waits for a socket or for a copy runs on the step loop."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="thread", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def serve(self, work: Coroutine[Any, Any, None]) -> None:
        """Start work that has no end. If it fails, the process exits and is replaced."""

        def ended(future: Future[None]) -> None:
            if not future.cancelled():
                log.error("Crashed", exc_info=future.exception())
                os._exit(1)

        self.start(work).add_done_callback(ended)

    def close(self) -> None:
        """Cancel whatever runs, and wait for its end."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run(self) -> None:
        # On the steps' stream, every chunk would wait for the latest step.
        make_current(self.device)
        runner = asyncio.Runner(loop_factory=lambda: self._loop)
        with torch.inference_mode(), Stream(self.device).use(), runner:
            runner.run(self._closing.wait())


TransferTasks: TypeAlias = RankTasks[Task, Future[int]]  # by lease


def transfer_tasks(rpc: RankRPC, thread: TransferThread, work: Work) -> TransferTasks:
    """Once one has ended, no rank touches its pages any more."""

    async def after(steps: Event, task: Task) -> int:
        """The steps launched so far may still write these pages, or read what they held."""
        if not steps.done:
            await asyncio.to_thread(steps.wait)
        return await work(task)

    def begin(task: Task) -> Future[int]:
        return thread.start(after(launched(thread.device), task))

    return RankTasks(rpc, Task, begin, Future.result)
