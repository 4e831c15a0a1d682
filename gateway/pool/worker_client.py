"""One worker as a gateway sees it: the handshake, its health, and reconnecting."""

import asyncio
import hashlib
import itertools
import logging
import secrets
from collections import deque
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Protocol

import zmq
from msgspec.structs import replace

from trunkline.gateway.pool.channel import Channel
from trunkline.gateway.pool.inflight import InflightRequests, TokenCount
from trunkline.gateway.pool.pixels import PixelSender
from trunkline.gateway.pool.request_state import RequestState
from trunkline.gateway.pool.shared_parts import SharedParts
from trunkline.protocol.rollouts import Action, Done, Follow, Order, PoolState, WorkerState
from trunkline.protocol.wire import (
    HEARTBEAT_INTERVAL,
    WIRE_VERSION,
    Abort,
    Cancel,
    Goodbye,
    GoodbyeReason,
    Heartbeat,
    Hello,
    Job,
    Load,
    Output,
    Ping,
    Pong,
    QuarantineGranted,
    Refused,
    ToGateway,
    ToWorker,
    Welcome,
    WorkerInfo,
)
from trunkline.shared.settings.pool import PoolSettings
from trunkline.shared.transport.addresses import Address, parse_address
from trunkline.shared.transport.keys import GatewayKeys

RETRY_REFUSED = 1.0  # seconds
LAGGING = 0.2  # of a timeout; from then on a worker gets new requests only if all others lag too
LOST = "it was lost"  # the error of an order that was never answered

log = logging.getLogger(__name__)


class State(StrEnum):
    CONNECTING = "connecting"
    READY = "ready"
    DRAINING = "draining"
    REFUSED = "refused"


@dataclass(frozen=True)
class Mesh:
    """What all of a gateway's connections have in common."""

    context: zmq.Context[zmq.Socket[bytes]]
    settings: PoolSettings
    keys: GatewayKeys
    gateway_index: int
    tokenizer_fingerprint: str


class Observer(Protocol):
    def objection(self, welcome: Welcome) -> str | None:
        """Why this worker must not join, if there is a reason."""

    def check_url(self, url: str) -> Address: ...

    def changed(self) -> None: ...

    def follow(self, state: PoolState) -> None: ...

    def delivered(self) -> None: ...

    def lost(self, worker: "WorkerClient", requests: list[RequestState], crashed: bool) -> None: ...

    def refused(self, worker: "WorkerClient", request: RequestState, refused: Refused) -> None: ...

    def prefilled(self, worker: "WorkerClient", request: RequestState) -> None: ...

    def quarantine_granted(self, worker: "WorkerClient") -> None: ...

    def cancelled(self, cancel: Cancel) -> None: ...


