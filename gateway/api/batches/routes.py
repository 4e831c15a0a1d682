"""The routes under /v1/files and /v1/batches."""

import asyncio
import re
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec import to_builtins
from starlette.routing import Route

from trunkline.gateway.api.base.body import convert
from trunkline.gateway.api.base.exchange import Exchange, route
from trunkline.gateway.api.base.objects import check_metadata, list_page
from trunkline.gateway.api.batches.files import CHUNK_BYTES, Files, is_id, new_id
from trunkline.gateway.api.batches.run import BatchRun
from trunkline.gateway.api.batches.sender import Sender
from trunkline.gateway.api.batches.store import BATCH, MAX_WINDOW_SECONDS, BatchStore
from trunkline.gateway.api.batches.upload import kept_seconds, upload
from trunkline.gateway.errors import ApiError
from trunkline.gateway.store.leases import Leases
from trunkline.gateway.store.records import Records
from trunkline.protocol.batches import (
    Batch,
    BatchBody,
    BatchPage,
    FileDeleted,
    FilePage,
    StoredBatch,
)
from trunkline.protocol.stored import Lease
from trunkline.shared.batch_lines import route_of
from trunkline.shared.settings.store import StoreSettings

_LEASE_KIND = "batch"
_WINDOW = re.compile(r"([0-9]{1,7}) ?([smhd])")
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class Batches:
    def __init__(
        self,
        settings: StoreSettings,
        records: Records,
        leases: Leases,
        model: str,
        answering: Sequence[Route],
    ) -> None:
        """Lines go to those of the `answering` routes that a batch may use."""
        self._quota = settings.files_max_mb << 20
        self._records = records
        self._leases = leases
        self._model = model
        self._sender = Sender(answering, settings.batch_concurrency)
        self._reading = asyncio.Lock()
        leases.register(_LEASE_KIND, self._run, lengthy=True)

    def routes(self) -> list[Route]:
        return [
            route("/v1/files", self._upload, streams_body=True),
            route("/v1/files", self._list_files, ["GET"]),
            route("/v1/files/{id}", self._get_file, ["GET"]),
            route("/v1/files/{id}", self._delete_file, ["DELETE"]),
            route("/v1/files/{id}/content", self._download, ["GET"]),
            route("/v1/batches", self._create),
            route("/v1/batches", self._list, ["GET"]),
            route("/v1/batches/{id}", self._get, ["GET"]),
            route("/v1/batches/{id}/cancel", self._cancel),
        ]

    async def _upload(self, exchange: Exchange) -> None:
        await exchange.reply(to_builtins(await upload(self._files(exchange), exchange)))

    async def _list_files(self, exchange: Exchange) -> None:
        query = exchange.query(FilePage)
        after, files = _cursor(query.after), await self._files(exchange).listing()
        if query.order == "desc":
            files = [file for file in reversed(files) if not after or file.id < after]
        else:
            files = [file for file in files if file.id > after]
        files = [file for file in files if query.purpose in (None, file.purpose)]
        await exchange.reply(list_page(to_builtins(files[: query.limit + 1]), query.limit))

    async def _get_file(self, exchange: Exchange) -> None:
        await exchange.reply(to_builtins((await self._files(exchange).get(exchange.id)).file))

    async def _delete_file(self, exchange: Exchange) -> None:
        files = self._files(exchange)
        await files.get(exchange.id)
        await asyncio.shield(files.delete(exchange.id))  # or a client could leave half a file
        await exchange.reply(to_builtins(FileDeleted(exchange.id)))

    async def _download(self, exchange: Exchange) -> None:
        files = self._files(exchange)
        stored = await files.get(exchange.id)
        exchange.hold(min(stored.size, 2 * CHUNK_BYTES))
        await exchange.download(stored.size, files.content(stored))

    async def _create(self, exchange: Exchange) -> None:
        body, files = convert(await exchange.json(), BatchBody), self._files(exchange)
        check_metadata(body.metadata or {})
        endpoint = self._endpoint(body.endpoint)
        window = (body.completion_window or "24h").strip().lower()
        seconds = _seconds(window)
        source = await files.get(body.input_file_id.strip(), "input_file_id")
        if not source.file or source.file.purpose != "batch":
            message = "`input_file_id` names a batch's output, not a file of requests."
            raise ApiError(message, param="input_file_id")
        name, now = new_id("batch_"), int(time.time())
        batch = Batch(
            id=name,
            endpoint=endpoint,
            model=self._model,
            input_file_id=source.file.id,
            completion_window=window,
            created_at=now,
            expires_at=now + seconds,
            metadata=body.metadata,
        )
        kept = kept_seconds(body.output_expires_after, self._records.retention)
        store = BatchStore(files, name)
        lease = await self._leases.create(_LEASE_KIND, files.tenant, name)
        try:
            await store.claim(source.size, new=True)
        except ApiError:
            with suppress(ApiError):  # then the lease's next holder does it
                await files.delete(name)
                await self._leases.end(lease)
            raise
        exchange.repeatable = False  # a write that seems to fail may have made a batch
        await store.add(StoredBatch(batch, source.size, kept))
        self._leases.hold(lease)
        await exchange.reply(to_builtins(batch))

    async def _list(self, exchange: Exchange) -> None:
        query, tenant = exchange.query(BatchPage), exchange.caller.tenant
        after, limit = _cursor(query.after), query.limit
        found = await self._records.scan(BATCH, tenant, limit + 1, after, descending=True)
        await exchange.reply(list_page([to_builtins(one.batch) for one in found.values()], limit))

    async def _get(self, exchange: Exchange) -> None:
        stored = await BatchStore(self._files(exchange), exchange.id).get()
        await exchange.reply(to_builtins(stored.batch))

    async def _cancel(self, exchange: Exchange) -> None:
        batch = await BatchStore(self._files(exchange), exchange.id).cancel()
        await exchange.reply(to_builtins(batch))

    async def _run(self, lease: Lease) -> None:
        store = BatchStore(Files(self._records, lease.tenant, self._quota), lease.name)
        await BatchRun(store, lease, self._sender, self._reading).run()

    def _files(self, exchange: Exchange) -> Files:
        return Files(self._records, exchange.caller.tenant, self._quota)

    def _endpoint(self, given: str) -> str:
        if (found := route_of(given)) not in self._sender.routes:
            known = ", ".join(f"/v1{path}" for path in self._sender.routes)
            raise ApiError(f"`endpoint` must be one of {known}.", param="endpoint")
        return f"/v1{found}"


def _seconds(window: str) -> int:
    match = _WINDOW.fullmatch(window)
    if not match or not 0 < (seconds := int(match[1]) * _UNITS[match[2]]) <= MAX_WINDOW_SECONDS:
        message = "`completion_window` must be a time of up to 7d, such as 24h or 90m."
        raise ApiError(message, param="completion_window")
    return seconds


def _cursor(after: str) -> str:
    if after and not is_id(after):
        raise ApiError("`after` must be an id from the page before.", param="after")
    return after
