"""What the supervisors of a worker's nodes tell each other, at `--dist-init-addr`.

Each side repeats its whole state several times a second, so a lost message costs nothing, and
silence means that the other is gone. With `--worker-secret-key`, only its holders can take part.
"""

import ipaddress
import socket
from collections.abc import Iterator
from contextlib import suppress

import msgspec
import zmq
from msgspec import Struct

from trunkline.shared.settings import Settings
from trunkline.shared.settings.declare import declared
from trunkline.shared.transport import frames
from trunkline.shared.transport.addresses import Address, family_of
from trunkline.shared.transport.keys import PeerKeys
from trunkline.shared.version import release
from trunkline.supervision.roles import NodesError

_MOST_BYTES = 65536
_MESSAGES_PER_TICK = 4096
_CLOSING_MS = 500  # for the last word to leave

# Ranks depend on these groups of settings, but for paths and for the sizes that they agree on.
_SHARED = {"model", "engine", "pooling", "speculation", "lora", "kv_offload", "disaggregation"}
_ALSO_SHARED = {"nnodes", "language_model_only", "limit_mm_per_prompt", "json_model_override_args"}
_OWN = {
    *("model_path", "revision", "device", "speculative_draft_model_path", "lora_paths"),
    *("allowed_lora_dirs", "mem_fraction_static", "kv_cache_memory_bytes", "hicache_storage_dir"),
}


class Status(Struct):
    """From any other node to node 0. Fields are only added, so that any release can be refused."""

    node: int
    terms: dict[str, str]
    attempt: bytes = b""  # the last that it began
    ended: str = ""  # why its ranks of that attempt no longer run
    drained: bool = False
    leaving: bool = False


class Attempt(Struct, frozen=True):
    """One start of all ranks."""

    token: bytes
    host: str  # of node 0, as the ranks reach it
    port: int  # of torch.distributed's store
    endpoint: str
    worker_secret_key: str | None
    gateway_public_keys: tuple[str, ...]


class Orders(Struct):
    """From node 0."""

    attempt: Attempt | None = None  # None: no rank is to run
    ready: bool = False
    ended: str = ""  # why the last attempt did
    drained: bool = False
    failed: bool = False  # and node 0 gives up, since the worker has never served
    refusal: str = ""


def terms_of(settings: Settings) -> dict[str, str]:
    """What all nodes must have in common."""
    terms = {"Trunkline's release": release()}
    for item in declared(Settings):
        if (item.group in _SHARED or item.name in _ALSO_SHARED) and item.name not in _OWN:
            value = getattr(getattr(settings, item.group), item.name)
            terms[item.flag] = msgspec.json.encode(value, order="sorted").decode().strip('"')
    terms["--hicache-storage-dir"] = "one" if settings.kv_offload.hicache_storage_dir else "none"
    return {name: "none" if value == "null" else value for name, value in terms.items()}


def difference(own: dict[str, str], status: Status) -> str:
    """Why node 0, with these terms, cannot take that node. Empty if it can."""
    for name, value in own.items():
        if (theirs := status.terms.get(name, "none")) != value:
            return (
                f"The nodes differ in {name}: node 0 has {value:.200}, and node {status.node} has "
                f"{theirs:.200}. Give all nodes the same."
            )
    return ""


def address_toward(host: str) -> str:
    """This machine's, on the way to an IP address. Nothing is sent."""
    with socket.socket(family_of(host), socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return str(probe.getsockname()[0])


class _End:
    def __init__(self, settings: Settings, kind: zmq.SocketType) -> None:
        self.address = Address("tcp", *settings.nodes.meeting_point)
        self.keyed = bool(settings.pool.worker_secret_key)
        self._keys = PeerKeys(settings.pool)
        self._kind = kind
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._socket = self._open()

    def close(self) -> None:
        self._socket.close(_CLOSING_MS)
        self._keys.close()
        self._context.term()

    def _open(self) -> zmq.Socket[bytes]:
        opened = frames.open_socket(self._context, self._kind, self.address)
        opened.set(zmq.MAXMSGSIZE, _MOST_BYTES)
        opened.set(zmq.SNDHWM, 16)
        return opened

    def _messages(self) -> Iterator[list[zmq.Frame]]:
        with suppress(zmq.Again):
            for _ in range(_MESSAGES_PER_TICK):
                yield self._socket.recv_multipart(frames.NOW, copy=False)


class Server(_End):
    """Node 0's end."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, zmq.ROUTER)
        self._socket.set(zmq.ROUTER_MANDATORY, True)
        if self.keyed:
            self._keys.admit(self._socket, self.address)
        try:
            self._socket.bind(str(self.address._replace(host=_bindable(self.address))))
        except zmq.ZMQError as error:
            self.close()
            raise NodesError(
                f"Cannot listen at --dist-init-addr {settings.nodes.dist_init_addr}: "
                f"{zmq.strerror(error.errno or 0)}. It must name a free port of node 0."
            ) from None
        port = int(self._socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self.address = self.address._replace(port=port)

    def receive(self) -> Iterator[tuple[bytes, str, Status]]:
        """Each with its connection, and the IP address that it came from."""
        for route, data, *_ in self._messages():
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                status = msgspec.msgpack.decode(data.bytes, type=Status)
                yield route.bytes, str(data.get("Peer-Address")).removeprefix("::ffff:"), status

    def send(self, route: bytes, orders: Orders) -> bool:
        """False if that connection has closed."""
        try:
            self._socket.send_multipart([route, frames.encode(orders)], frames.NOW)
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH
        return True


class Client(_End):
    """Any other node's end."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, zmq.DEALER)

    def reconnect(self) -> None:
        """After a partition, TCP may take minutes to try an old connection again."""
        self._socket.close()
        self._socket = self._open()

    def receive(self) -> Iterator[Orders]:
        for data, *_ in self._messages():
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                yield msgspec.msgpack.decode(data.bytes, type=Orders)

    def send(self, status: Status) -> None:
        with suppress(zmq.Again):
            self._socket.send(frames.encode(status), frames.NOW)

    def _open(self) -> zmq.Socket[bytes]:
        opened = super()._open()
        if self.keyed:
            self._keys.dial(opened, self.address)
        opened.connect(str(self.address))
        return opened


def _bindable(address: Address) -> str:
    """A machine's own name may lead to loopback, to a proxy or as yet nowhere, unlike others'."""
    if address.ip:
        return address.host
    with suppress(OSError, UnicodeError), socket.socket() as probe:
        probe.bind((found := socket.gethostbyname(address.host), 0))
        if address.local or not ipaddress.ip_address(found).is_loopback:
            return found
    return "*"
