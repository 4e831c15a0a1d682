"""Where a worker's ranks find each other, and open their collectives and their sockets.

Neither gloo nor NCCL authenticates its peers. So on one machine all listens on loopback or in a
private folder, and across machines only on the interface that leads to the other nodes.
"""

import hmac
import json
import os
import socket
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from urllib.parse import urlsplit

import psutil
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, PrefixStore, Store, TCPStore

from trunkline.shared.checkpoint import tokenizer_fingerprint, weights_fingerprint
from trunkline.shared.child import StartupError
from trunkline.shared.draft_folder import draft_folder
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.transport.addresses import family_of
from trunkline.workers.device.streams import make_current
from trunkline.workers.device.traits import HOST, traits_of

_GREETING_SECONDS = 5.0
_RANK_BYTES = 4


class RankLost(ConnectionError):
    """Another rank has gone, so this one can only exit."""


class Rendezvous:
    """Making one waits for all ranks, and opens torch.distributed's default group."""

    def __init__(self, launch: WorkerLaunch) -> None:
        self.rank, self.size = launch.rank, launch.settings.model.ranks
        # Where collectives run: gloo takes GPU tensors through the host.
        self.device = HOST if launch.ranks_share_device else torch.device(launch.device)
        # Also of every collective, since a rank waits in one while another still loads.
        self.timeout = timedelta(seconds=launch.settings.server.startup_timeout)
        self._launch = launch
        self._store = self._open_store()
        if launch.host:
            self._compare_nodes()
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if not launch.host:
                os.environ[variable] = socket.if_indextoname(1)  # loopback
            elif not os.environ.get(variable):
                os.environ[variable] = _interface(launch.host)
        make_current(self.device)
        dist.init_process_group(
            traits_of(self.device).collectives,
            store=PrefixStore("collectives", self._store),
            rank=self.rank,
            world_size=self.size,
            timeout=self.timeout,
            device_id=None if self.device == HOST else self.device,  # now, not in a graph's capture
        )

    def accept(self, topic: str, count: int) -> list[Connection]:
        """From so many ranks that `connect` to this topic, in the order of their ranks."""
        launch, arrived = self._launch, dict[int, Connection]()
        path = f"{launch.rendezvous.removeprefix('file://')}.{self.rank}"
        with self._socket() as listener:
            listener.bind((launch.host, 0) if launch.host else path)
            listener.listen(self.size)
            self._store.set(topic, json.dumps(listener.getsockname()))
            while len(arrived) < count:
                with listener.accept()[0] as peer:
                    if (rank := self._greeted_by(peer)) is not None:
                        arrived[rank] = _connection(peer)
        if not launch.host:
            os.unlink(path)
        return [arrived[rank] for rank in sorted(arrived)]

    def connect(self, topic: str) -> Connection:
        address = json.loads(self._store.get(topic))
        with self._socket() as peer:
            peer.connect(tuple(address) if self._launch.host else address)
            peer.sendall(self._launch.token + self.rank.to_bytes(_RANK_BYTES))
            return _connection(peer)

    def _open_store(self) -> Store:
        launch, place = self._launch, urlsplit(self._launch.rendezvous)
        if place.scheme == "file":
            store = FileStore(launch.rendezvous.removeprefix("file://"), self.size)
            store.set_timeout(self.timeout)
            return store
        return TCPStore(
            str(place.hostname),
            place.port or 0,
            self.size,
            is_master=self.rank == 0,
            timeout=self.timeout,
            master_listen_fd=None if self.rank else launch.listener,
        )

    def _compare_nodes(self) -> None:
        """Every rank raises the same StartupError. Supervisors have compared the settings."""
        self._store.set(f"facts-{self.rank}", json.dumps(self._facts()))
        first, *others = (json.loads(self._store.get(f"facts-{rank}")) for rank in range(self.size))
        self._store.set(f"read-{self.rank}", "")
        if self.rank == 0:  # the store ends with it
            self._store.wait([f"read-{rank}" for rank in range(self.size)])
        for rank, theirs in enumerate(others, 1):
            for what, own in first.items():
                if theirs.get(what) != own:
                    node = rank * self._launch.settings.nodes.nnodes // self.size
                    raise StartupError(
                        f"The nodes differ in {what}: node 0 has {own}, and node {node} has "
                        f"{theirs.get(what)}. Give all nodes the same."
                    )

    def _facts(self) -> dict[str, str]:
        launch, dummy = self._launch, self._launch.settings.model.dummy
        draft = draft_folder(launch.settings, weights=True)
        adapters = launch.preloaded.adapters if launch.preloaded else ()
        devices = "no GPU" if self.device == HOST else "a GPU for each rank"
        return {
            "their release of torch": str(torch.__version__),
            "their devices": "fewer GPUs than ranks" if launch.ranks_share_device else devices,
            "the model's weights or config": weights_fingerprint(launch.model_folder, dummy=dummy),
            "the tokenizer": tokenizer_fingerprint(launch.model_folder),
            "the draft model": weights_fingerprint(draft, dummy=dummy) if draft else "none",
            "--lora-paths": " ".join(f"{one.name}={one.digest.hex()[:16]}" for one in adapters),
        }

    def _socket(self) -> socket.socket:
        if not (host := self._launch.host):
            return socket.socket(socket.AF_UNIX)
        return socket.socket(family_of(host))

    def _greeted_by(self, peer: socket.socket) -> int | None:
        """None for a stranger, such as a port scanner or a rank of an earlier start."""
        token = self._launch.token
        peer.settimeout(_GREETING_SECONDS)
        with suppress(OSError), peer.makefile("rb", buffering=0) as stream:
            greeting = stream.read(len(token) + _RANK_BYTES) or b""
            if greeting and hmac.compare_digest(greeting[:-_RANK_BYTES], token):
                return int.from_bytes(greeting[-_RANK_BYTES:])
        return None


def _connection(peer: socket.socket) -> Connection:
    peer.setblocking(True)
    if peer.family != socket.AF_UNIX:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(peer.detach())


def _interface(host: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == host for each in addresses):
            return name
    raise StartupError(
        f"No interface has this node's address, {host}; name one in GLOO_SOCKET_IFNAME and "
        "NCCL_SOCKET_IFNAME."
    )
