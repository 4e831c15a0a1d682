"""A worker's end of the mesh: handshakes, heartbeats, and commands in and outputs out.

Only the step loop reads the socket, so a hung worker welcomes nobody. A thread sends heartbeats
while a step runs long, and otherwise only looks at the clock.
"""

import contextlib
import logging
import secrets
import socket
import threading
import time
from dataclasses import dataclass, field
from typing import TypeAlias

import msgspec
import zmq
from msgspec.structs import replace

from trunkline.protocol.rollouts import Done, Follow, Lock, Order, WorkerState
from trunkline.protocol.wire import (
    HEARTBEAT_INTERVAL,
    WIRE_VERSION,
    Abort,
    AskQuarantine,
    Cancel,
    Drain,
    EndQuarantine,
    FlushCache,
    Goodbye,
    GoodbyeReason,
    Heartbeat,
    Hello,
    Job,
    Load,
    Output,
    Ping,
    Pixels,
    Pong,
    QuarantineGranted,
    Refusal,
    Refused,
    Share,
    Submit,
    ToGateway,
    ToWorker,
    Unshare,
    Welcome,
    WorkerInfo,
)
from trunkline.shared.child import StartupError, Watchdog
from trunkline.shared.settings.pool import PoolSettings
from trunkline.shared.transport import frames
from trunkline.shared.transport.addresses import Address, parse_address
from trunkline.shared.transport.keys import WorkerKeys

# So that a flood cannot keep the loop from stepping.
MESSAGES_PER_TURN, COMMANDS_PER_TURN = 256, 1024
CLOSING_MS = 1000  # for the last outputs to leave

log = logging.getLogger(__name__)


class Gone(msgspec.Struct):
    """Drop all of this gateway's requests. Its id never comes back."""


Command: TypeAlias = Submit | Pixels | Abort | FlushCache | Gone | Drain | Order | Follow


class _Numbered(msgspec.Struct):
    number: int


@dataclass(slots=True, eq=False)
class _Gateway:
    id: str
    route: bytes  # the ROUTER's name for the connection
    follows: bool
    received: int = 1
    sent: int = 0
    silence: float = 0.0  # counted in heartbeats, so that this worker's own stall adds nothing
    shared: dict[int, Share] = field(default_factory=dict)


