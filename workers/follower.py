"""Carries out a gateway's orders, and otherwise makes the worker like the pool's state.

Each procedure is a generator, which the step loop advances once a turn.
"""

import logging
from collections.abc import Generator
from typing import TypeAlias, TypeVar

from trunkline.protocol.rollouts import (
    Action,
    Check,
    Done,
    Folder,
    Follow,
    Hold,
    Lock,
    Memory,
    Order,
    Origin,
    PauseMode,
    PoolState,
    Unlock,
    WorkerState,
    Write,
)
from trunkline.workers.engine.engine import Engine
from trunkline.workers.features.rollouts.tasks import Become, Fill, Outcome, Task
from trunkline.workers.link import Link
from trunkline.workers.parallel.lockstep import Lockstep, Standing

T = TypeVar("T")
Procedure: TypeAlias = Generator[None, None, T]

log = logging.getLogger(__name__)


class Follower:
    def __init__(
        self,
        engine: Engine,
        link: Link,
        fingerprint: str,
        folder: str,
        lockstep: Lockstep | None = None,
    ) -> None:
        """`folder` has the weights that it starts with. It is empty if they are random.

        The groups in `lockstep` use one another's experts. So none serves unless all have the same
        weights, and none changes its own before all have halted.
        """
        self._lockstep = lockstep
        self._heard: list[Standing] = []  # from those, when it last published
        self._engine = engine
        self._link = link
        self._tasks = engine.rollouts
        self._first = fingerprint, folder
        self._pool = PoolState()
        self._fingerprint = self._version = fingerprint
        self._updated = ""  # the pool's fingerprint, as of the last update that it took
        self._incomplete = ""  # the name of a tensor that it lacks
        self._load_error = self._sleep_error = self._problem = ""
        self._asleep: tuple[Memory, ...] = ()
        self._lockers: list[str] = []  # the first has the lock; the rest wait for it
        self._orders: list[tuple[str, Action]] = []
        self._holding = False
        self._due = False  # it may differ from the pool's state
        self._procedure: Procedure[None] | None = None
        self._publish()

    @property
    def resting(self) -> bool:
        """Whether nothing can happen before a command comes, or a task wakes the loop."""
        engine = self._engine
        if self._procedure:
            return self._tasks.at_work and engine.quiet
        return engine.quiet if engine.gate.closed else engine.idle

    def obey(self, gateway: str, command: Order | Follow) -> None:
        if isinstance(command, Follow):
            self._adopt(command.state)
        elif isinstance(command.action, Lock):
            self._lockers.append(gateway)
            if len(self._lockers) == 1:
                self._link.send(gateway, Done())
        else:
            self._orders.append((gateway, command.action))

    def forget(self, gateway: str) -> None:
        """It is gone, perhaps with the lock."""
        if gateway in self._lockers[1:]:
            self._lockers.remove(gateway)
        elif gateway in self._lockers:
            self._orders.append((gateway, Unlock()))

    def turn(self) -> None:
        if self._lockstep and self._lockstep.standings != self._heard:
            self._publish()
        self._advance()
        if self._lockstep:
            self._lockstep.own.halted = self._engine.gate.closed and self._engine.quiet

    def _advance(self) -> None:
        while self._procedure or self._orders or (self._due and not self._lockers):
            if self._procedure is None:
                orders = self._orders
                self._procedure = self._carry_out(*orders.pop(0)) if orders else self._conform()
            for _ in self._procedure:
                return
            self._procedure = None

    def _carry_out(self, gateway: str, action: Action) -> Procedure[None]:
        if self._lockers[:1] != [gateway]:
            self._link.send(gateway, Done("The gateway does not have its lock"))
            return
        done = Done()
        match action:
            case Hold():
                self._holding = True
                self._publish()
                yield from self._quieten(action.mode, gateway)
            case Write():
                done.error = yield from self._write(action)
            case Unlock():
                yield from self._conform()
                done.error, self._holding = self._sleep_error, False
                self._problem = self._find_problem()
                del self._lockers[0]
                self._publish()
                if self._lockers:
                    self._link.send(self._lockers[0], Done())
            case Check():
                done = Done(*(yield from self._run(action)))
                if done.error:
                    done.unknown = self._tasks.updater.unknown(action.origin)
            case Lock():
                pass
            case _:
                done = Done(*(yield from self._run(action)))
        self._link.send(gateway, done)

    def _write(self, write: Write) -> Procedure[str]:
        if "weights" in self._asleep:
            return "Its weights are asleep"
        state, missed = write.state, write.after != self._updated
        if not (error := (yield from self._fill(write.origin, state.fingerprint, missed))):
            self._updated = self._fingerprint = state.fingerprint
            self._adopt(state)
        self._publish()
        return error

    def _conform(self) -> Procedure[None]:
        """Wake, load and sleep, as need be."""
        self._due, pool = False, self._pool
        fingerprint, folder = (pool.fingerprint, pool.folder) if pool.updates else self._first
        awake = tuple(memory for memory in self._asleep if memory in pool.asleep)
        error = yield from self._become(awake)
        if not self._current and folder and "weights" not in self._asleep:
            log.info("Loading the pool's weights from %s", folder)
            self._load_error = yield from self._fill(Folder(folder), fingerprint, missed=False)
            if not self._load_error:
                self._updated, self._fingerprint = pool.fingerprint, fingerprint
        self._sleep_error = error or (yield from self._become(pool.asleep))
        self._publish()

    def _fill(self, origin: Origin, fingerprint: str, missed: bool) -> Procedure[str]:
        holding, self._holding = self._holding, True
        self._publish()
        yield from self._vacate()
        fill = Fill(origin, fingerprint, missed, first=not self._pool.partial)
        error = (yield from self._run(fill)).error
        self._incomplete = min(self._tasks.updater.incomplete, default="")
        self._holding, self._load_error = holding, ""
        return error

    def _become(self, asleep: tuple[Memory, ...]) -> Procedure[str]:
        if {*asleep} == {*self._asleep}:
            return ""
        before, self._asleep = self._asleep, (*self._asleep, *asleep)  # which keeps the gate closed
        self._publish()
        yield from self._vacate()
        error = (yield from self._run(Become(asleep))).error
        if not error:
            self._asleep = asleep
        elif not (yield from self._run(Become(before))).error:  # some ranks may have got there
            self._asleep = before
        return error

    def _vacate(self) -> Procedure[None]:
        """Until nothing reads its weights or its cache."""
        yield from self._quieten("keep")
        while not all(each.halted for each in self._heard):
            yield
        self._engine.flush_cache()

    def _quieten(self, mode: PauseMode, gateway: str = "") -> Procedure[None]:
        """Until no request runs, or the gateway that waits for that has gone."""
        if mode != "wait":
            self._engine.retract(abort=mode == "abort")
        while not (self._engine.quiet or (gateway and self._orders)):
            yield

    def _run(self, task: Task) -> Procedure[Outcome]:
        self._tasks.start(task, self._link.wake)
        while (outcome := self._tasks.poll()) is None:
            yield
        return outcome

    def _adopt(self, state: PoolState) -> None:
        if state.age > self._pool.age:
            self._pool, self._due = state, True
            self._publish()

    @property
    def _current(self) -> bool:
        return self._updated == self._pool.fingerprint and not self._incomplete

    def _publish(self) -> None:
        pool, gate = self._pool, self._engine.gate
        sound = self._current and not (self._holding or self._asleep)
        if self._lockstep:
            sound = self._compare_groups(self._lockstep, sound)
        if not self._lockers:  # or the first to finish an update would get all waiting requests
            self._problem = self._find_problem()
        gate.closed = bool(pool.halted) or not sound
        if self._lockstep and not gate.closed:
            self._lockstep.own.halted = False
        gate.weights = self._updated.encode()
        if self._current:
            self._version = pool.version or self._fingerprint
        own = self._fingerprint, self._version, self._tasks.ranks, self._problem, self._holding
        self._link.announce(WorkerState(pool, *own))

    def _compare_groups(self, lockstep: Lockstep, lends: bool) -> bool:
        """Whether all lend experts of the same weights. They hear of a change before gateways."""
        own = lockstep.own
        own.weights, own.lends = self._updated if self._current else None, lends
        if lockstep.has_news:
            lockstep.join()
        self._heard = lockstep.standings
        return all(each.lends and each.weights == own.weights for each in self._heard)

    def _find_problem(self) -> str:
        pool = self._pool
        if self._current and any(each.weights != self._updated for each in self._heard):
            return "it shares its experts with an attention group that has other weights"
        if self._current:
            stuck = self._asleep and self._sleep_error and not pool.asleep
            return f"it cannot wake: {self._sleep_error}" if stuck else ""
        if self._load_error:
            return f"it cannot load the pool's weights: {self._load_error}"
        if pool.folder if pool.updates else self._first[1]:
            return "it has yet to load the pool's weights"
        lacks = self._incomplete if self._updated == pool.fingerprint else "the last update"
        return f"it lacks {lacks}, which only the trainer has; send all weights again"
