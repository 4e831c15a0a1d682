"""What each command does: start the processes, say when they serve, and stop on a signal."""

import json
import logging
import shlex
import signal
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from trunkline.shared.adapters import base_names
from trunkline.shared.child import StartupError
from trunkline.shared.pooling import PoolingConfig
from trunkline.shared.settings import Settings
from trunkline.supervision.drafts import with_verifier
from trunkline.supervision.fallbacks import FALLBACKS, Fallbacks
from trunkline.supervision.folder import private_folder
from trunkline.supervision.local import LocalDeployment
from trunkline.supervision.machine import Machine
from trunkline.supervision.port import Port
from trunkline.supervision.roles import NodesError, check_nodes, with_worker_count, worker_endpoints
from trunkline.supervision.supervisor import TICK

if TYPE_CHECKING:
    from trunkline.supervision.ray_cluster import RayDeployment

# Told the gateways' URL, the workers' endpoints and the settings, once everything serves.
Announce: TypeAlias = Callable[[str | None, list[str], Settings], None]

log = logging.getLogger(__name__)


def serve(settings: Settings, announce: Announce | None = None) -> None:
    if settings.disaggregation.enabled:
        raise StartupError(
            "--disaggregation-mode goes with `trunkline worker`; `serve` takes --prefill-workers "
            "and --decode-workers"
        )
    if settings.nodes.node_rank:
        return worker(settings)
    settings = with_worker_count(with_verifier(settings))
    check_nodes(settings)
    port = Port(settings.server.host, settings.server.port)

    def start(settings: Settings) -> None:
        if address := settings.server.ray_address:
            return _run(_cluster(settings, address, port), settings, announce)
        if cluster := _implied_cluster(settings, port):
            return _run(cluster, settings, announce)
        with private_folder() as folder:
            local = LocalDeployment(settings, Machine.detect(settings.model.device), folder)
            workers = range(settings.server.dp_size)
            local.add_workers([f"ipc://{folder}/worker-{i}" for i in workers])
            local.add_gateways(port, local.endpoints)
            return _run(local, settings, announce)

    return _with_fallbacks(start, settings)


def gateway(settings: Settings) -> None:
    settings = with_verifier(settings)
    port = Port(settings.server.host, settings.server.port)
    with private_folder() as folder:
        local = LocalDeployment(settings, Machine.detect("cpu"), folder)
        local.add_gateways(port, ())
        _run(local, settings)


def worker(settings: Settings) -> None:
    settings = with_worker_count(with_verifier(settings))
    check_nodes(settings)
    endpoints = [""] if settings.nodes.node_rank else worker_endpoints(settings)  # node 0 says

    def start(settings: Settings) -> None:
        with private_folder() as folder:
            local = LocalDeployment(settings, Machine.detect(settings.model.device), folder)
            local.add_workers(endpoints)
            _run(local, settings)

    _with_fallbacks(start, settings)


def keys() -> None:
    from trunkline.shared.transport.keys import make_key_pair

    workers, gateways = make_key_pair(), make_key_pair()
    print("# For workers")
    print(f"TRUNKLINE_WORKER_SECRET_KEY={workers.secret}")
    print(f"TRUNKLINE_GATEWAY_PUBLIC_KEYS={gateways.public}")
    print("# For gateways")
    print(f"TRUNKLINE_GATEWAY_SECRET_KEY={gateways.secret}")
    print(f"TRUNKLINE_WORKER_PUBLIC_KEY={workers.public}")


def reachable(url: str) -> str:
    """A URL to connect to from this machine, given the one that the gateways listen on."""
    return url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")


def _with_fallbacks(
    start: Callable[[Settings], None], settings: Settings, fallbacks: Fallbacks = FALLBACKS
) -> None:
    if not fallbacks:
        return start(settings)
    fall_back, *others = fallbacks
    try:
        return _with_fallbacks(start, settings, others)
    except StartupError as error:
        if isinstance(error, NodesError) or (fallback := fall_back(settings)) is None:
            raise
        log.warning("Starting again %s, which changes no answer: %s", fallback.change, error)
    return _with_fallbacks(start, fallback.settings, others)


def _cluster(settings: Settings, address: str, port: Port) -> "RayDeployment":
    try:
        from trunkline.supervision.ray_cluster import RayDeployment
    except ImportError as error:
        raise StartupError(f"--ray-address needs `pip install 'trunkline[ray]'`: {error}") from None
    return RayDeployment(settings, address, port.number)


def _implied_cluster(settings: Settings, port: Port) -> "RayDeployment | None":
    """vLLM's lines span machines by naming Ray as their executor, and some name it needlessly."""
    if (settings.nodes.distributed_executor_backend or "").lower() != "ray":
        return None
    gpus = Machine.detect(settings.model.device).gpus
    if not 0 < gpus < settings.server.dp_size * settings.model.ranks or settings.nodes.nnodes > 1:
        return None
    try:
        return _cluster(settings, "auto", port)
    except StartupError as error:
        log.warning("Ignoring --distributed-executor-backend ray: %s", error)
        return None


def _run(
    deployment: "LocalDeployment | RayDeployment",
    settings: Settings,
    announce: Announce | None = None,
) -> None:
    signals: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: signals.append(number))
        for number in (signal.SIGTERM, signal.SIGINT)
    }
    announced = False
    try:
        while not signals:
            deployment.check()
            if deployment.ready and not announced:
                announced = True
                pooling = deployment.pooling if isinstance(deployment, LocalDeployment) else None
                say = announce or partial(_announce, pooling)
                say(deployment.url, deployment.endpoints, settings)
            time.sleep(TICK)
        log.info("Draining for up to %g s; signal again to stop now", settings.server.drain_timeout)
        deployment.drain(hurry=lambda: len(signals) > 1)
    except StartupError:  # another start may follow, which no signal must miss
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if not signals:
            raise
    finally:
        deployment.kill()


def _announce(
    pooling: PoolingConfig | None, url: str | None, endpoints: list[str], settings: Settings
) -> None:
    """Write the last line of a start. It is the only one on standard output, at any log level."""
    model = base_names(settings)[0]
    node = settings.nodes.node_rank
    if settings.server.log_format == "json":
        where = {"url": url} if url else {"node": node} if node else {"endpoints": endpoints}
        line = json.dumps({"message": "Serving", "model": model, **where})
    elif node:
        line = f"Serving {model} as node {node} of {settings.nodes.dist_init_addr}"
    elif url:
        line = f"Serving {model} at {url}  Try: {_example(url, model, settings, pooling)}"
    else:
        line = f"Serving {model} to gateways at {' '.join(endpoints)}"
    print(line, flush=True)


def _example(url: str, model: str, settings: Settings, pooling: PoolingConfig | None) -> str:
    path = pooling.routes[0] if pooling else "/v1/chat/completions"
    body: dict[str, object] = {"input": "Hello!"}
    if pooling is None:
        body = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
    elif path == "/v1/rerank":
        body = {"query": "Hello!", "documents": ["Goodbye.", "Hi there."]}
    key = ' -H "Authorization: Bearer $KEY"' if settings.server.api_key else ""
    data = shlex.quote(json.dumps({"model": model, **body}))
    return f"curl {shlex.quote(reachable(url) + path)}{key} -d {data}"
