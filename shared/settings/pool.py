"""Settings of the mesh: transport, routing and failover."""

from dataclasses import dataclass

from shared.settings.declare import setting


@dataclass(frozen=True)
class PoolSettings:
    worker_urls: tuple[str, ...] = setting((), "The workers that a gateway connects to.")
