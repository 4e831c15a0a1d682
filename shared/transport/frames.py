"""What travels in one ZMQ message, and the socket options that both ends share.

To a worker: `[sequence, [command, ...]]`; no commands is a heartbeat. To a gateway:
`[sequence, message]`. Each direction of a connection counts from 0, and a gap ends the connection.
Commands are encoded one by one, so that a bad one cannot take its batch with it.
"""

from typing import Any, TypeVar

import msgspec
import zmq

from trunkline.protocol.wire import ToGateway, ToWorker
from trunkline.shared.transport.addresses import Address

# Messages that may wait for one peer. Sends never block: past this the connection ends.
OUTBOX_MESSAGES = 16384

# As plain ints, because combining pyzmq's enums costs more than the send itself.
NOW = int(zmq.DONTWAIT)
NOW_WITH_MORE = int(zmq.DONTWAIT | zmq.SNDMORE)
_MORE = int(zmq.RCVMORE)

encode = msgspec.msgpack.Encoder().encode
decode_batch = msgspec.msgpack.Decoder(tuple[int, list[msgspec.Raw]]).decode
decode_command = msgspec.msgpack.Decoder(ToWorker).decode
decode_report = msgspec.msgpack.Decoder(tuple[int, ToGateway]).decode


Socket = TypeVar("Socket", bound=zmq.Socket[Any])


def open_socket(context: zmq.Context[Socket], kind: zmq.SocketType, address: Address) -> Socket:
    socket = context.socket(kind)
    socket.set(zmq.LINGER, 0)
    socket.set(zmq.SNDHWM, OUTBOX_MESSAGES)
    socket.set(zmq.IPV6, ":" in address.host)
    # A peer that vanished in a partition would otherwise hold its TCP connection for ever.
    socket.set(zmq.TCP_KEEPALIVE, 1)
    socket.set(zmq.TCP_KEEPALIVE_IDLE, 60)
    return socket


def receive_routed(router: zmq.Socket[bytes]) -> tuple[bytes, bytes] | None:
    """The sender and first part of a waiting message. `recv_multipart` and a poll cost far more."""
    try:
        route, data = router.recv(NOW), router.recv(NOW)
    except zmq.Again:
        return None
    while router.get(_MORE):
        router.recv(NOW)
    return route, data
