"""Runs responses that no connection waits for, and carries on those of a gateway that is gone.

The gateway that runs one rewrites its record at intervals, with the tokens behind its output. That
one write shows its progress to the other gateways, and finds out that it has been cancelled or
deleted. Clients hear only what is in the record, so whoever replays those tokens changes nothing
that a client has heard.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from trunkline.gateway.api.base.errors import renaming
from trunkline.gateway.api.responses.builder import ResponseBuilder, failed
from trunkline.gateway.api.responses.request import FIELD_NAMES, ResponsesRequest
from trunkline.gateway.api.responses.store import ResponseStore
from trunkline.gateway.errors import ApiError
from trunkline.gateway.generation import Generation
from trunkline.gateway.request import Caller
from trunkline.gateway.store.leases import ABANDONED_SECONDS, TRANSIENT, Leases
from trunkline.gateway.store.records import Kind, Records
from trunkline.gateway.tools.journal import Journal
from trunkline.gateway.tools.loop import ToolLoop
from trunkline.protocol.responses import Item
from trunkline.protocol.stored import BackgroundRequest, Lease, Response

REQUEST = Kind("response-request", 1, BackgroundRequest, pinned=True)
SAVE_INTERVAL = 0.5  # seconds
_LEASE_KIND = "response"


class Background:
    def __init__(
        self,
        records: Records,
        leases: Leases,
        loop: ToolLoop,
        read: Callable[[dict[str, Any], Caller], ResponsesRequest],
    ) -> None:
        self._records = records
        self._leases = leases
        self._loop = loop
        self._read = read
        leases.register(_LEASE_KIND, self._resume)

    async def start(
        self,
        asked: ResponsesRequest,
        items: list[Item],
        generation: Generation,
        builder: ResponseBuilder,
        journal: Journal,
    ) -> Response:
        """Returns the response as any gateway can now find it. Closes the generation in the end."""
        response, caller = builder.response, generation.request.caller
        store = ResponseStore(self._records, caller.tenant)
        # The store has the input already, with its history.
        fields = asked.fields | {"input": "", "previous_response_id": None}
        kept = BackgroundRequest(fields, caller.request_id, time.time(), generation.request.adapter)
        response.alive_until = time.time() + ABANDONED_SECONDS
        try:
            lease = await self._leases.create(_LEASE_KIND, caller.tenant, response.id)
            await self._records.put(REQUEST, caller.tenant, response.id, kept)
            await store.add(response, items)
        except BaseException:
            generation.close()
            raise

        async def run(lease: Lease) -> None:
            await _run(lease, store, generation, builder, journal)
            await self._finish(lease)

        self._leases.hold(lease, run).add_done_callback(lambda _: generation.close())
        return replace(response, blocks=[])  # the builder will run ahead of the store

    async def _resume(self, lease: Lease) -> None:
        store = ResponseStore(self._records, lease.tenant)
        saved = await store.take_over(lease.name, lease.attempt)
        if saved is not None:
            try:
                await self._carry_on(lease, store, saved)
            except ApiError as error:
                if error.status in TRANSIENT:
                    raise
                message = f"Its gateway is gone, and no other could carry it on: {error.message}"
                await store.advance(failed(saved, ApiError(message, status=500)))
        await self._finish(lease)

    async def _carry_on(self, lease: Lease, store: ResponseStore, saved: Response) -> None:
        kept = await self._records.get(REQUEST, lease.tenant, lease.name)
        if lease.failure or kept is None:
            raise ApiError(lease.failure or "The store has lost its request.")
        items = await store.input_items(lease.name)
        caller = Caller(kept.request_id, lease.tenant)
        asked = await asyncio.to_thread(self._read, kept.fields, caller)
        request = replace(
            asked.request(items),
            model=None,  # a name may have come to mean something else
            lora_path=None,
            adapter=kept.adapter,
            age=time.time() - kept.arrived_at,
        )
        journal = Journal(saved.turns)
        with renaming(FIELD_NAMES):
            generation = await self._loop.start(request, journal)
        with generation:
            builder = ResponseBuilder(saved.echo, generation.usage, asked.tools.callees)
            builder.add(generation.take())
            builder.continue_from(saved)
            await _run(lease, store, generation, builder, journal)

    async def _finish(self, lease: Lease) -> None:
        if await self._leases.confirm(lease):  # or its next holder needs the request
            await self._records.delete(REQUEST, lease.tenant, lease.name)


async def _run(
    lease: Lease,
    store: ResponseStore,
    generation: Generation,
    builder: ResponseBuilder,
    journal: Journal,
) -> None:
    """Until the response has ended in the store, or is another gateway's."""
    response, unsaved = builder.response, True
    with generation:
        while True:
            changed = await _gather(generation, builder)
            unsaved |= changed
            running = response.status == "in_progress"
            response.turns = journal.snapshot() if running else []
            try:
                if unsaved:
                    response.alive_until = time.time() + ABANDONED_SECONDS
                    stored = await store.advance(response)
                else:
                    stored = await store.get(response.id)
            except ApiError as error:
                if error.status not in TRANSIENT:
                    return  # deleted
                if not running:
                    await asyncio.sleep(SAVE_INTERVAL)
                continue
            if not stored or stored.status != "in_progress" or stored.attempt > response.attempt:
                return
            if changed:
                lease.crashes = 0
            unsaved = False
            journal.stored(response.turns)


async def _gather(generation: Generation, builder: ResponseBuilder) -> bool:
    """Add events to the builder until it is time to save it. Returns whether it has changed.

    None is left untaken, so the builder and the journal describe the same moment.
    """
    if builder.response.status != "in_progress":
        return False
    changed = False
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(SAVE_INTERVAL):
                async for events in generation:
                    builder.add(events)
                    changed = True
    except ApiError as error:
        builder.fail(error)
        return True
    builder.add(last := generation.take())
    return changed or bool(last)
