"""The page, which anyone may load, and its figures, which need a key."""

import asyncio

import msgspec
from starlette.routing import Route

from trunkline.gateway.api.base.exchange import Exchange, route
from trunkline.gateway.core import Core
from trunkline.gateway.dashboard.document import document
from trunkline.gateway.dashboard.local_host import LocalHost, workers
from trunkline.gateway.dashboard.other_hosts import OtherHosts
from trunkline.gateway.errors import ApiError
from trunkline.gateway.store.records import Records
from trunkline.protocol.dashboard import Host, Overview
from trunkline.shared.buckets import SECONDS
from trunkline.shared.launch import GatewayLaunch
from trunkline.shared.metrics import GatewayMetrics
from trunkline.shared.version import release

_STORE_SECONDS = 2.0  # a store that hangs must not blank the page


class Dashboard:
    def __init__(
        self, core: Core, launch: GatewayLaunch, metrics: GatewayMetrics, records: Records
    ) -> None:
        self._core = core
        self._local = LocalHost(metrics, launch.metrics_folder)
        # SQLite is one host's, and there the metrics' files already show every gateway.
        shared = launch.settings.store.store
        self._other_hosts = OtherHosts(self._local, records, core.deployment) if shared else None

    def routes(self) -> list[Route]:
        return [
            Route("/dashboard", document(), methods=["GET"], name="/dashboard"),
            route("/dashboard/state", self._state, ["GET"]),
        ]

    def start(self) -> None:
        if self._other_hosts:
            self._other_hosts.start()

    def close(self) -> None:
        if self._other_hosts:
            self._other_hosts.close()

    async def _state(self, exchange: Exchange) -> None:
        hosts: list[Host] = []
        warning = ""
        if self._other_hosts:
            try:
                hosts = await asyncio.wait_for(self._other_hosts.others(), _STORE_SECONDS)
            except (ApiError, TimeoutError):
                warning = "The store cannot be read, so gateways on other hosts are missing."
        hosts.append(self._local.host())
        hosts.sort(key=lambda host: (host.name, host.id))
        core = self._core
        images = core.takes_images and bool(core.pool.info and core.pool.info.images)
        overview = Overview(
            core.model_name, release(), SECONDS, hosts, workers(core.pool), warning, images
        )
        overview.pooling = core.pooling.offer if core.pooling else ""
        await exchange.reply(
            msgspec.to_builtins(overview), headers=[(b"cache-control", b"no-store")]
        )
