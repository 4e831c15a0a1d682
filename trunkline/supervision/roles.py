"""Which of a command's workers prefill, which decode, and where they listen."""

from dataclasses import replace

from trunkline.shared.child import StartupError
from trunkline.shared.settings import Settings
from trunkline.supervision.port import Port


def with_worker_count(settings: Settings) -> Settings:
    """Make `dp_size` count the workers of both roles. Raises StartupError if flags clash."""
    split = settings.disaggregation
    if (split.enabled or split.prefill_workers) and settings.engine.disable_radix_cache:
        raise StartupError(
            "Pages pass from one worker's prefix cache to another's, so disaggregation cannot go "
            "with --disable-radix-cache"
        )
    if not split.prefill_workers:
        return settings
    count = split.prefill_workers + split.decode_workers
    if settings.server.dp_size not in (1, count):
        raise StartupError(
            f"--prefill-workers and --decode-workers make {count} workers; leave --dp-size out"
        )
    return replace(settings, server=replace(settings.server, dp_size=count))


def with_role(settings: Settings, index: int) -> Settings:
    """The settings of one worker. The prefill workers come first."""
    split = settings.disaggregation
    if not split.prefill_workers:
        return settings
    own = replace(
        split,
        prefill_workers=0,
        decode_workers=0,
        disaggregation_mode="prefill" if index < split.prefill_workers else "decode",
    )
    return replace(settings, disaggregation=own)


def worker_endpoints(settings: Settings) -> list[str]:
    """Of workers that run without gateways. Raises StartupError now, not after a model's load."""
    # `serve` starts sooner without ZMQ.
    from trunkline.shared.transport.addresses import parse_address
    from trunkline.shared.transport.keys import WorkerKeys

    host, first = settings.server.host, settings.server.port
    ports = [Port(host, first and first + index) for index in range(settings.server.dp_size)]
    endpoints = [f"tcp://{port.authority}" for port in ports]
    WorkerKeys(settings.pool, parse_address(endpoints[0]))
    return endpoints