class Link:
    """Call it from the step loop only, but for `wake`."""

    def __init__(self, endpoint: str, settings: PoolSettings, info: WorkerInfo) -> None:
        self._info = info
        self._patience = settings.heartbeat_timeout
        self._id = secrets.token_hex(8)
        self._by_id: dict[str, _Gateway] = {}
        self._by_route: dict[bytes, _Gateway] = {}
        self._quarantine: list[_Gateway] = []  # the first holds the slot; the rest wait for it
        self._commands: list[tuple[str, Command]] = []
        self._load = Load()
        self._turns = 0
        self._draining = False
        self._due = 0.0  # of the step loop's next heartbeat
        self._last_refusal = ""
        self._watchdog = Watchdog()

        try:
            address = parse_address(endpoint)
        except ValueError as error:
            raise StartupError(str(error)) from error
        self._keys = WorkerKeys(settings, address)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._socket = frames.open_socket(self._context, zmq.ROUTER, address)
        self._socket.set(zmq.ROUTER_MANDATORY, True)
        self._keys.secure(self._socket)
        self._bell, self._ringing = socket.socketpair()
        self._bell.setblocking(False)
        self._sleeper = zmq.Poller()
        self._sleeper.register(self._socket, zmq.POLLIN)
        self._sleeper.register(self._ringing.fileno(), zmq.POLLIN)

        self._lock = threading.Lock()  # of the socket and all that names a gateway
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._cover_long_steps, name="link", daemon=True)
        self._thread.start()
        try:
            self._socket.bind(str(_numeric(address)))
        except (zmq.ZMQError, OSError) as error:
            self.close()
            raise StartupError(f"Cannot listen on {address}: {error.strerror}") from error

    def receive(self, timeout: float) -> list[tuple[str, Command]]:
        """Commands with their gateway's id. Waits no longer than a heartbeat, and may end early."""
        with self._lock:
            if timeout > 0 and not self._commands:
                woken = self._sleeper.poll(int(min(timeout, HEARTBEAT_INTERVAL) * 1000 + 0.999))
                if self._ringing.fileno() in dict(woken):
                    self._ringing.recv(4096)
            for _ in range(MESSAGES_PER_TURN):
                full = len(self._commands) >= COMMANDS_PER_TURN
                if full or not (message := frames.receive_routed(self._socket)):
                    break
                self._read(*message)
            commands, self._commands = self._commands, []
        return commands

    def watch(self, descriptor: int) -> None:
        """Have a wait in `receive` end whenever this can be read."""
        self._sleeper.register(descriptor, zmq.POLLIN)

    def wake(self) -> None:
        """End the present or the next wait in `receive`. Any thread may call it."""
        with contextlib.suppress(OSError):  # it rings already, or the link is closed
            self._bell.send(b"!")

    def send(self, gateway_id: str, output: Output | Done) -> None:
        """Never blocks. If the gateway cannot take it, `receive` reports that gateway gone."""
        with self._lock:
            if gateway := self._by_id.get(gateway_id):
                self._send(gateway, output)

    def announce(self, rollout: WorkerState) -> None:
        """Gateways hear of a change before any later output."""
        if rollout != self._info.rollout:
            with self._lock:
                self._info = replace(self._info, rollout=rollout)
                self._beat(rollout)

    def progress(self, load: Load) -> None:
        """Call once a turn, idle or not. A worker is healthy as long as this is called."""
        self._load = load
        self._turns += 1
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + HEARTBEAT_INTERVAL
        self._watchdog.beat()
        with self._lock:
            for gateway in list(self._by_id.values()):
                gateway.silence += HEARTBEAT_INTERVAL
                if gateway.silence > self._patience:
                    self._drop(gateway, f"it was silent for {self._patience:g} s")
            self._beat()

    def drain(self) -> bool:
        """Ask gateways to move their requests, and say whether all have let go.

        Keep serving until then, new jobs too: a gateway with no other worker lets its requests end
        here, and one that has not heard yet may be moving requests in from another draining worker.
        """
        with self._lock:
            if not self._draining:
                self._draining = True
                self._beat()
            return not self._by_id

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._socket.close(CLOSING_MS)
        self._bell.close()
        self._ringing.close()
        self._keys.close()
        self._context.term()

    def _cover_long_steps(self) -> None:
        while not self._closed.wait(HEARTBEAT_INTERVAL):
            if time.monotonic() > self._due + HEARTBEAT_INTERVAL:
                with self._lock:
                    self._beat()

    def _beat(self, rollout: WorkerState | None = None) -> None:
        heartbeat = Heartbeat(self._turns, self._load, self._draining, rollout)
        for gateway in list(self._by_id.values()):
            self._send(gateway, heartbeat)

    def _read(self, route: bytes, data: bytes) -> None:
        gateway = self._by_route.get(route)
        try:
            sequence, batch = frames.decode_batch(data)
        except msgspec.DecodeError:
            sequence, batch = -1, []
        if gateway is None:
            if sequence == 0 and batch:
                self._greet(route, batch[0])
            else:
                self._turn_away(
                    route, GoodbyeReason.FORGOTTEN, "the worker had given this gateway up"
                )
        elif sequence != gateway.received:
            self._drop(gateway, f"its message {gateway.received} is missing")
        else:
            gateway.received += 1
            gateway.silence = 0.0
            for raw in batch:
                try:
                    self._obey(gateway, frames.decode_command(raw))
                except msgspec.DecodeError as error:
                    self._refuse_unreadable(gateway, raw, error)
                if route not in self._by_route:  # an answer found it gone
                    break

    def _greet(self, route: bytes, raw: msgspec.Raw) -> None:
        try:
            hello = msgspec.msgpack.decode(raw, type=Hello)
        except msgspec.DecodeError:
            self._turn_away(
                route, GoodbyeReason.MISMATCH, "a connection must start with a handshake"
            )
            return
        if mismatch := self._mismatch(hello):
            if mismatch != self._last_refusal:  # the gateway keeps trying
                self._last_refusal = mismatch
                log.warning("Refused a gateway: %s", mismatch)
            self._turn_away(route, GoodbyeReason.MISMATCH, mismatch)
        elif self._draining:
            self._turn_away(route, GoodbyeReason.DRAINING, "the worker is draining")
        elif hello.gateway_id in self._by_id:
            self._turn_away(route, GoodbyeReason.FORGOTTEN, "that gateway id is in use")
        else:
            gateway = _Gateway(hello.gateway_id, route, hello.follows)
            self._by_id[gateway.id] = self._by_route[route] = gateway
            self._send(
                gateway, Welcome(self._id, self._info, self._load, shares=True, rollouts=True)
            )

    def _mismatch(self, hello: Hello) -> str | None:
        if hello.version != WIRE_VERSION:
            return f"the gateway speaks wire version {hello.version} and the worker {WIRE_VERSION}"
        if hello.tokenizer_fingerprint != self._info.tokenizer_fingerprint:
            return (
                "the gateway and the worker serve different models: their tokenizer fingerprints "
                f"are {hello.tokenizer_fingerprint!r} and {self._info.tokenizer_fingerprint!r}"
            )
        if self._info.rollout and self._info.rollout.pool.changes and not hello.follows:
            return "a trainer has changed the worker, which the gateway's release cannot follow"
        return None

    def _obey(self, gateway: _Gateway, command: ToWorker) -> None:
        if isinstance(command, Submit):
            for key in command.shared:
                if key not in gateway.shared:
                    raise msgspec.DecodeError(f"its shared part {key} is missing")
                _add_part(command.job, gateway.shared[key])
            self._commands.append((gateway.id, command))
        elif command == Order(Lock()) and not all(each.follows for each in self._by_id.values()):
            self._send(gateway, Done("a gateway's release cannot follow this; upgrade it first"))
        elif isinstance(command, (Pixels, Abort, FlushCache, Drain, Order, Follow)):
            self._commands.append((gateway.id, command))
        elif isinstance(command, Share):
            gateway.shared[command.key] = command
        elif isinstance(command, Unshare):
            for key in command.keys:
                gateway.shared.pop(key, None)
        elif isinstance(command, Cancel):
            for other in list(self._by_id.values()):
                if other is not gateway:
                    self._send(other, command)
        elif isinstance(command, AskQuarantine) and gateway not in self._quarantine:
            self._quarantine.append(gateway)
            if len(self._quarantine) == 1:
                self._send(gateway, QuarantineGranted())
        elif isinstance(command, EndQuarantine):
            self._end_quarantine(gateway)
        elif isinstance(command, Ping):
            self._send(gateway, Pong())

    def _refuse_unreadable(self, gateway: _Gateway, raw: msgspec.Raw, error: Exception) -> None:
        log.warning("Cannot read a command of gateway %r: %s", gateway.id, error)
        with contextlib.suppress(msgspec.DecodeError):  # no job, but a command of a later release
            number = msgspec.msgpack.decode(raw, type=_Numbered).number
            refused = Refused(number, Refusal.INVALID, f"The worker cannot read the job: {error}")
            self._send(gateway, Output(self._load, refused=[refused]))

    def _end_quarantine(self, gateway: _Gateway) -> None:
        if gateway in self._quarantine:
            held = self._quarantine[0] is gateway
            self._quarantine.remove(gateway)
            if held and self._quarantine:
                self._send(self._quarantine[0], QuarantineGranted())

    def _send(self, gateway: _Gateway, message: ToGateway) -> None:
        try:
            self._transmit(gateway.route, gateway.sent, message)
            gateway.sent += 1
        except zmq.Again:
            self._drop(gateway, f"it left {frames.OUTBOX_MESSAGES} messages unread")
        except zmq.ZMQError as error:
            self._drop(gateway, None if error.errno == zmq.EHOSTUNREACH else str(error))

    def _turn_away(self, route: bytes, reason: GoodbyeReason, message: str) -> None:
        with contextlib.suppress(zmq.ZMQError):  # it hears again in answer to its next heartbeat
            self._transmit(route, 0, Goodbye(reason, message))

    def _transmit(self, route: bytes, sequence: int, message: ToGateway) -> None:
        data = frames.encode((sequence, message))
        self._socket.send(route, frames.NOW_WITH_MORE)
        self._socket.send(data, frames.NOW)

    def _drop(self, gateway: _Gateway, cause: str | None) -> None:
        """`cause` is None if the gateway itself closed the connection."""
        if self._by_id.pop(gateway.id, None) is None:
            return
        del self._by_route[gateway.route]
        self._commands.append((gateway.id, Gone()))
        self._end_quarantine(gateway)
        if cause:
            log.warning("Dropped the requests of gateway %r: %s", gateway.id, cause)
            self._turn_away(
                gateway.route, GoodbyeReason.FORGOTTEN, f"the worker gave it up: {cause}"
            )


def _add_part(job: Job, part: Share) -> None:
    """Nothing is copied, but for the tokens of a job that has begun its answer."""
    if part.tokens:
        job.tokens = part.tokens + job.tokens
    if part.constraint is not None:
        job.constraint = part.constraint
    if part.logit_bias:
        job.sampling = replace(job.sampling, logit_bias=part.logit_bias)
    if part.scored_ids:
        job.sampling = replace(job.sampling, scored_ids=part.scored_ids)
    if part.allowed_ids:
        job.sampling = replace(job.sampling, allowed_ids=part.allowed_ids)
    if part.bad_words:
        job.sampling = replace(job.sampling, bad_words=part.bad_words)


def _numeric(address: Address) -> Address:
    """ZMQ binds to addresses and interfaces, but not to host names."""
    if address.scheme != "tcp" or address.ip or address.host == "*":
        return address
    return address._replace(host=socket.gethostbyname(address.host))
