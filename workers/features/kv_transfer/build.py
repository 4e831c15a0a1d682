"""Puts together one rank's side of KV transfers."""

import logging
from contextlib import ExitStack

import zmq
import zmq.asyncio
from msgspec.structs import asdict

from trunkline.shared.child import StartupError
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.settings import Settings
from trunkline.shared.transport import frames
from trunkline.shared.transport.addresses import Address, parse_address
from trunkline.shared.transport.keys import PeerKeys
from trunkline.workers.device.traits import traits_of
from trunkline.workers.features.kv_transfer.decode import KVFetcher
from trunkline.workers.features.kv_transfer.inline import LANES, InlineTransport
from trunkline.workers.features.kv_transfer.messages import VERSION, Terms
from trunkline.workers.features.kv_transfer.prefill import KVExporter
from trunkline.workers.features.kv_transfer.receiver import KVReceiver
from trunkline.workers.features.kv_transfer.sender import KVSender
from trunkline.workers.features.kv_transfer.thread import TransferThread, transfer_tasks
from trunkline.workers.features.kv_transfer.transport import Source, TransferError, Transport
from trunkline.workers.features.rank import Rank
from trunkline.workers.kv_cache.mover import PageMover
from trunkline.workers.scheduler.groups import DIGEST_BYTES

_PORTS = 65536

log = logging.getLogger(__name__)


def build_kv_transfer(launch: WorkerLaunch, rank: Rank) -> KVExporter | KVFetcher:
    """Call on every rank."""
    settings, group = launch.settings.disaggregation, rank.group
    mover = PageMover(rank.cache)
    terms = Terms(**asdict(rank.identity), version=VERSION)
    transports = _transports(settings.disaggregation_transfer_backend, mover)
    timeout = settings.disaggregation_timeout
    with ExitStack() as cleanup:
        context = zmq.asyncio.Context(LANES)
        cleanup.callback(context.destroy, 0)
        keys = PeerKeys(launch.settings.pool)
        cleanup.callback(keys.close)
        thread = TransferThread(mover.device)
        cleanup.callback(thread.close)
        if settings.role == "decode":
            receiver = KVReceiver(context, keys, terms, transports, timeout)
            return KVFetcher(
                transfer_tasks(rank.rpc, thread, receiver.fetch), timeout, cleanup.pop_all()
            )

        sender = KVSender(terms, _sources(transports), timeout)
        router, address = _listen(launch, rank, context, keys)
        exporter = KVExporter(
            transfer_tasks(rank.rpc, thread, sender.grant), address, cleanup.pop_all()
        )
        if group.rank == 0:
            sender.on_acquire = exporter.ask
        thread.serve(sender.serve(router))
        return exporter


def _transports(backend: str, mover: PageMover) -> list[Transport]:
    """The best first."""
    transports, traits = list[Transport](), traits_of(mover.device)
    if traits.rocm and backend == "cuda_ipc":
        raise StartupError(
            "--disaggregation-transfer-backend cuda_ipc needs NVIDIA's GPUs; use auto"
        )
    if backend != "tcp" and traits.asynchronous and not traits.rocm:
        from trunkline.workers.features.kv_transfer.cuda_ipc import CudaIpcTransport

        transports.append(CudaIpcTransport(mover))
    if backend != "cuda_ipc":
        transports.append(InlineTransport(mover))
    return transports


def _sources(transports: list[Transport]) -> dict[str, Source]:
    sources = {}
    for transport in transports:
        try:
            sources[transport.name] = transport.source()
        except TransferError as error:
            trouble = f"Pages cannot be sent by {transport.name}: {error}"
            if len(transports) == 1:
                raise StartupError(f"{trouble}; change --disaggregation-transfer-backend") from None
            log.warning("%s", trouble)
    return sources


def _listen(
    launch: WorkerLaunch, rank: Rank, context: zmq.asyncio.Context, keys: PeerKeys
) -> tuple[zmq.asyncio.Socket, str]:
    """This rank's socket, and the addresses of all ranks."""
    group = rank.group
    own = _address(launch, group.rank, group.size)
    router = frames.open_socket(context, zmq.ROUTER, own)
    router.set(zmq.MAXMSGSIZE, 2**16 + rank.limits.context_length * (DIGEST_BYTES + 1))
    keys.admit(router, own)
    try:
        router.bind(str(own))
    except zmq.ZMQError as error:
        raise StartupError(
            f"Cannot offer pages at {own}: {error.strerror}; check --disaggregation-bootstrap-port"
        ) from error
    if own.scheme == "tcp":
        own = own._replace(port=int(router.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2]))
    return router, "\n".join(group.texts(str(own)))


def _address(launch: WorkerLaunch, rank: int, ranks: int) -> Address:
    networked = launch.endpoint.startswith("tcp://")
    port = bootstrap_port(launch.settings, launch.index * ranks + rank, networked=networked)
    if port is None:
        return Address("ipc", f"{launch.folder}/pages-{launch.index}.{rank}")
    host = parse_address(launch.endpoint).host if networked else "127.0.0.1"
    return Address("tcp", launch.host or host, port)


def bootstrap_port(settings: Settings, rank: int, *, networked: bool) -> int | None:
    """Of a rank, counted over all workers. None: it offers its pages at a local socket.

    Whoever connects may map the staging buffer, so without keys only this user can.
    """
    keyed = networked and settings.pool.worker_secret_key
    if not keyed and settings.disaggregation.disaggregation_transfer_backend != "tcp":
        return None
    first = settings.disaggregation.disaggregation_bootstrap_port
    port = first and first + rank
    if port >= _PORTS:
        raise StartupError(f"There is no port {port}; lower --disaggregation-bootstrap-port")
    return port
