"""The routes that a pooling model answers."""

from functools import partial

from starlette.routing import Route

from trunkline.gateway.api.base.exchange import route
from trunkline.gateway.api.pooling import scores, vectors
from trunkline.gateway.api.pooling.paths import PATHS
from trunkline.gateway.pooling.core import PoolingCore

_HANDLERS = {
    "/v1/embeddings": vectors.embeddings,
    "/v1/rerank": scores.rerank,
    "/score": scores.score,
    "/classify": vectors.classify,
    "/pooling": vectors.pooling,
    "/encode": vectors.encode,
}


def routes(core: PoolingCore) -> list[Route]:
    handlers = {name: partial(_HANDLERS[name], core) for name in core.config.routes}
    return [route(path, handler) for name, handler in handlers.items() for path in PATHS[name]]
