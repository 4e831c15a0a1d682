"""Places workers and gateways on a Ray cluster, and places them again when a node is lost.

Ray carries only this supervision. The processes find each other over TCP with CURVE keys.
"""

import contextlib
import logging
import os
import socket
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from trunkline.shared.child import StartupError
from trunkline.shared.settings import Settings
from trunkline.shared.settings.nodes import NodeSettings
from trunkline.shared.transport.keys import with_keys
from trunkline.supervision.process import ROOT
from trunkline.supervision.ray_actor import RayNodeActor, Status
from trunkline.supervision.supervisor import EXIT_GRACE, TICK, back_off

_INTERVAL = 0.2  # seconds between calls to an actor

log = logging.getLogger(__name__)


class Placement:
    """One `RayNodeActor`, whichever node it is on now."""

    def __init__(
        self, kind: str, index: int, settings: Settings, first: "Placement | None" = None
    ) -> None:
        """`first` is node 0 of its worker, unless it is that itself."""
        self.kind = kind
        self.first = first
        self.strategy: Any = "SPREAD"  # of a worker
        self.name = f"worker-{index}" if kind == "worker" else f"gateway node {index}"
        self.name += f"'s node {settings.nodes.node_rank}" if first else ""
        self.index = index
        self.settings = settings
        self.status = Status()
        self.actor: Any = None
        self.node: str | None = None  # of gateways only; Ray chooses for workers
        self.due = 0.0  # when it may be placed
        self._past: Counter[str] = Counter()  # restarts up to its present actor
        self._call: Any = None
        self._waited = 0.0
        self._failures = 0
        self._has_served = False

    @property
    def restarts(self) -> Counter[str]:
        return Counter() if self.first else self._past + Counter(self.status.restarts)

    def place(self, **options: Any) -> None:
        actor_class = ray.remote(RayNodeActor).options(**options)
        self.actor = actor_class.remote(self.kind, self.index, self.settings, os.getcwd())

    def check(self, workers: list[str], restarts: dict[str, int]) -> None:
        """Never waits: an actor may be downloading, waiting for a GPU, or out of reach."""
        if self.first and self.first.status.meeting != self.settings.nodes.dist_init_addr:
            return self._give_up("its node 0 has moved")
        if self._call is not None and ray.wait([self._call], timeout=0)[0]:
            try:
                status = ray.get(self._call)
            except ray.exceptions.RayError as error:
                status = Status(failure=" ".join(str(error).split()))
            self._call = None
            if status.failure:
                return self._give_up(status.failure)
            self.status = status
            if status.ready:
                self._has_served, self._failures = True, 0
        if self._call is None:
            self._call, self._waited = self.actor.check.remote(workers, restarts), 0.0
        self._waited += _INTERVAL
        if self.status.address and self._waited > self.settings.server.watchdog_timeout:
            self._give_up("its actor does not answer")
        return None

    def _give_up(self, cause: str) -> None:
        if not (self.first or self)._has_served:
            raise StartupError(cause)
        log.warning("Placing %s again: %s", self.name, cause)
        ray.kill(self.actor)
        self._past = self.restarts + Counter([self.kind])
        self._failures += 1
        self.due = time.monotonic() + back_off(self._failures)
        self.status, self.actor, self.node, self._call = Status(), None, None, None


