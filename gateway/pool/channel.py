"""One connection to a worker: a DEALER socket driven straight from the event loop.

It is never reused. Whatever it has queued dies with it, and cannot reach a replacement worker.
"""

import asyncio
import secrets
import sys
from collections.abc import Callable

import msgspec
import zmq

from trunkline.protocol.wire import Goodbye, ToGateway, ToWorker
from trunkline.shared.transport import frames
from trunkline.shared.transport.addresses import Address
from trunkline.shared.transport.keys import GatewayKeys

MESSAGES_PER_TURN = 64  # then clients get a turn
CONNECT_TIMEOUT_MS = 2000  # the kernel's own retries back off for minutes in a partition

_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
_EVENTS = int(zmq.EVENTS)
_READABLE = int(zmq.POLLIN)


class Channel:
    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        address: Address,
        keys: GatewayKeys,
        on_message: Callable[[ToGateway], None],
        on_break: Callable[[str, bool], None],
    ) -> None:
        """`on_break` gets the cause, and whether it lies in the keys."""
        self._on_message = on_message
        self._on_break = on_break
        self._loop = asyncio.get_running_loop()
        self._batch: list[msgspec.Raw] = []
        self._sent = 0
        self._received = 0
        self._open = True
        self._may_have_keys = address.scheme == "tcp"
        self._socket = frames.open_socket(context, zmq.DEALER, address)
        try:
            self._socket.set(zmq.CONNECT_TIMEOUT, CONNECT_TIMEOUT_MS)
            keys.secure(self._socket, address)
            self._monitor = self._socket.get_monitor_socket(
                zmq.EVENT_DISCONNECTED | _HANDSHAKE_FAILED, f"inproc://{secrets.token_hex(8)}"
            )
        except BaseException:
            self._socket.close()
            raise
        self._loop.add_reader(self._socket.fileno(), self._read)
        self._loop.add_reader(self._monitor.fileno(), self._watch)
        self._loop.call_soon(self._watch)  # a ZMQ descriptor signals only once it was found empty
        try:
            self._socket.connect(str(address))
        except zmq.ZMQError:
            self.close()
            raise

    def send(self, command: ToWorker) -> None:
        """All commands of one turn of the loop leave as one message."""
        raw = msgspec.Raw(frames.encode(command))
        if not self._batch:
            self._loop.call_soon(self.flush)
        self._batch.append(raw)

    def flush(self) -> None:
        """Send the batch. An empty one is a heartbeat."""
        if not self._open:
            return
        batch, self._batch = self._batch, []
        try:
            self._socket.send(frames.encode((self._sent, batch)), frames.NOW)
        except zmq.Again:
            self._break("it does not read what it is sent")
            return
        except (zmq.ZMQError, MemoryError) as error:  # its requests move, or are given up by name
            self._break(f"the gateway could not send to it: {error!r}")
            return
        self._sent += 1
        self._read()  # the descriptor is edge-triggered, and a send can swallow the edge

    def close(self) -> None:
        if self._open:
            self._open = False
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_reader(self._monitor.fileno())
            self._socket.disable_monitor()
            self._monitor.close(0)
            self._socket.close()

    def _read(self, limit: int = MESSAGES_PER_TURN) -> None:
        for _ in range(limit):
            if not self._open or not self._socket.get(_EVENTS) & _READABLE:  # type: ignore[operator]
                return
            try:
                sequence, message = frames.decode_report(self._socket.recv(frames.NOW))
            except (msgspec.DecodeError, zmq.ZMQError, MemoryError) as error:
                self._break(f"its message cannot be read: {str(error) or 'out of memory'}")
                return
            if sequence != self._received and not isinstance(message, Goodbye):
                self._break(f"its message {self._received} is missing")
                return
            self._received += 1
            self._on_message(message)
        self._loop.call_soon(self._read)

    def _watch(self) -> None:
        if not self._open or not self._monitor.poll(0):
            return
        event = int.from_bytes(self._monitor.recv_multipart()[0][:2], sys.byteorder)
        if event == zmq.EVENT_DISCONNECTED or not self._may_have_keys:
            self._read(sys.maxsize)  # its last tokens need not be computed again
            self._break("it closed the connection")
        elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            self._break("this gateway's key is not in its --gateway-public-keys", keys_failed=True)
        else:  # ZMQ reports a wrong server key as it does a peer that went away
            self._break(
                "the handshake broke off. Unless the worker was stopped or killed, check that "
                "both ends have keys or neither, and that --worker-public-key belongs to its "
                "--worker-secret-key",
                keys_failed=True,
            )

    def _break(self, cause: str, *, keys_failed: bool = False) -> None:
        if self._open:
            self.close()
            self._on_break(cause, keys_failed)
