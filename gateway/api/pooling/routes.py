"""The pooling routes, and which models can answer each."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.routing import Route

from trunkline.gateway.api.base.exchange import Exchange, route
from trunkline.gateway.api.pooling import scores, vectors
from trunkline.gateway.errors import ApiError
from trunkline.gateway.pooling.core import PoolingCore
from trunkline.shared.pooling import PoolingConfig

_Handler = Callable[[PoolingCore, Exchange], Awaitable[None]]
_HANDLERS: dict[str, _Handler] = {
    "/v1/embeddings": vectors.embeddings,
    "/pooling": vectors.pooling,
    "/v1/pooling": vectors.pooling,
    "/encode": vectors.encode,
    "/classify": vectors.classify,
    "/v1/classify": vectors.classify,
    "/score": scores.score,
    "/v1/score": scores.score,
    "/rerank": scores.rerank,
    "/v1/rerank": scores.rerank,
    "/v2/rerank": scores.rerank,
}


def routes(core: PoolingCore | None) -> list[Route]:
    """Those that the model can answer. `core` is None if it generates."""
    if core is None:
        return []
    able = (path for path in _HANDLERS if _answers(core.config, path))
    return [route(path, partial(_HANDLERS[path], core)) for path in able]


def refusals(config: PoolingConfig | None) -> list[Route]:
    unable = (path for path in _HANDLERS if not (config and _answers(config, path)))
    return [route(path, partial(_refuse, config, path)) for path in unable]


def _answers(config: PoolingConfig, path: str) -> bool:
    return any(path.endswith(each.removeprefix("/v1")) for each in config.routes)


async def _refuse(config: PoolingConfig | None, path: str, _: Exchange) -> None:
    if config:
        message = f"This model cannot answer {path}. {config.offer}"
    else:
        message = (
            f"This model generates text, and cannot answer {path}. To embed with it, start the "
            "server with --is-embedding, and to rerank, with --task score."
        )
    raise ApiError(message, code="unsupported_task")
