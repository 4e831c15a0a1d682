"""The routes under /v1/messages."""

from functools import partial

from starlette.routing import Route

from trunkline.gateway.api.base.errors import anthropic_error, renaming, required
from trunkline.gateway.api.base.exchange import Exchange, route
from trunkline.gateway.api.messages.reply import Reply
from trunkline.gateway.api.messages.request import FIELD_NAMES, read_request
from trunkline.gateway.core import Core

PATH = "/v1/messages"


def routes(core: Core) -> list[Route]:
    return [
        route(PATH, partial(_create, core), shape=anthropic_error),
        route(f"{PATH}/count_tokens", partial(_count_tokens, core), shape=anthropic_error),
    ]


async def _create(core: Core, exchange: Exchange) -> None:
    body, request = await exchange.read(read_request)
    required(body.max_tokens, "max_tokens")
    with renaming(FIELD_NAMES):
        generation = await core.start(request)
    reply = Reply(body, core.model_of(generation), generation.usage)
    if body.stream:
        await exchange.stream(generation, reply)
    else:
        with generation:
            events = await generation.rest()
        await exchange.reply(reply.whole(events))


async def _count_tokens(core: Core, exchange: Exchange) -> None:
    _, request = await exchange.read(read_request)
    with renaming(FIELD_NAMES):
        count = await core.count_tokens(request)
    await exchange.reply({"input_tokens": count})
