"""Threads for calls that may never return, as those to a mount that hangs."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")


class Threads:
    """Unlike those of a `ThreadPoolExecutor`, they do not keep the process from exiting."""

    def __init__(self, count: int, name: str) -> None:
        self.count = count
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._began = [math.inf] * count  # each one's task
        for index in range(count):
            threading.Thread(target=self._work, args=(index,), name=name, daemon=True).start()

    def submit(self, task: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._tasks.put((future, task))
        return future

    def stuck(self, seconds: float) -> bool:
        """Whether all of them have been at one task for longer than this."""
        return time.monotonic() - max(self._began) > seconds

    def close(self) -> None:
        """Let them end, once the tasks so far are done."""
        for _ in range(self.count):
            self._tasks.put(None)

    def _work(self, index: int) -> None:
        for future, task in iter(self._tasks.get, None):
            if future.set_running_or_notify_cancel():
                self._began[index] = time.monotonic()
                try:
                    future.set_result(task())
                except Exception as error:
                    future.set_exception(error)
                self._began[index] = math.inf
