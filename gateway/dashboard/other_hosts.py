"""Lets gateways on different hosts see each other, through the store that they share.

Each host rewrites its own record every second. A directory names the hosts, since a store cannot
list its keys. It is written seldom, so that hosts do not contend for it.
"""

import asyncio
import time

from msgspec.structs import replace

from trunkline.gateway.dashboard.local_host import LocalHost
from trunkline.gateway.errors import ApiError
from trunkline.gateway.store.records import Kind, Records
from trunkline.protocol.dashboard import Host

HOST = Kind("host", 1, Host)
DIRECTORY = Kind("hosts", 1, dict[str, float])  # by id, when each last renewed its entry

PUBLISH_INTERVAL = 1.0  # seconds, as are the rest
SILENT_AFTER = 5.0
RENEW_AFTER = 20.0
FORGET_AFTER = 60.0


class OtherHosts:
    def __init__(self, local: LocalHost, records: Records, name: str) -> None:
        """Hosts with the same `name` are one deployment."""
        self._local = local
        self._records = records
        self._name = name
        self._renewed = 0.0
        self._publisher: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._publisher = asyncio.create_task(self._keep_publishing())

    def close(self) -> None:
        if self._publisher:
            self._publisher.cancel()

    async def others(self) -> list[Host]:
        directory = await self._records.get(DIRECTORY, "", self._name) or {}
        ids = directory.keys() - {self._local.host_id}
        hosts = await asyncio.gather(*(self._records.get(HOST, "", id_) for id_ in ids))
        return [_as_of_now(host) for host in hosts if host]

    async def publish(self) -> None:
        host = self._local.host()
        await self._records.put(HOST, "", host.id, host)
        if abs(host.time - self._renewed) > RENEW_AFTER:
            await self._renew(host)
            self._renewed = host.time

    async def _renew(self, host: Host) -> None:
        gone: set[str] = set()

        def renewed(old: dict[str, float]) -> dict[str, float]:
            new = {id_: seen for id_, seen in old.items() if host.time - seen < FORGET_AFTER}
            new[host.id] = host.time
            gone.update(old.keys() - new.keys())
            return new

        await self._records.create(DIRECTORY, "", self._name, {})
        await self._records.update(DIRECTORY, "", self._name, renewed)
        for id_ in gone:
            await self._records.delete(HOST, "", id_)

    async def _keep_publishing(self) -> None:
        while True:
            if self._local.speaks_for_host():
                try:
                    await self.publish()
                except ApiError:  # the store logs its own troubles
                    self._renewed = 0.0  # it may come back without the directory
            await asyncio.sleep(PUBLISH_INTERVAL)


def _as_of_now(host: Host) -> Host:
    if time.time() - host.time < SILENT_AFTER:
        return host
    gateways = [replace(one, health="silent", in_flight=0) for one in host.gateways]
    return replace(host, gateways=gateways, held=0)
