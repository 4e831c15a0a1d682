"""Background work that rank 0 starts on every rank, and whose outcome all ranks agree on."""

from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import numpy as np

from trunkline.workers.parallel.rpc import RankRPC
from trunkline.workers.scheduler.plan import Ints


class Running(Protocol):
    def done(self) -> bool: ...


Order = TypeVar("Order")
Task = TypeVar("Task", bound=Running)


class RankTasks(Generic[Order, Task]):
    """Make it on every rank, and call it on rank 0."""

    def __init__(
        self,
        rpc: RankRPC,
        kind: type[Order],
        begin: Callable[[Order], Task],
        outcome: Callable[[Task], Ints | int],
    ) -> None:
        """Each rank calls `begin` for its share, and `outcome` once. Neither may block."""
        self._group = rpc.group
        self._begin = begin
        self._outcome = outcome
        self._running: dict[bytes, Task] = {}
        self._start = rpc.on_every_rank(tuple[bytes, kind], self._on_start)  # type: ignore[valid-type]
        self._agree = rpc.on_every_rank(tuple[bytes, bool], self._on_agree)

    def __contains__(self, key: bytes) -> bool:
        return key in self._running

    def start(self, key: bytes, order: Order) -> None:
        self._start((key, order))

    def poll(self, key: bytes, *, now: bool = False) -> Ints | None:
        """The least of the ranks' outcomes. Unless it must end `now`, None while any still runs."""
        # On GPUs a collective waits for the step in flight, so ask only when it may be over.
        return self._agree((key, now)) if now or self._running[key].done() else None

    def abandon(self, key: bytes) -> None:
        """Only here: every rank must do the same."""
        self._running.pop(key, None)

    def _on_start(self, started: tuple[bytes, Order]) -> None:
        key, order = started
        self._running[key] = self._begin(order)

    def _on_agree(self, question: tuple[bytes, bool]) -> Ints | None:
        key, now = question
        if not (now or self._group.minimum(int(self._running[key].done()))):
            return None
        return self._group.minima(
            np.array(self._outcome(self._running.pop(key)), np.int32, ndmin=1)
        )
