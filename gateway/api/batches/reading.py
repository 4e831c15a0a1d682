"""Reads a batch's input file into parts of its own, so that the file may then be deleted."""

import asyncio
from collections.abc import AsyncIterator

from msgspec.structs import replace

from trunkline.gateway.api.base.body import MAX_BODY_BYTES, MAX_KEYS, parse_json
from trunkline.gateway.api.batches.store import BatchStore
from trunkline.gateway.errors import ApiError
from trunkline.protocol.batches import Batch, BatchError, Entry
from trunkline.shared.batch_lines import BadFile, BadLine, LineReader

MAX_LINES = 50_000
_MAX_ERRORS = 100  # reported for a file without one good line


class InputReader:
    def __init__(self, store: BatchStore, batch: Batch, turn: asyncio.Lock) -> None:
        """`turn` keeps a gateway's batches to one thread among them."""
        self.parts = 0
        self.lines = 0
        self._store = store
        self._batch = batch
        self._turn = turn

    async def read(self) -> list[BatchError]:
        """Returns why the batch cannot run, if so. A bad line among good ones is no such reason."""
        errors, usable = [], False
        try:
            async for entries in self._entries():
                if self.lines + len(entries) > MAX_LINES:
                    raise BadFile("too_many_requests", f"has more than {MAX_LINES:,} requests")
                await self._store.add_part(self.parts, entries)
                self.parts, self.lines = self.parts + 1, self.lines + len(entries)
                usable = usable or any(not entry.error for entry in entries)
                errors += [BatchError(*one.error, one.line) for one in entries if one.error]
                del errors[_MAX_ERRORS:]
        except BadFile as bad:
            return [BatchError(bad.code, f"The input file {bad}.", param="input_file_id")]
        except ApiError as error:
            if error.code != "file_not_found":
                raise
            message = "The input file expired or was deleted before the batch had read it."
            return [BatchError(error.code, message, param="input_file_id")]
        return [] if usable else errors

    async def _entries(self) -> AsyncIterator[list[Entry]]:
        files, reader = self._store.files, LineReader(MAX_BODY_BYTES, _check_size)
        stored, taken = await files.get(self._batch.input_file_id), 0
        async for chunk in files.content(stored):
            taken += len(chunk)
            async with self._turn:
                entries = await asyncio.to_thread(reader.feed, chunk, last=taken == stored.size)
            if entries:
                yield list(map(self._for_endpoint, entries))

    def _for_endpoint(self, entry: Entry) -> Entry:
        endpoint = self._batch.endpoint
        if entry.error or f"/v1{entry.route}" == endpoint:
            return entry
        message = f"Line {entry.line}: `url` must be the batch's endpoint, {endpoint}."
        return replace(entry, body=b"", error=("mismatched_endpoint", message))


def _check_size(line: str) -> None:
    """A line costs no more to parse than a request's body may."""
    if len(line) > MAX_KEYS:
        data = line.encode(errors="surrogateescape")
        if len(data) > MAX_BODY_BYTES:
            raise BadLine("request_too_large", f"it is over {MAX_BODY_BYTES >> 20} MiB")
        try:
            parse_json(data)
        except ApiError as error:
            if error.status == 413:
                raise BadLine("request_too_large", error.message.rstrip(".")) from None
