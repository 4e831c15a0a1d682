"""Assembles a gateway: the pool, the core, the store and every dialect's routes."""

import asyncio
import ctypes
import gc
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from trunkline.gateway.admission import Admission
from trunkline.gateway.api import compatibility, health
from trunkline.gateway.api.adapters import AdapterAdmin
from trunkline.gateway.api.admin import Admin
from trunkline.gateway.api.base.body import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES
from trunkline.gateway.api.base.errors import anthropic_error, openai_error
from trunkline.gateway.api.base.exchange import Exchange
from trunkline.gateway.api.batches.routes import Batches
from trunkline.gateway.api.dashboard import Dashboard
from trunkline.gateway.api.messages import routes as messages
from trunkline.gateway.api.native import routes as native
from trunkline.gateway.api.openai import routes as openai
from trunkline.gateway.api.openapi import document as openapi
from trunkline.gateway.api.pooling.paths import refusals
from trunkline.gateway.api.responses import routes as responses
from trunkline.gateway.api.rollouts import TrainerRoutes
from trunkline.gateway.core import Core
from trunkline.gateway.errors import ApiError
from trunkline.gateway.http.access import Access
from trunkline.gateway.limits.budget import Budget, Memory
from trunkline.gateway.limits.rates import KeyRates
from trunkline.gateway.limits.threads import PythonThreads
from trunkline.gateway.pool.pool import Pool
from trunkline.gateway.prompt.files import read_model_files
from trunkline.gateway.sampling import SeedSeries
from trunkline.gateway.store.leases import Leases
from trunkline.gateway.store.records import open_records
from trunkline.gateway.tools.servers import ToolServers
from trunkline.shared.checkpoint import tokenizer_fingerprint
from trunkline.shared.launch import GatewayLaunch
from trunkline.shared.metrics import GatewayMetrics
from trunkline.shared.pooling import read_pooling

# Nearly all that a request allocates dies by reference count, so frequent collections would only
# walk the requests in flight.
_YOUNG_OBJECTS = 50_000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


class _App(Starlette):
    memory: Memory
    max_body: int

    def build_middleware_stack(self) -> ASGIApp:
        """Starlette's own layers would each wrap every token's write."""
        return self._dispatch

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["memory"], scope["max_body"] = self.memory, self.max_body
        try:
            await self.router(scope, receive, send)
        except HTTPException as miss:  # no such route, or not with this method
            message = f"{miss.detail}: {scope['method']} {scope['path'][:200]}"
            if miss.status_code == 404:
                message += ". The API is under /v1, /openapi.json lists the routes, and "
                message += "/dashboard shows the server."
            headers = [(k.encode(), v.encode()) for k, v in (miss.headers or {}).items()]
            error = ApiError(message, status=miss.status_code)
            body = error_body(error, scope["path"])
            await Exchange(scope, receive, send).reply(body, error.status, headers)


def error_body(error: ApiError, path: str) -> object:
    """For a request that reaches no route."""
    return anthropic_error(error) if path.startswith(messages.PATH) else openai_error(error)


def build_app(launch: GatewayLaunch, metrics: GatewayMetrics) -> Starlette:
    settings = launch.settings
    files = read_model_files(launch.model_folder, settings.api.chat_template)
    fingerprint = tokenizer_fingerprint(launch.model_folder)
    endpoints, lora = launch.worker_endpoints, settings.lora.enabled
    config = read_pooling(launch.model_folder, settings)
    task = str(config or "")
    pool = Pool(
        settings.pool,
        endpoints,
        launch.index,
        fingerprint,
        metrics,
        needs_lora=lora,
        needs_routes=settings.model.enable_return_routed_experts,
        deterministic=settings.model.enable_deterministic_inference,
        pooling=task,
    )
    limits, rates = settings.limits, None
    memory = Memory(
        Budget(limits.max_body_memory_mb << 20), Budget(limits.max_answer_memory_mb << 20)
    )
    if limits.limits_keys:
        assert launch.metrics_folder
        rates = KeyRates(limits, launch.metrics_folder, Access(settings.server).tenants)
    admission = Admission(memory.answers, rates)
    seeds = None if settings.api.seed is None else SeedSeries(launch)
    core = Core(settings, files, pool, metrics, admission, config, seeds)
    pooling, vectors = None, []
    if config:  # only these load NumPy
        from trunkline.gateway.api.pooling.routes import routes as pooling_routes
        from trunkline.gateway.pooling.core import PoolingCore

        pooling = PoolingCore(core, admission, files, config, settings)
        vectors = pooling_routes(pooling)
    records = open_records(settings.store)
    admin = Admin(pool, records, core.deployment)
    adapters = AdapterAdmin(core, launch, records)
    dashboard = Dashboard(core, launch, metrics, records)
    lease_seconds = settings.store.background_lease_seconds
    leases = Leases(records, core.deployment, lease_seconds, lambda: pool.healthy)
    tools = ToolServers(settings.tools)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(PythonThreads())
        async with AsyncExitStack() as stack:
            stack.callback(core.close)
            if pooling:
                stack.callback(pooling.tokenizer.close)
            await records.start()
            stack.push_async_callback(records.close)
            await admin.start()
            stack.callback(admin.close)
            await stack.enter_async_context(adapters.running())
            await pool.start()
            stack.push_async_callback(pool.close)
            dashboard.start()
            stack.callback(dashboard.close)
            tools.start()
            stack.callback(tools.close)
            leases.start()
            stack.push_async_callback(leases.close)
            _settle_memory()
            yield

    dialects = [
        *openai.routes(core),
        *responses.routes(core, records, leases, tools),
        *messages.routes(core),
    ]
    batched = vectors if pooling else dialects
    routes = [
        *vectors,
        *dialects,
        *native.routes(core, launch),
        *Batches(settings.store, records, leases, core.model_name, batched).routes(),
        *refusals(config),
        *health.routes(core, pooling.probe if pooling else None),
        *admin.routes(),
        *adapters.routes(),
        *TrainerRoutes(pool).routes(),
        *compatibility.routes(core, metrics),
        *dashboard.routes(),
        *openapi.routes(settings.server.path_prefix),
    ]
    app = _App(routes=routes, lifespan=lifespan)
    app.memory = memory
    app.max_body = MAX_BODY_BYTES_WITH_IMAGES if core.takes_images else MAX_BODY_BYTES
    app.state.pool = pool
    app.state.leases = leases
    return app


def _settle_memory() -> None:
    gc.collect()
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    with suppress(AttributeError):  # only glibc has it
        libc = ctypes.CDLL(None)
        # Left to adapt, these grow with the largest request seen, and its memory is kept for good.
        libc.mallopt(_M_MMAP_THRESHOLD, 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**22)
        libc.malloc_trim(0)  # parsing a large tokenizer leaves 100 MB of freed heap
