"""OpenAI's routes: chat, completions and models."""

from functools import partial
from typing import Any

from starlette.routing import Route

from trunkline.gateway.api.base.exchange import Exchange, route
from trunkline.gateway.api.openai import chat, completions
from trunkline.gateway.core import Core


def routes(core: Core) -> list[Route]:
    return [
        route("/v1/chat/completions", partial(chat.serve, core)),
        route("/v1/completions", partial(completions.serve, core)),
        route("/v1/models", partial(_list_models, core), ["GET"]),
        route("/v1/models/{model:path}", partial(_get_model, core), ["GET"]),
    ]


async def _list_models(core: Core, exchange: Exchange) -> None:
    await exchange.reply({"object": "list", "data": await _cards(core)})


async def _get_model(core: Core, exchange: Exchange) -> None:
    cards, name = await _cards(core), exchange.scope["path_params"]["model"]
    # A folder's name loses those slashes in a URL.
    adapter = None if name == core.model_name.strip("/") else core.catalog.find(name)
    name = adapter.name if adapter else core.model_name
    await exchange.reply(next(card for card in cards if card["id"] == name))


async def _cards(core: Core) -> list[dict[str, Any]]:
    """The model's, and then its adapters'."""
    base = {
        "id": core.model_name,
        "object": "model",
        "created": core.started_at,
        "owned_by": "trunkline",
        "max_model_len": (await core.limits()).context_length,
    }
    if core.pooling:
        base["routes"] = core.pooling.routes
    adapters = [
        {"id": one.name, "created": int(since), "parent": core.model_name, "root": one.folder}
        for one, since in core.catalog.listed.values()
    ]
    return [base, *(base | adapter for adapter in adapters)]
