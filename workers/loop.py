"""The step loop: commands in, one step, outputs out."""

import math
import time

from trunkline.protocol.rollouts import Follow, Order
from trunkline.protocol.wire import HEARTBEAT_INTERVAL, Abort, Drain, FlushCache, Pixels, Submit
from trunkline.workers.engine.engine import Engine
from trunkline.workers.follower import Follower
from trunkline.workers.link import Command, Gone, Link
from trunkline.workers.parallel.lockstep import Lockstep
from trunkline.workers.pooling.engine import PoolingEngine

IDLE_WAIT = 1.0  # seconds; the link wakes sooner for a command or a heartbeat
POLL_WAIT = 0.001  # while only features have work
AUDIT_AFTER = 5.0  # of idleness, so that an audit's milliseconds delay nobody


class StepLoop:
    def __init__(
        self,
        engine: Engine | PoolingEngine,
        link: Link,
        drain_timeout: float,
        follower: Follower | None = None,
        lockstep: Lockstep | None = None,
    ) -> None:
        self._engine = engine
        self._link = link
        self._drain_timeout = drain_timeout
        self._follower = follower
        self._lockstep = lockstep
        self._deadline = math.inf
        for peer in lockstep.peers if lockstep else ():
            link.watch(peer.fileno())

    def drain(self) -> None:
        """Hand the requests on, or finish them, and then end `run`. Safe in a signal handler."""
        self._deadline = min(self._deadline, time.monotonic() + self._drain_timeout)

    def run(self) -> None:
        engine, link = self._engine, self._link
        audit_at = math.inf
        while self._deadline == math.inf or not self._drained():
            resting = self._follower.resting if self._follower else engine.idle
            wait = 0.0 if engine.runnable else IDLE_WAIT if resting else POLL_WAIT
            for gateway, command in link.receive(wait):
                self._obey(gateway, command)
            if self._follower:
                self._follower.turn()
            if not engine.idle:
                audit_at = time.monotonic() + AUDIT_AFTER
            elif time.monotonic() > audit_at:
                audit_at = math.inf
                engine.audit()
            for gateway, output in engine.step().items():
                link.send(gateway, output)
            if self._lockstep:
                self._keep_in_step(self._lockstep)
            link.progress(engine.load())
        if lockstep := self._lockstep:  # the other groups' last requests need its experts
            lockstep.own.draining = lockstep.own.drained = True
            while not all(each.drained for each in lockstep.standings):
                lockstep.turn(HEARTBEAT_INTERVAL)
                link.progress(engine.load())

    def _keep_in_step(self, lockstep: Lockstep) -> None:
        lockstep.own.draining = self._deadline != math.inf
        before = lockstep.standings
        lockstep.turn()
        if lockstep.standings != before:
            self._link.wake()  # for the follower
        if any(each.draining for each in lockstep.standings):
            self.drain()

    def _drained(self) -> bool:
        busy = any(feature.busy for feature in self._engine.features)
        return (self._link.drain() and not busy) or time.monotonic() > self._deadline

    def _obey(self, gateway: str, command: Command) -> None:
        match command:
            case Submit():
                self._engine.submit(gateway, command.number, command.job)
            case Pixels() if isinstance(self._engine, Engine):
                self._engine.supply(gateway, command)
            case Abort():
                for number in command.numbers:
                    self._engine.abort(gateway, number)
            case FlushCache():
                self._engine.flush_cache()
            case Drain():
                self.drain()
            case Gone():
                self._engine.abort_all(gateway)
                if self._follower:
                    self._follower.forget(gateway)
            case Order() | Follow() if self._follower:
                self._follower.obey(gateway, command)
