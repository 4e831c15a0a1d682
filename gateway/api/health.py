"""The routes that probes call. They need no key, so they reveal nothing and cost little."""

import asyncio
from collections.abc import Awaitable, Callable

from starlette.routing import Route

from trunkline.gateway.api.base.exchange import Exchange, route
from trunkline.gateway.api.base.fold import fold
from trunkline.gateway.core import Core
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Caller, Options, Request

_GENERATE_SECONDS = 20
_Pool = Callable[[Request], Awaitable[None]]  # pools a request's prompts, in place of generating


def routes(core: Core, pooling: _Pool | None) -> list[Route]:
    health = _Health(core, pooling)
    return [
        route("/health", health.stepping, ["GET"]),
        route("/ready", health.stepping, ["GET"]),
        route("/readiness", health.stepping, ["GET"]),
        route("/ping", health.stepping, ["GET", "POST"]),
        route("/health_generate", health.generating, ["GET"]),
        route("/liveness", _alive, ["GET"]),
    ]


async def _alive(exchange: Exchange) -> None:
    """Says nothing of workers, since restarting a gateway brings none back."""
    await exchange.reply({"status": "ok"})


class _Health:
    def __init__(self, core: Core, pooling: _Pool | None) -> None:
        self._core = core
        self._pooling = pooling
        self._probe: asyncio.Task[str | None] | None = None

    async def stepping(self, exchange: Exchange) -> None:
        """A paused pool takes requests, and its trainer must still reach it."""
        self._check_pool()
        await exchange.reply({"status": self._core.pool.halted or "ok"})

    async def generating(self, exchange: Exchange) -> None:
        """Callers share one generation, so that a flood of probes is one request to the workers."""
        self._check_pool()
        if halted := self._core.pool.halted:
            raise ApiError(f"The workers are {halted}.", status=503, code=halted)
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._try_one_token())
        if problem := await asyncio.shield(self._probe):
            work = "No text could be pooled" if self._pooling else "No token could be generated"
            raise ApiError(f"{work}: {problem}", status=503)
        await exchange.reply({"status": "ok"})

    def _check_pool(self) -> None:
        if not self._core.pool.healthy:
            raise ApiError("No worker is taking steps.", status=503, code="no_worker")

    async def _try_one_token(self) -> str | None:
        options = Options(max_tokens=1, temperature=0, seed=0)  # it draws nothing from --seed
        request = Request(
            ([0],),
            Caller("health", probe=True),
            options,
            priority=-(2**31),
            timeout=_GENERATE_SECONDS,
        )
        try:
            if self._pooling:
                await self._pooling(request)
            else:
                await fold(await self._core.start(request))
        except ApiError as error:
            return None if error.status == 429 else error.message  # a full queue is not a fault
        return None