class RayDeployment:
    """Has the methods of a `LocalDeployment`."""

    def __init__(self, settings: Settings, address: str, own_port: int) -> None:
        _connect(address)
        settings = with_keys(settings)
        server, size = settings.server, settings.model.ranks
        resources = ray.cluster_resources()
        cuda = settings.model.device == "cuda" or (
            settings.model.device == "auto" and "GPU" in resources
        )
        nodes = settings.nodes.nnodes
        if cuda and nodes == 1:
            gpus = (node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"])
            nodes = fewest_nodes(size, int(max(gpus)))
        self._needs = {"num_cpus": 1, "num_gpus": size // nodes if cuda else 0}
        unit, needed = ("GPU", server.dp_size * size) if cuda else ("CPU", server.dp_size * nodes)
        if needed > (present := resources.get(unit, 0)):
            log.warning("Waiting for Ray to have %d %ss; it has %d", needed, unit, present)
        if server.ray_gateway_nodes > len(_nodes()):
            raise StartupError(f"--ray-gateway-nodes is above the cluster's {len(_nodes())} nodes")

        cores = int(resources.get("CPU", 1)) // (server.dp_size * size)
        threads = server.cpu_threads or max(1, min(8, cores) if cuda else cores)
        for_worker = replace(
            settings,
            model=replace(settings.model, device="cuda" if cuda else "cpu"),
            server=replace(server, dp_size=1, cpu_threads=threads, base_gpu_id=0),  # Ray picks
            nodes=NodeSettings(nnodes=nodes),
        )
        here = replace(settings, server=replace(server, port=own_port))
        self._workers = [
            node for index in range(server.dp_size) for node in self._nodes_of(index, for_worker)
        ]
        self._gateways = [
            Placement("gateway", i, settings if i else here)
            for i in range(server.ray_gateway_nodes)
        ]
        self._drain_timeout = server.drain_timeout
        self._due = 0.0

    @property
    def ready(self) -> bool:
        return all(placement.status.ready for placement in self._workers + self._gateways)

    @property
    def url(self) -> str | None:
        return self._gateways[0].status.address

    @property
    def endpoints(self) -> list[str]:
        firsts = (worker.status for worker in self._workers if not worker.first)
        return [status.address for status in firsts if status.address]

    def check(self) -> None:
        self._check(self._workers + self._gateways)

    def drain(self, hurry: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._drain_timeout
        for tier, supervised in ((self._gateways, self._workers), (self._workers, [])):
            deadline = max(deadline, time.monotonic()) + EXIT_GRACE
            calls = [one.actor.close.remote(drain=True) for one in tier if one.status.address]
            while calls and not hurry() and time.monotonic() < deadline:
                calls = ray.wait(calls, num_returns=len(calls), timeout=TICK)[1]
                self._check(supervised)

    def kill(self) -> None:
        placed = [one for one in self._workers + self._gateways if one.status.address]
        if calls := [one.actor.close.remote(drain=False) for one in placed]:
            ray.wait(calls, num_returns=len(calls), timeout=EXIT_GRACE)
        ray.shutdown()  # ends the actors, and with them any process that is left

    def _check(self, placements: list[Placement]) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + _INTERVAL
        restarts = sum((one.restarts for one in self._workers + self._gateways), Counter[str]())
        for placement in placements:
            if placement.actor is None and now >= placement.due:
                self._place(placement)
            if placement.actor is not None:
                placement.check(self.endpoints, dict(restarts))

    def _nodes_of(self, index: int, settings: Settings) -> list[Placement]:
        nodes = [first := Placement("worker", index, settings)]
        if (count := settings.nodes.nnodes) == 1:
            return nodes
        for rank in range(1, count):
            own = replace(settings, nodes=replace(settings.nodes, node_rank=rank))
            nodes.append(Placement("worker", index, own, first))
        # All or none, or two workers could each hold a half of what one needs.
        bundle = {"CPU": 1.0, "GPU": self._needs["num_gpus"]}
        group = ray.util.placement_group([bundle] * count, strategy="SPREAD")
        for rank, node in enumerate(nodes):
            node.strategy = PlacementGroupSchedulingStrategy(group, rank)
        return nodes

    def _place(self, placement: Placement) -> None:
        if placement.first:
            if not (meeting := placement.first.status.meeting):
                return
            nodes = replace(placement.settings.nodes, dist_init_addr=meeting)
            placement.settings = replace(placement.settings, nodes=nodes)
        if placement.kind == "worker":
            placement.place(scheduling_strategy=placement.strategy, **self._needs)
            return
        own = ray.get_runtime_context().get_node_id()
        free = _nodes() - {own} - {other.node for other in self._gateways}
        placement.node = min(free, default=None) if placement.index else own
        if placement.node:
            on_node = NodeAffinitySchedulingStrategy(placement.node, soft=False)
            placement.place(scheduling_strategy=on_node, num_cpus=0)


def fewest_nodes(ranks: int, gpus: int) -> int:
    """That divide the ranks evenly, with so many GPUs each. One, while no node has any."""
    counts = (count for count in range(1, ranks + 1) if ranks % count == 0)
    return next((count for count in counts if ranks // count <= gpus), 1)


def _nodes() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def _connect(address: str) -> None:
    try:
        if address != "auto":  # Ray itself would keep trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        # Ray puts the current folder on its actors' path, which must find a checkout too.
        with contextlib.chdir(ROOT):
            ray.init(address, logging_level=logging.WARNING, ignore_reinit_error=True)
    except (OSError, ValueError, RuntimeError) as error:
        raise StartupError(
            f"Cannot join the Ray cluster at {address!r}: {error}. Run this on one of its nodes, "
            "with --ray-address HOST:PORT or auto"
        ) from None
