"""The processes that a command runs on one machine."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import msgspec

from trunkline.shared.adapters import preload
from trunkline.shared.launch import GatewayLaunch, WorkerLaunch
from trunkline.shared.metrics import publish_restarts
from trunkline.shared.pooling import PoolingConfig, read_pooling
from trunkline.shared.settings import Settings
from trunkline.supervision.machine import Machine
from trunkline.supervision.model_folder import model_folder
from trunkline.supervision.port import Port
from trunkline.supervision.roles import with_role
from trunkline.supervision.supervisor import GatewayService, Service, Supervisor, WorkerService

log = logging.getLogger(__name__)


class LocalDeployment:
    """Add workers and gateways, then call `check` every tick."""

    def __init__(self, settings: Settings, machine: Machine, folder: Path) -> None:
        self.url: str | None = None
        self.endpoints: list[str] = []
        self.meeting = ""  # where it listens for a worker's other nodes
        self.pooling: PoolingConfig | None = None
        self._settings = settings
        self._machine = machine
        self._folder = folder
        self._model_folder: str | None = None
        # Read once, so that a restarted process keeps to the adapters as they were at the start.
        self._preloaded = preload(settings) if settings.lora.enabled else None
        self._services: list[Service] = []
        self._supervisor = Supervisor(self._services, settings.server.drain_timeout)
        self._published: dict[str, int] = {}
        self._cleanup = ExitStack()

    @property
    def ready(self) -> bool:
        return self._supervisor.ready

    @property
    def restarts(self) -> dict[str, int]:
        return dict(self._supervisor.restarts)

    def add_workers(self, endpoints: Sequence[str], first_index: int = 0) -> None:
        self.endpoints = list(endpoints)
        workers = self._machine.placements(self._settings)
        ranks, gpus = sum(map(len, workers)), len(self._machine.usable_gpus(self._settings))
        place = f"{min(gpus, ranks)} of {gpus} GPUs" if gpus else "the CPU"
        log.info(
            "Starting workers: %d, on %s (ranks each: %d, threads a rank: %d)",
            *(len(workers), place, len(workers[0]), workers[0][0].threads),
        )
        if 0 < gpus < ranks:
            log.warning("%d ranks share %d GPU(s), dividing their memory and time", ranks, gpus)
        checkpoint = self._resolve(weights=True)
        first_rank = self._settings.nodes.node_rank * self._settings.node_ranks
        for index, (endpoint, placements) in enumerate(
            zip(endpoints, workers, strict=True), first_index
        ):
            launches = [
                WorkerLaunch(
                    with_role(self._settings, index),
                    checkpoint,
                    index,
                    endpoint,
                    rank=rank,
                    rendezvous=f"file://{self._folder}/rendezvous-{index}",
                    device=placement.device,
                    device_sharers=placement.sharers,
                    threads=placement.threads,
                    ranks_share_device=bool(gpus) and len(placements) > gpus,
                    folder=str(self._folder),
                    preloaded=self._preloaded,
                )
                for rank, placement in enumerate(placements, first_rank)
            ]
            spans = self._settings.nodes.nnodes > 1
            self._services.append(self._node(launches) if spans else WorkerService(launches))

    def add_gateways(self, port: Port, endpoints: Sequence[str]) -> None:
        count = self._machine.gateways(self._settings, workers_here=bool(self.endpoints))
        server = replace(self._settings.server, port=port.number, tokenizer_worker_num=count)
        settings = replace(self._settings, server=server)
        self.url = f"{'https' if server.ssl_certfile else 'http'}://{port.authority}"
        log.info("Starting gateways: %d, on port %d", count, port.number)
        checkpoint = self._resolve(weights=False)
        for index in range(count):
            launch = GatewayLaunch(
                settings,
                checkpoint,
                index,
                tuple(endpoints),
                metrics_folder=str(self._folder),
                preloaded=self._preloaded,
            )
            self._services.append(GatewayService(launch, port))

    def check(self, restarts: dict[str, int] | None = None) -> None:
        """`restarts` is what `/metrics` reports, where this machine is only a part of the whole."""
        self._supervisor.check()
        if (counts := restarts or self.restarts) != self._published:
            self._published = counts
            try:
                publish_restarts(self._folder, counts)
            except OSError as error:  # a full disk is no reason to stop serving
                log.warning("Cannot record restarts: %s", error)

    def drain(self, hurry: Callable[[], bool]) -> None:
        self._supervisor.drain(hurry)

    def kill(self) -> None:
        self._supervisor.kill()
        self._cleanup.close()

    def _node(self, ranks: Sequence[WorkerLaunch]) -> WorkerService:
        # On one machine, `serve` starts sooner without ZMQ.
        from trunkline.shared.transport.keys import with_keys
        from trunkline.supervision.meeting import Client, Server
        from trunkline.supervision.nodes import FirstNode, OtherNode

        if self._settings.nodes.node_rank:
            return OtherNode(ranks, self._cleanup.enter_context(closing(Client(self._settings))))
        server = self._cleanup.enter_context(closing(Server(self._settings)))
        self.meeting = str(server.address)
        if self._settings.model.dp_attention_size > 1 and ranks[0].endpoint.startswith("ipc:"):
            self._settings = with_keys(self._settings)  # its gateways reach groups on other nodes
            ranks = [msgspec.structs.replace(rank, settings=self._settings) for rank in ranks]
        return FirstNode(ranks, server)

    def _resolve(self, *, weights: bool) -> str:
        if self._model_folder is None:
            self._model_folder = model_folder(self._settings, self._folder, weights=weights)
            self.pooling = read_pooling(self._model_folder, self._settings)
        return self._model_folder
