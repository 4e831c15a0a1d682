"""OpenAI's routes: chat, completions and models."""

from functools import partial
from typing import Any

from starlette.routing import Route

from gateway.api.exchange import Exchange, route
from gateway.api.openai import chat, completions
from gateway.core import Core


def routes(core: Core) -> list[Route]:
    return [
        route("/v1/chat/completions", partial(chat.serve, core)),
        route("/v1/completions", partial(completions.serve, core)),
        route("/v1/models", partial(_list_models, core), ["GET"]),
        route("/v1/models/{model:path}", partial(_get_model, core), ["GET"]),
    ]


async def _list_models(core: Core, exchange: Exchange) -> None:
    await exchange.reply({"object": "list", "data": [await _card(core)]})


async def _get_model(core: Core, exchange: Exchange) -> None:
    name = exchange.scope["path_params"]["model"]
    if name != core.model_name.strip("/"):  # a folder's name loses those slashes in a URL
        core.check_model(name)
    await exchange.reply(await _card(core))


async def _card(core: Core) -> dict[str, Any]:
    return {
        "id": core.model_name,
        "object": "model",
        "created": core.started_at,
        "owned_by": "trunkline",
        "max_model_len": (await core.limits()).context_length,
    }
