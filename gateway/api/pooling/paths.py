"""Which of the pooling routes a model can answer, and the 400 for the others."""

from functools import partial

from starlette.routing import Route

from trunkline.gateway.api.base.exchange import Exchange, route
from trunkline.gateway.errors import ApiError
from trunkline.shared.pooling import PoolingConfig

# Each route, with its other spellings.
PATHS = {
    "/v1/embeddings": ("/v1/embeddings",),
    "/v1/rerank": ("/v1/rerank", "/v2/rerank", "/rerank"),
    "/score": ("/score", "/v1/score"),
    "/classify": ("/classify", "/v1/classify"),
    "/pooling": ("/pooling", "/v1/pooling"),
    "/encode": ("/encode",),
}


def refusals(config: PoolingConfig | None) -> list[Route]:
    """`config` is None for a model that generates."""
    able = config.routes if config else ()
    unable = (path for name, paths in PATHS.items() if name not in able for path in paths)
    return [route(path, partial(_refuse, config, path)) for path in unable]


async def _refuse(config: PoolingConfig | None, path: str, _: Exchange) -> None:
    if config:
        message = f"This model cannot answer {path}. {config.offer}"
    else:
        message = (
            f"This model generates text, and cannot answer {path}. To embed with it, start the "
            "server with --is-embedding, and to rerank, with --task score."
        )
    raise ApiError(message, code="unsupported_task")
