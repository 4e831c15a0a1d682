"""Which of a command's workers prefill or decode, where they listen, and what they span."""

from dataclasses import replace

from trunkline.shared.child import StartupError
from trunkline.shared.settings import Settings
from trunkline.supervision.port import Port


class NodesError(StartupError):
    """The nodes did not meet, which other settings for the model would not mend."""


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


def check_nodes(settings: Settings) -> None:
    """Raises StartupError."""
    nodes, ranks = settings.nodes, settings.model.ranks
    if nodes.node_rank >= nodes.nnodes:
        raise StartupError(
            f"--node-rank {nodes.node_rank} must be below --nnodes {nodes.nnodes}, since nodes "
            "count from 0"
        )
    if ranks % nodes.nnodes:
        raise StartupError(
            f"--nnodes {nodes.nnodes} must divide the worker's {ranks} rank{'s' * (ranks > 1)} "
            "(--tp-size times --pp-size)"
        )
    if settings.server.ray_address:
        if nodes.node_rank:
            raise StartupError("Ray starts every node's ranks; leave --node-rank out")
    elif nodes.nnodes > 1:
        try:
            port = nodes.meeting_point[1]
        except ValueError as error:
            raise StartupError(str(error)) from None
        if not port:
            raise StartupError("--dist-init-addr needs a port that the other nodes know, not 0")
        if settings.server.dp_size > 1:
            raise StartupError(
                "--nnodes makes one worker, so it cannot go with --prefill-workers; run each role "
                "with --disaggregation-mode, or on Ray"
            )
        if settings.disaggregation.enabled and not settings.pool.worker_secret_key:
            raise StartupError(
                "With --nnodes, pages pass between machines, so --disaggregation-mode needs "
                "--worker-secret-key on every node; `trunkline keys` makes one"
            )