class WorkerClient:
    """Time is counted in ticks of the event loop, so a stalled gateway blames no worker."""

    def __init__(self, address: Address, mesh: Mesh, observer: Observer) -> None:
        self.url = str(address)
        self.seed = int.from_bytes(hashlib.sha256(self.url.encode()).digest()[:8])
        self.state = State.CONNECTING
        self.reason = ""  # why it is not ready
        self.leaving = False  # it is off the list, and stays only until its requests have gone
        self.worker_id: str | None = None
        self.info: WorkerInfo | None = None  # kept while it restarts
        self.role = "whole"
        self.pages_at = ""  # as other workers can reach it
        self.groups: list[Address] = []  # its other attention groups
        self.load = Load()
        self.inflight = InflightRequests(
            partial(observer.refused, self), partial(observer.prefilled, self)
        )
        self.awaited = TokenCount()  # those that a prefill worker has for it
        self.handed = TokenCount()  # those that it has prefilled, whose pages may not have left yet
        self.silence = 0.0
        self.pings: deque[asyncio.Event] = deque()  # that it has not answered
        self.connections = 0  # that have ended
        self.outdated = ""  # why it lacks the pool's weights
        self._told = PoolState()
        self._joining = True  # it has not yet shown that it knows the pool's state
        self._done: asyncio.Future[Done] | None = None
        self._standstill = 0.0
        self._turns = -1
        self._address = address
        self._mesh = mesh
        self._observer = observer
        self._numbers = itertools.count()
        self._channel: Channel | None = None
        self._shared = SharedParts(self.send)
        self._pixels = PixelSender(self.send, self.inflight.requests)
        self._retry_in = 0.0
        self._connect()

    @property
    def connected(self) -> bool:
        return self.worker_id is not None

    @property
    def ready(self) -> bool:
        return self.state is State.READY and not (self.leaving or self.outdated)

    @property
    def lagging(self) -> bool:
        settings = self._mesh.settings
        return (
            self.silence > LAGGING * settings.heartbeat_timeout + HEARTBEAT_INTERVAL
            or self._standstill > LAGGING * settings.step_timeout + HEARTBEAT_INTERVAL
        )

    @property
    def requests(self) -> int:
        """Its report plus what was sent since. Without the latter, a burst would herd."""
        coming = len(self.inflight.unanswered.lengths) + len(self.awaited.lengths)
        return self.load.running + self.load.waiting + coming

    @property
    def tokens(self) -> int:
        held = self.load.used_pages * self.info.page_size if self.info else 0
        coming = self.inflight.unanswered.tokens + self.awaited.tokens
        return held + self.load.waiting_tokens + coming

    def submit(self, request: RequestState, job: Job) -> None:
        assert self.info
        request.runs_on(self.info)
        if not request.generated:
            request.cached_tokens = 0
        request.number = next(self._numbers)
        self._shared.submit(request.number, job, request.job.tokens)
        request.withdraw = self.withdraw
        self.awaited.discard(request)
        self.inflight.add(request)

    def withdraw(self, request: RequestState) -> None:
        self.inflight.remove(request)
        self.send(Abort([request.number]))

    def order(self, action: Action) -> asyncio.Future[Done]:
        """One at a time."""
        done = self._done = asyncio.get_running_loop().create_future()
        if self.connected:
            self.send(Order(action))
        else:
            self._answer(Done(LOST))
        return done

    def tell(self, state: PoolState) -> None:
        """The pool's newest."""
        if not (self.connected and self.info and (rollout := self.info.rollout)):
            return
        if state.age > max(rollout.pool.age, self._told.age):
            self._told = state
            self.send(Follow(state))
        self._joining &= rollout.pool.updates < state.updates
        outdated = "it has yet to hear of the pool's weights" if self._joining else rollout.problem
        if outdated != self.outdated and rollout.problem:
            log.warning("Worker %s gets no requests: %s", self.url, outdated)
        self.outdated = outdated

    def ping(self) -> asyncio.Event:
        """Set once it is lost, or has put all that was sent so far ahead of any later command."""
        self.pings.append(answered := asyncio.Event())
        self.send(Ping())
        return answered

    def send(self, command: ToWorker) -> None:
        if self._channel:
            self._channel.send(command)

    def tick(self) -> None:
        settings = self._mesh.settings
        for request, length in list(self.handed.lengths.items()):
            if request.ended or request.length > length or request.pages_from != self.pages_at:
                self.handed.discard(request)
        needed = self.inflight.requests or self.handed.lengths
        if self._channel is None:
            self._retry_in -= HEARTBEAT_INTERVAL
            if self._retry_in <= 0:
                self._connect()
            return
        self.silence += HEARTBEAT_INTERVAL
        self._standstill += HEARTBEAT_INTERVAL
        if self.silence > settings.heartbeat_timeout:
            cause = f"it was silent for {settings.heartbeat_timeout:g} s"
            self._lose(State.CONNECTING, cause, crashed=True)
        elif self.connected and self._standstill > settings.step_timeout:
            cause = f"its step loop stood still for {settings.step_timeout:g} s"
            self._lose(State.CONNECTING, cause, crashed=True)
        elif self.state is State.DRAINING and self.connected and not needed:
            self._lose(State.DRAINING, self.reason)  # hanging up tells it that it may exit
        elif self.connected:
            self._shared.keep_only(request.job for request in self.inflight.requests.values())
            self._channel.flush()

    def close(self) -> list[RequestState]:
        """Hang up, and return the requests that were in flight."""
        if self._channel:
            self._channel.close()
        self._channel = self.worker_id = None
        self.connections += 1
        self.outdated, self._told, self._joining = "", PoolState(), True
        self._answer(Done(LOST))
        while self.pings:
            self.pings.popleft().set()
        self.load, self._shared = Load(), SharedParts(self.send)
        requests = list(self.inflight.requests.values())
        for request in requests:
            self.inflight.remove(request)
        return requests

    def _connect(self) -> None:
        mesh = self._mesh
        self.silence = self._standstill = 0.0
        try:
            self._channel = Channel(mesh.context, self._address, mesh.keys, self._hear, self._broke)
        except (zmq.ZMQError, ValueError) as error:
            self._retry_in = RETRY_REFUSED
            self._enter(State.REFUSED, str(error))
            return
        # New for each connection, so that none gets tokens that were meant for an earlier one.
        gateway_id = f"g{mesh.gateway_index}-{secrets.token_hex(6)}"
        self._channel.send(
            Hello(WIRE_VERSION, gateway_id, mesh.tokenizer_fingerprint, follows=True)
        )

    def _hear(self, message: ToGateway) -> None:
        self.silence = 0.0
        if isinstance(message, Output):
            self._standstill = 0.0
            self.load = message.load
            self.inflight.deliver(message)
            if message.wanted:
                self._pixels.ask(message.wanted)
            self._observer.delivered()
        elif isinstance(message, Heartbeat):
            self._hear_heartbeat(message)
        elif isinstance(message, Welcome):
            self._hear_welcome(message)
        elif isinstance(message, Goodbye):
            states = {GoodbyeReason.MISMATCH: State.REFUSED, GoodbyeReason.DRAINING: State.DRAINING}
            self._lose(states.get(message.reason, State.CONNECTING), message.message)
        elif isinstance(message, Done):
            self._answer(message)
        elif isinstance(message, Pong):
            self.pings.popleft().set()
            self._observer.changed()
        elif isinstance(message, QuarantineGranted):
            self._observer.quarantine_granted(self)
        else:
            self._observer.cancelled(message)

    def _answer(self, done: Done) -> None:
        waiting, self._done = self._done, None
        if waiting and not waiting.cancelled():
            waiting.set_result(done)

    def _hear_rollout(self, rollout: WorkerState) -> None:
        assert self.info
        self.info = replace(self.info, rollout=rollout)
        for request in self.inflight.requests.values():
            request.runs_on(self.info)
        self._observer.follow(rollout.pool)

    def _hear_heartbeat(self, heartbeat: Heartbeat) -> None:
        if heartbeat.rollout:
            self._hear_rollout(heartbeat.rollout)
        if heartbeat.turns != self._turns:
            self._turns = heartbeat.turns
            self._standstill = 0.0
            self.load = heartbeat.load
        if heartbeat.draining and self.state is State.READY:
            self._enter(State.DRAINING, "the worker is draining")
            self._observer.changed()

    def _hear_welcome(self, welcome: Welcome) -> None:
        if objection := self._observer.objection(welcome):
            self._lose(State.REFUSED, objection)
            return
        urls = welcome.info.pages_at.split("\n") if welcome.info.role == "prefill" else []
        try:
            self.pages_at = "\n".join(str(self._on_its_host(url, welcome.info)) for url in urls)
        except ValueError as error:
            self._lose(State.REFUSED, f"the address of its pages is wrong: {error}")
            return
        try:
            groups = [self._on_its_host(url, welcome.info) for url in welcome.info.groups]
            self.groups = [self._observer.check_url(str(group)) for group in groups]
        except ValueError as error:
            self._lose(State.REFUSED, f"one of its attention groups cannot be reached: {error}")
            return
        self.worker_id, self.info, self.load = welcome.worker_id, welcome.info, welcome.load
        self.role = welcome.info.role
        self._standstill = 0.0
        self._enter(State.READY, "")
        if welcome.info.rollout:
            self._observer.follow(welcome.info.rollout.pool)
        self._observer.changed()

    def _on_its_host(self, url: str, info: WorkerInfo) -> Address:
        """A worker on one machine may listen on all interfaces, and must not name another."""
        address = parse_address(url)
        if address.scheme == self._address.scheme == "tcp" and info.nodes == 1:
            return address._replace(host=self._address.host)
        return address

    def _broke(self, cause: str, keys_failed: bool) -> None:
        # An unreadable message counts as a crash, or the request behind it would loop for ever.
        self._lose(State.REFUSED if keys_failed else State.CONNECTING, cause, crashed=True)

    def _lose(self, state: State, cause: str, *, crashed: bool = False) -> None:
        crashed = crashed and self.state is State.READY  # a drain ends in an exit too
        requests = self.close()
        self._retry_in = RETRY_REFUSED if state is State.REFUSED else 0.0
        self._enter(state, cause, len(requests))
        self._observer.lost(self, requests, crashed)

    def _enter(self, state: State, reason: str, moved: int = 0) -> None:
        if state is State.REFUSED and reason != self.reason:
            log.warning("Cannot use worker %s: %s", self.url, reason)
        elif state is State.CONNECTING and (self.state is State.READY or moved):
            log.warning("Lost worker %s with %d requests to move: %s", self.url, moved, reason)
        elif state is not self.state:
            level = logging.INFO if self.reason or reason else logging.DEBUG
            log.log(level, "Worker %s is %s", self.url, state)
        self.state, self.reason = state, reason
