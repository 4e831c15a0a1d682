"""A pool of threads that its users take turns at."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class FairThreads:
    """No user holds more than `share` threads. A call whose future is cancelled never starts."""

    def __init__(self, threads: int, share: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(threads, name)
        self._share = share
        self._lock = threading.Lock()
        self._waiting: dict[Hashable, deque[tuple[Future[Any], Callable[[], Any]]]] = {}
        self._turns: Counter[Hashable] = Counter()  # in the pool's queue, or running

    def submit(self, user: Hashable, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._waiting.setdefault(user, deque()).append((future, partial(function, *arguments)))
            if self._turns[user] < self._share:
                self._pool.submit(self._take_turn, user)
                self._turns[user] += 1
        return future

    def close(self) -> None:
        with self._lock:
            for calls in self._waiting.values():
                while calls:
                    calls.pop()[0].cancel()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _take_turn(self, user: Hashable) -> None:
        with self._lock:
            calls = self._waiting[user]
            future, call = calls.popleft() if calls else (None, None)
        if future and call and future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
        with self._lock:
            if calls:
                self._pool.submit(self._take_turn, user)  # behind the other users
                return
            self._turns[user] -= 1
            if not self._turns[user]:
                del self._turns[user], self._waiting[user]
