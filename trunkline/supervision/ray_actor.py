"""What a Ray actor runs: a worker's ranks on one node, or gateways, under the usual supervisor."""

import os
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace

import ray

from trunkline.shared.child import StartupError
from trunkline.shared.logs import configure_logging
from trunkline.shared.settings import Settings
from trunkline.supervision.folder import private_folder
from trunkline.supervision.local import LocalDeployment
from trunkline.supervision.machine import Machine
from trunkline.supervision.port import Port


@dataclass(frozen=True)
class Status:
    ready: bool = False
    address: str | None = None  # a worker's endpoint, or the gateways' URL
    restarts: dict[str, int] = field(default_factory=dict)
    failure: str | None = None
    meeting: str = ""  # the `--dist-init-addr` of a worker's other nodes


class RayNodeActor:
    def __init__(self, kind: str, index: int, settings: Settings, directory: str) -> None:
        configure_logging(settings.server, "trunkline")
        with suppress(OSError):  # relative paths keep their meaning where the folder exists
            os.chdir(directory)
        self._kind = kind
        self._index = index
        self._settings = settings
        self._cleanup = ExitStack()
        self._folder = self._cleanup.enter_context(private_folder())
        self._local: LocalDeployment | None = None
        self._workers: list[str] | None = None

    def check(self, workers: list[str], restarts: dict[str, int]) -> Status:
        """One tick, with the whole deployment's workers and restarts."""
        if workers != self._workers:
            self._workers = workers
            (self._folder / "workers.new").write_text("\n".join(workers))
            (self._folder / "workers.new").replace(self._folder / "workers")
        try:
            local = self._local = self._local or self._open()
            local.check(restarts)
        except StartupError as error:
            return Status(failure=str(error))
        address = local.url or local.endpoints[0]
        return Status(local.ready, address, local.restarts, meeting=local.meeting)

    def close(self, drain: bool) -> None:
        if self._local:
            if drain:
                self._local.drain(hurry=lambda: False)
            self._local.kill()
        self._cleanup.close()

    def _open(self) -> LocalDeployment:
        settings = self._settings
        if self._kind == "worker":
            port = Port(ray.util.get_node_ip_address(), 0)
            if not settings.nodes.node_rank:
                any_port = f"{port.authority.rpartition(':')[0]}:0"
                settings = replace(settings, nodes=replace(settings.nodes, dist_init_addr=any_port))
            local = LocalDeployment(settings, Machine.detect(settings.model.device), self._folder)
            local.add_workers([f"tcp://{port.authority}"], self._index)
        else:
            local = LocalDeployment(settings, Machine.detect("cpu"), self._folder)
            port = Port(settings.server.host, settings.server.port)
            local.add_gateways(port, [f"file://{self._folder}/workers"])
        return local
