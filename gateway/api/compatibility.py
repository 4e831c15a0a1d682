"""Small routes that tools written for SGLang and vLLM expect."""

from functools import partial

from starlette.routing import Route

from trunkline.gateway.api.base.exchange import Exchange, route
from trunkline.gateway.api.native import tokens
from trunkline.gateway.api.native.routes import flush_cache
from trunkline.gateway.api.openai import chat
from trunkline.gateway.core import Core
from trunkline.shared.metrics import HELD, GatewayMetrics
from trunkline.shared.version import release


def routes(core: Core, metrics: GatewayMetrics) -> list[Route]:
    return [
        route("/invocations", partial(chat.serve, core)),
        route("/v1/tokenize", partial(tokens.tokenize, core)),
        route("/v1/detokenize", partial(tokens.detokenize, core)),
        route("/reset_prefix_cache", partial(flush_cache, core)),
        route("/load", partial(_load, core, metrics), ["GET"]),
        route("/version", _version, ["GET"]),
    ]


async def _load(core: Core, metrics: GatewayMetrics, exchange: Exchange) -> None:
    """All that the workers have, and what waits for one in this host's gateways."""
    at_workers = sum(worker.load.running + worker.load.waiting for worker in core.pool.workers())
    values, _ = metrics.totals()
    status = {"status": halted} if (halted := core.pool.halted) else {}
    await exchange.reply({"server_load": at_workers + int(values[HELD]), **status})


async def _version(exchange: Exchange) -> None:
    await exchange.reply({"version": release()})
