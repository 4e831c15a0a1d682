"""A gateway process, as the supervisor starts it."""

import asyncio
import gc
import logging
import signal
from contextlib import ExitStack

if __name__ == "__main__":
    gc.disable()  # until `run_child`: collecting would add a quarter to the time of the imports

import uvloop
from starlette.routing import Route
from starlette.types import ASGIApp

from trunkline.gateway.app import build_app, error_body
from trunkline.gateway.http.edge import Edge, with_cors
from trunkline.gateway.http.server import HttpServer
from trunkline.gateway.monitoring.scrape import Scrape
from trunkline.gateway.monitoring.stats import log_stats
from trunkline.gateway.pool.pool import Pool
from trunkline.shared.child import (
    BEAT_INTERVAL,
    StartupError,
    Watchdog,
    report_leaving,
    report_ready,
    run_child,
)
from trunkline.shared.launch import GatewayLaunch
from trunkline.shared.metrics import GatewayMetrics

log = logging.getLogger(__name__)


async def serve(launch: GatewayLaunch) -> None:
    settings = launch.settings.server
    per_token = settings.metrics_names != "trunkline"
    metrics = GatewayMetrics(launch.metrics_folder, launch.index, per_token)
    app = build_app(launch, metrics)
    app.router.routes.append(Route("/metrics", Scrape(metrics, launch.settings).respond))
    pool: Pool = app.state.pool
    with ExitStack() as cleanup:
        edge = Edge(_traced(app, launch, metrics, cleanup), settings, metrics, error_body)
        server = HttpServer(with_cors(edge, settings), settings, launch.listener)
        async with app.router.lifespan_context(app):
            terminated = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
            server.start()
            cleanup.callback(asyncio.create_task(_beat(metrics, pool, terminated)).cancel)
            cleanup.callback(asyncio.create_task(_report_ready(launch, pool)).cancel)
            if not settings.disable_log_stats:
                cleanup.callback(asyncio.create_task(log_stats(metrics)).cancel)
            await terminated.wait()
            report_leaving()
            app.state.leases.leave()
            try:
                async with asyncio.timeout(settings.drain_timeout):
                    await server.drain(metrics.draining)
                    await app.state.leases.drain()
            except TimeoutError:
                log.warning("Ending the requests that outlasted --drain-timeout")
        await server.flush()


async def _beat(metrics: GatewayMetrics, pool: Pool, terminated: asyncio.Event) -> None:
    watchdog = Watchdog()
    while True:
        watchdog.beat()
        metrics.beat("draining" if terminated.is_set() else "ready" if pool.healthy else "waiting")
        await asyncio.sleep(BEAT_INTERVAL)


async def _report_ready(launch: GatewayLaunch, pool: Pool) -> None:
    if launch.worker_endpoints:  # a gateway that runs alone may get its first worker much later
        await pool.wait_ready()
    report_ready()


def _traced(
    app: ASGIApp, launch: GatewayLaunch, metrics: GatewayMetrics, cleanup: ExitStack
) -> ASGIApp:
    endpoint = launch.settings.server.otlp_traces_endpoint
    if not endpoint:
        return app
    try:
        from trunkline.gateway.http.tracing import Tracing
    except ImportError as error:
        raise StartupError(
            f"--otlp-traces-endpoint needs `pip install 'trunkline[otel]'`: {error}"
        ) from None
    tracing = Tracing(app, endpoint, launch.name)
    metrics.on_generated = tracing.generated
    cleanup.callback(tracing.close)
    return tracing


if __name__ == "__main__":
    run_child(GatewayLaunch, lambda launch: uvloop.run(serve(launch)))
