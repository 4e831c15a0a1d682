"""Settings of the mesh: transport, routing and failover."""

from dataclasses import dataclass
from typing import Literal

from trunkline.shared.settings.declare import setting


@dataclass(frozen=True)
class PoolSettings:
    worker_urls: tuple[str, ...] = setting(
        (),
        "Workers to connect to: `tcp://HOST:PORT`, `ipc://PATH`, `dns://NAME:PORT` (every address "
        "of the name) or `file://PATH` (one URL a line). Names and files are followed.",
    )
    load_balance_method: Literal[
        "prefix",
        "round_robin",
        "least_load",
        "auto",
        "cache_aware",
        "shortest_queue",
        "total_requests",
        "total_tokens",
        "minimum_tokens",
    ] = setting(
        "prefix",
        "How a gateway picks a worker: `prefix` (where the prompt is cached, within a load bound; "
        "also `auto`, `cache_aware`), `round_robin`, `least_load` (fewest requests; also "
        "`shortest_queue`, `total_requests`) or `total_tokens` (also `minimum_tokens`).",
    )
    heartbeat_timeout: float = setting(
        10.0, "Seconds of silence after which a gateway or a worker gives up the other.", minimum=1
    )
    step_timeout: float = setting(
        45.0,
        "Seconds that a worker's step may take before gateways move its requests. Raise it "
        "together with --watchdog-timeout.",
        minimum=1,
    )
    failover_timeout: float = setting(
        300.0, "Seconds that requests wait for a worker when none can serve them.", minimum=0
    )
    max_replay_tokens: int = setting(
        65536,
        "Tokens of moved requests that each gateway lets a worker recompute at a time.",
        minimum=1,
    )
    max_request_crashes: int = setting(
        4,
        "A request fails once this many workers in a row have died before it advanced. After the "
        "second it is retried apart from other such requests.",
        minimum=3,
    )
    disaggregation_min_tokens: int = setting(
        256,
        "A prompt goes to a prefill worker if its decode worker lacks this many of its tokens.",
        minimum=32,
    )
    worker_secret_key: str | None = setting(
        None, "For workers: their secret CURVE key, from `trunkline keys`.", secret=True
    )
    gateway_public_keys: tuple[str, ...] = setting(
        (), "For workers: the public keys of the gateways that may connect."
    )
    gateway_secret_key: str | None = setting(
        None, "For gateways: their secret CURVE key, from `trunkline keys`.", secret=True
    )
    worker_public_key: str | None = setting(None, "For gateways: the workers' public key.")
