"""Threads that API keys take turns at, for `asyncio.to_thread` and `run_in_executor`."""

import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import ContextVar
from functools import partial
from typing import ParamSpec, TypeVar

from trunkline.shared.fair_threads import FairThreads

P = ParamSpec("P")
T = TypeVar("T")

_LONG_CALL, _LONGEST_REST = 0.02, 0.25  # seconds
TENANT = ContextVar("tenant", default="")  # whom the present task works for


class ThreadsByKey(Executor):
    def __init__(self, threads: int, share: int, name: str) -> None:
        self._threads = FairThreads(threads, share, name)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return self._threads.submit(TENANT.get(), partial(fn, *args, **kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._threads.close()


class PythonThreads(ThreadsByKey):
    """For work that holds the GIL, as a parser does for tenths of a second.

    The event loop must win the GIL back after each system call, so it all but stands still
    meanwhile. A key therefore gets one thread, which leaves the loop alone after a long call.
    """

    def __init__(self) -> None:
        super().__init__(8, 1, "work")
        self._rested_at: dict[str, float] = {}

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return super().submit(self._run, TENANT.get(), partial(fn, *args, **kwargs))

    def _run(self, tenant: str, call: Callable[[], T]) -> T:
        if (rest := self._rested_at.pop(tenant, 0.0) - time.monotonic()) > 0:
            time.sleep(rest)
        began, used = time.monotonic(), time.thread_time()
        try:
            return call()
        finally:
            if time.thread_time() - used > _LONG_CALL:
                now = time.monotonic()
                self._rested_at[tenant] = now + min((now - began) / 2, _LONGEST_REST)
