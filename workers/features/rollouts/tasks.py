"""Runs an update or a sleep on a thread of every rank, so that the step loop goes on turning."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeAlias

import torch
from msgspec import Struct

from trunkline.protocol.rollouts import Check, CheckSleep, Join, Leave, Memory, Origin
from trunkline.shared.child import StartupError
from trunkline.workers.device.streams import launched, make_current
from trunkline.workers.features.rollouts.sleep import Sleeper
from trunkline.workers.features.rollouts.updater import Updater
from trunkline.workers.parallel.rpc import RankRPC
from trunkline.workers.parallel.tasks import RankTasks

_KEY = b"rollouts"
_ERROR_LENGTH = 1000

log = logging.getLogger(__name__)


class Fill(Struct, tag=True):
    origin: Origin
    fingerprint: str
    missed: bool  # some update before this one
    first: bool = True  # since the worker last served


class Become(Struct, tag=True):
    asleep: tuple[Memory, ...]


Task: TypeAlias = Check | Fill | CheckSleep | Become | Join | Leave


class Outcome(NamedTuple):
    error: str  # of the first rank that failed
    fingerprint: str  # of a checked folder


class _Wrapped(Struct):
    task: Task


class RolloutTasks:
    """Make it on every rank, and call it on rank 0, for one task at a time."""

    def __init__(
        self, updater: Updater, sleeper: Sleeper, rpc: RankRPC, device: torch.device
    ) -> None:
        self.updater = updater  # rank 0's stands for all, between tasks
        self.ranks = rpc.group.size
        self._sleeper = sleeper
        self._group = rpc.group
        self._device = device
        self._thread = ThreadPoolExecutor(1, "rollouts", make_current, (device,))
        self._future: Future[Outcome] = Future()
        self._filling = False
        self._tasks = RankTasks(rpc, _Wrapped, self._begin, self._rank_if_failed)
        self._fail = rpc.on_every_rank(int, self._on_fail)
        self._compare = rpc.on_every_rank(int, self._on_compare)

    def start(self, task: Task, wake: Callable[[], None]) -> None:
        self._tasks.start(_KEY, _Wrapped(task))
        self._future.add_done_callback(lambda _: wake())

    @property
    def at_work(self) -> bool:
        """On this rank. The others wake nobody when they are done."""
        return _KEY in self._tasks and not self._future.done()

    def poll(self) -> Outcome | None:
        if (failed := self._tasks.poll(_KEY)) is None:
            return None
        if (rank := failed.item()) < self.ranks:
            return Outcome(self._fail(rank), "")
        outcome = self._future.result()
        if outcome.fingerprint and not self._compare(0):
            return Outcome("The worker's nodes find different weights in that folder", "")
        return outcome

    def _begin(self, wrapped: _Wrapped) -> Future[Outcome]:
        self._filling = isinstance(wrapped.task, Fill)
        self._future = self._thread.submit(self._attempt, wrapped.task)
        return self._future

    def _rank_if_failed(self, future: Future[Outcome]) -> int:
        return self._group.rank if future.result().error else self.ranks

    def _on_compare(self, _: int) -> bool:
        return len({*self._group.texts(self._future.result().fingerprint)}) == 1

    def _on_fail(self, rank: int) -> str:
        """What one rank may have left half written, no rank trusts. Returns that rank's error."""
        untouched = int(not self.updater.written)
        if self._filling and self.ranks > 1 and not self._group.minimum(untouched):
            self.updater.distrust()
        return self._group.texts(self._future.result().error[:_ERROR_LENGTH])[rank]

    @torch.inference_mode()
    def _attempt(self, task: Task) -> Outcome:
        try:
            return Outcome("", self._run(task))
        except Exception as error:
            if not isinstance(error, StartupError | ValueError | RuntimeError | OSError):
                log.exception("A change of weights or memory failed")
            return Outcome(str(error).partition("\n")[0].rstrip(".") or repr(error), "")

    def _run(self, task: Task) -> str:
        match task:
            case Check():
                return self.updater.check(task.origin)
            case Fill():
                if task.missed:
                    self.updater.distrust()
                if task.first:
                    self._sleeper.clear_cache()
                self.updater.write(task.origin, task.fingerprint)
            case CheckSleep():
                self._sleeper.check(task.asleep)
            case Become():
                self._sleeper.become(task.asleep)
                launched(self._device).wait()
            case Join():
                self.updater.join(task)
            case Leave():
                self.updater.leave(task.group)
        return ""
