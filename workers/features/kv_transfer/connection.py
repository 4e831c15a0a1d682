"""A receiver's connections to one sender: calls and their replies, until anything goes wrong."""

import asyncio
import itertools
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec
import zmq
import zmq.asyncio

from trunkline.shared.transport import frames
from trunkline.shared.transport.addresses import Address
from trunkline.shared.transport.keys import PeerKeys
from trunkline.workers.features.kv_transfer.messages import Call, Denied, Reply, decode_reply
from trunkline.workers.features.kv_transfer.transport import TransferError

R = TypeVar("R", bound=Reply)

_UNREACHABLE = zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED
_REJECTED = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


class Connection:
    """It never reconnects, so it cannot reach a sender's replacement without a new handshake."""

    def __init__(
        self,
        context: zmq.asyncio.Context,
        address: Address,
        keys: PeerKeys,
        on_break: Callable[[], None],
    ) -> None:
        self.broken: str | None = None  # the cause
        self._context = context
        self._address = address
        self._keys = keys
        self._on_break = on_break
        self._lanes: dict[zmq.asyncio.Socket, int] = {}  # with the calls under way on each
        self._sockets: list[zmq.asyncio.Socket] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[tuple[Reply, memoryview]]] = {}

    def widen(self) -> None:
        """Add a connection. A call takes the least busy one, and of equals the newest."""
        try:
            if not self.broken:
                self._connect()
        except (zmq.ZMQError, ValueError) as error:
            self.close(str(error))

    async def call(self, call: Call, expected: type[R]) -> tuple[R, memoryview]:
        """The reply, and its chunk. Raises TransferError."""
        if self.broken:
            raise TransferError(self.broken)
        number, lane = next(self._numbers), self._least_busy()
        self._calls[number] = answer = asyncio.get_running_loop().create_future()
        self._lanes[lane] += 1
        try:
            self._send(lane, number, call)
            reply, chunk = await answer
        finally:
            self._lanes[lane] -= 1
            del self._calls[number]
        if not isinstance(reply, expected):
            raise TransferError(reply.reason if isinstance(reply, Denied) else "a wrong reply came")
        return reply, chunk

    def tell(self, call: Call) -> None:
        """Send it, and heed no reply."""
        if not self.broken:
            self._send(self._least_busy(), next(self._numbers), call)

    def close(self, cause: str) -> None:
        if self.broken:
            return
        self.broken = cause
        for task in self._tasks:
            task.cancel()
        for lane in self._lanes:
            lane.disable_monitor()  # an event that nobody reads would block ZMQ's thread for ever
        for socket in self._sockets:
            socket.close(0)
        for answer in self._calls.values():
            if not answer.done():
                answer.set_result((Denied(cause), memoryview(b"")))
        self._on_break()

    def _least_busy(self) -> zmq.asyncio.Socket:
        return min(reversed(self._lanes), key=self._lanes.__getitem__)

    def _send(self, lane: zmq.asyncio.Socket, number: int, call: Call) -> None:
        # It fails only on a lane that has closed, and that lane's monitor is about to say why.
        lane.send(frames.encode((number, call)), frames.NOW).exception()  # type: ignore[attr-defined]

    def _connect(self) -> None:
        lane = frames.open_socket(self._context, zmq.DEALER, self._address)
        self._sockets.append(lane)
        lane.set(zmq.RECONNECT_IVL, -1)
        self._keys.dial(lane, self._address)
        events = f"inproc://{secrets.token_hex(8)}"
        monitor = lane.get_monitor_socket(_UNREACHABLE | _REJECTED, events)
        self._sockets.append(monitor)
        self._lanes[lane] = 0
        lane.connect(str(self._address))
        self._tasks += map(asyncio.create_task, (self._listen(lane), self._watch(monitor)))

    async def _listen(self, lane: zmq.asyncio.Socket) -> None:
        with suppress(msgspec.DecodeError, RecursionError, ValueError):
            while True:
                header, chunk = await lane.recv_multipart(copy=False)
                number, reply = decode_reply(header.buffer)
                if (answer := self._calls.get(number)) and not answer.done():
                    answer.set_result((reply, chunk.buffer))
        self.close("its message cannot be read")

    async def _watch(self, monitor: zmq.asyncio.Socket) -> None:
        cause = "the connection was refused or closed"
        try:
            event, _ = await monitor.recv_multipart()
            if int.from_bytes(event[:2], sys.byteorder) & _REJECTED:
                cause = "it hung up in the handshake; both need the same --worker-secret-key"
        finally:  # also when the worker exits
            self.close(cause)
