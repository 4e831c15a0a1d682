"""The routes under /v1/responses."""

import asyncio
from functools import partial
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.routing import Route

from trunkline.gateway.api.base.errors import renaming
from trunkline.gateway.api.base.exchange import Exchange, route
from trunkline.gateway.api.base.objects import list_page
from trunkline.gateway.api.responses.background import SAVE_INTERVAL, Background
from trunkline.gateway.api.responses.builder import ResponseBuilder
from trunkline.gateway.api.responses.items import describe
from trunkline.gateway.api.responses.request import FIELD_NAMES, ResponsesRequest
from trunkline.gateway.api.responses.shapes import response_object
from trunkline.gateway.api.responses.store import ResponseStore
from trunkline.gateway.api.responses.streamer import ResponseStreamer
from trunkline.gateway.core import Core
from trunkline.gateway.errors import ApiError
from trunkline.gateway.generation import Generation
from trunkline.gateway.store.leases import Leases
from trunkline.gateway.store.records import Records
from trunkline.gateway.tools.journal import Journal
from trunkline.gateway.tools.loop import ToolLoop
from trunkline.gateway.tools.servers import ToolServers
from trunkline.protocol.responses import Item
from trunkline.protocol.stored import Response


class Retrieval(Struct):
    stream: bool = False
    starting_after: int = -1


class Page(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def routes(core: Core, records: Records, leases: Leases, tools: ToolServers) -> list[Route]:
    api = _Api(core, records, leases, tools)
    return [
        route("/v1/responses", api.create),
        route("/v1/responses/input_tokens", api.count_tokens),
        route("/v1/responses/{id}", api.retrieve, ["GET"]),
        route("/v1/responses/{id}", api.delete, ["DELETE"]),
        route("/v1/responses/{id}/cancel", api.cancel),
        route("/v1/responses/{id}/input_items", api.input_items, ["GET"]),
    ]


class _Api:
    def __init__(self, core: Core, records: Records, leases: Leases, tools: ToolServers) -> None:
        self._core = core
        self._loop = ToolLoop(core, tools)
        self._read = partial(ResponsesRequest, has_server=tools.may_have, sees=core.takes_images)
        self._records = records
        self._background = Background(records, leases, self._loop, self._read)

    async def create(self, exchange: Exchange) -> None:
        store, asked = self._store(exchange), await exchange.read(self._read)
        body = asked.body
        items = await store.conversation(body.previous_response_id, asked.items, exchange.max_body)
        exchange.hold(len(msgspec.json.encode(items)))  # a short body may name a long history
        if asked.stored:
            await store.check()
        journal = Journal([]) if body.background else None
        with renaming(FIELD_NAMES):
            generation = await self._loop.start(asked.request(items), journal)
        exchange.repeatable = not asked.tools.servers  # a tool server's calls must not run twice
        echo = asked.echo(self._core.model_of(generation))
        builder = ResponseBuilder(echo, generation.usage, asked.tools.callees)
        if journal is not None:
            response = await self._background.start(asked, items, generation, builder, journal)
            await _show(exchange, store, response, Retrieval(bool(body.stream)))
        else:
            answer = _stream if body.stream else _reply
            await answer(exchange, generation, builder, store if asked.stored else None, items)

    async def count_tokens(self, exchange: Exchange) -> None:
        asked = await exchange.read(self._read)
        previous = asked.body.previous_response_id
        items = await self._store(exchange).conversation(previous, asked.items, exchange.max_body)
        with renaming(FIELD_NAMES):
            count = await self._loop.count_tokens(asked.request(items))
        await exchange.reply({"object": "response.input_tokens", "input_tokens": count})

    async def retrieve(self, exchange: Exchange) -> None:
        store, query = self._store(exchange), exchange.query(Retrieval)
        await _show(exchange, store, await store.get(exchange.id), query)

    async def delete(self, exchange: Exchange) -> None:
        await self._store(exchange).delete(exchange.id)
        await exchange.reply({"id": exchange.id, "object": "response.deleted", "deleted": True})

    async def cancel(self, exchange: Exchange) -> None:
        await exchange.reply(response_object(await self._store(exchange).cancel(exchange.id)))

    async def input_items(self, exchange: Exchange) -> None:
        query = exchange.query(Page)
        items = await self._store(exchange).input_items(exchange.id)
        if query.order == "desc":
            items.reverse()
        if query.after is not None:
            ids = [item.id for item in items]
            if query.after not in ids:
                raise ApiError("`after` is not the id of one of the input items.", param="after")
            items = items[ids.index(query.after) + 1 :]
        page = [describe(item) for item in items[: query.limit + 1]]
        await exchange.reply(list_page(page, query.limit))

    def _store(self, exchange: Exchange) -> ResponseStore:
        return ResponseStore(self._records, exchange.caller.tenant)


async def _reply(
    exchange: Exchange,
    generation: Generation,
    builder: ResponseBuilder,
    store: ResponseStore | None,
    items: list[Item],
) -> None:
    with generation:
        async for events in generation.in_batches(whole=True):
            builder.add(events)
    if store is not None:
        await store.add(builder.response, items)
    await exchange.reply(response_object(builder.response))


async def _stream(
    exchange: Exchange,
    generation: Generation,
    builder: ResponseBuilder,
    store: ResponseStore | None,
    items: list[Item],
) -> None:
    streamer, response = ResponseStreamer(), builder.response
    with generation:
        await exchange.open_stream()
        await exchange.write(streamer.events(response))
        try:
            async for events in generation.in_batches():
                builder.add(events)
                if not generation.done and (data := streamer.events(response)):
                    await exchange.write(data)
        except ApiError as error:
            builder.fail(error)
    # Stored before the last event, since a client may continue from it at once.
    if store is not None:
        try:
            await store.add(response, items)
        except ApiError as error:
            builder.fail(error)
    await exchange.write(streamer.events(response), last=True)


async def _show(
    exchange: Exchange, store: ResponseStore, response: Response, how: Retrieval
) -> None:
    """A stream of it follows the store, so that the client hears only what every gateway knows."""
    if not how.stream:
        await exchange.reply(response_object(response))
        return
    streamer = ResponseStreamer(how.starting_after)
    await exchange.open_stream()
    data = streamer.events(response)
    try:
        while response.status == "in_progress":
            await exchange.write(data)
            await asyncio.sleep(SAVE_INTERVAL / 2)
            response = await store.get(response.id)
            data = streamer.events(response)
    except ApiError as error:
        data = streamer.interrupt(error)
    await exchange.write(data, last=True)
