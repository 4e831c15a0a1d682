"""Takes a batch from wherever the store has it to its end: read, answer, write the files."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import Raw

from trunkline.gateway.api.batches.files import FileWriter, new_id
from trunkline.gateway.api.batches.reading import InputReader
from trunkline.gateway.api.batches.sender import Sender
from trunkline.gateway.api.batches.store import ENDED, BatchStore, set_status
from trunkline.gateway.errors import ApiError
from trunkline.gateway.store.leases import TRANSIENT
from trunkline.protocol.batches import (
    Batch,
    BatchError,
    BatchErrors,
    BatchUsage,
    Ending,
    Entry,
    Result,
    StoredBatch,
)
from trunkline.protocol.stored import Lease, TokenCounts
from trunkline.shared.batch_lines import Outcome, result_line

SAVE_INTERVAL = 0.5  # seconds
_CLAIMS = 256  # results are counted against the quota in steps of this part of it
_UNANSWERED = {
    "expired": "This request did not finish before the batch's completion window ended.",
    "cancelled": "This request did not finish before the batch was cancelled.",
    "failed": "This request did not finish before the batch failed.",
    "completed": "The store has lost this request's result.",
}


class _TakenOver(Exception):
    """Another gateway runs the batch now."""


class BatchRun:
    def __init__(
        self, store: BatchStore, lease: Lease, sender: Sender, reading: asyncio.Lock
    ) -> None:
        self._store = store
        self._lease = lease
        self._sender = sender
        self._reading = reading
        self._fresh = False  # whether this run is the one that read the input
        self._file_ids: tuple[str, ...] = ()  # under which this run writes

    async def run(self) -> None:
        try:
            await self._run()
        except asyncio.CancelledError:  # as when its gateway finds the lease taken
            with suppress(ApiError):
                await self._delete_superseded_files()
            raise

    async def _run(self) -> None:
        try:
            stored = await self._end(await self._update(lambda _: None))
        except _TakenOver:
            await self._delete_superseded_files()
        except ApiError as error:
            if error.code != "batch_not_found":
                raise
            await self._store.clean_up(0, 0)  # its gateway died while creating it
        else:
            await self._store.clean_up(stored.parts, stored.batch.request_counts.total)

    async def _end(self, stored: StoredBatch) -> StoredBatch:
        try:
            if stored.batch.status not in ENDED and not stored.parts:
                stored = await self._read(stored.batch)
            if stored.batch.status not in ENDED and not stored.ending:
                stored = await self._answer(stored)
            if stored.batch.status not in ENDED and stored.ending:
                stored = await self._write_files(stored, stored.ending)
        except ApiError as error:
            if error.status in TRANSIENT:
                raise
            errors = [_problem(error)]
            return await self._update(lambda stored: _fail(stored.batch, errors))
        return stored

    async def _read(self, batch: Batch) -> StoredBatch:
        if self._lease.failure:
            raise ApiError(self._lease.failure)
        reader = InputReader(self._store, batch, self._reading)
        errors = await reader.read()
        self._fresh = True

        def note(stored: StoredBatch) -> None:
            stored.parts = reader.parts
            if errors:
                _fail(stored.batch, errors)
                return
            stored.batch.request_counts.total = reader.lines
            if stored.batch.status == "validating":
                set_status(stored.batch, "in_progress")

        return await self._update(note)

    async def _answer(self, stored: StoredBatch) -> StoredBatch:
        """Run the lines that have no result, until none is left or the batch must stop."""
        ending: Ending = "expired"
        problem = BatchError("server_error", self._lease.failure) if self._lease.failure else None
        if problem is None and _may_run(stored.batch):
            tally = _Tally()
            sending = asyncio.create_task(self._send_all(stored, tally))
            try:
                problem = await self._watch(stored, sending, tally)
            finally:
                sending.cancel()
                await asyncio.gather(sending, return_exceptions=True)
            if not sending.cancelled():
                sending.result()
                ending = "completed"

        def stop(stored: StoredBatch) -> None:
            if stored.batch.status == "cancelling":
                stored.ending = "cancelled"
                return
            set_status(stored.batch, "finalizing")
            stored.ending = "failed" if problem else ending
            stored.batch.errors = BatchErrors([problem]) if problem else None

        return await self._update(stop)

    async def _watch(
        self, stored: StoredBatch, sending: asyncio.Task[None], tally: "_Tally"
    ) -> BatchError | None:
        """Store the progress while lines may run. Returns an error that stops them."""
        claimed = 0
        while _may_run(stored.batch):
            if (await asyncio.wait([sending], timeout=SAVE_INTERVAL))[0]:
                break
            try:
                stored = await self._update(lambda stored: tally.show(stored.batch))
                if tally.bytes > claimed:
                    await self._store.claim(stored.input_bytes + (size := tally.bytes))
                    claimed = size + self._store.files.quota // _CLAIMS
            except ApiError as error:
                if error.status not in TRANSIENT:
                    return _problem(error)
        return None

    async def _send_all(self, stored: StoredBatch, tally: "_Tally") -> None:
        try:
            async with asyncio.TaskGroup() as lines:
                async for index, entry, result in self._store.lines(
                    stored.parts, fresh=self._fresh
                ):
                    if result:
                        tally.add(result)
                    else:
                        release = await self._sender.admit(self._lease.tenant, entry)
                        task = lines.create_task(self._send(index, entry, tally))
                        task.add_done_callback(release)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _send(self, index: int, entry: Entry, tally: "_Tally") -> None:
        if entry.error:
            result = _result(entry, Outcome(None, entry.error))
        else:
            result = _result(entry, await self._sender.send(self._lease.tenant, entry))
        while True:  # rather than compute it again
            try:
                await self._store.add_result(index, result)
                self._lease.crashes = 0
                return tally.add(result)
            except ApiError as error:
                if error.status not in TRANSIENT:
                    raise
            await asyncio.sleep(SAVE_INTERVAL)

    async def _write_files(self, stored: StoredBatch, ending: Ending) -> StoredBatch:
        """Under ids of this attempt's own, so that an earlier one that wakes cannot touch them."""
        files, names = self._store.files, (new_id("file-"), new_id("file-"))
        writers = output, errors = FileWriter(files), FileWriter(files)
        for name in stored.file_ids:
            await files.delete(name)

        def begin(stored: StoredBatch) -> None:
            stored.file_ids = self._file_ids = names

        def end(stored: StoredBatch) -> None:
            tally.show(stored.batch, final=True)
            stored.batch.output_file_id = names[0] if output.size else None
            stored.batch.error_file_id = names[1] if errors.size else None
            set_status(stored.batch, ending)

        await self._update(begin)
        try:
            tally = await self._collect(stored.parts, ending, output, errors)
            for name, writer, kind in zip(names, writers, ("output", "error"), strict=True):
                if writer.size:
                    filename = f"{self._store.name}_{kind}.jsonl"
                    await writer.publish(name, filename, "batch_output", stored.output_seconds)
            return await self._update(end)
        except ApiError:
            for writer in writers:
                await writer.discard()
            raise

    async def _delete_superseded_files(self) -> None:
        """A later attempt deletes only those that were there when it began."""
        if self._file_ids and (await self._store.get()).attempt > self._lease.attempt:
            for name in self._file_ids:
                await self._store.files.delete(name)

    async def _collect(
        self, parts: int, ending: Ending, output: FileWriter, errors: FileWriter
    ) -> "_Tally":
        """Each line goes to one of the two, in the input's order."""
        tally, code = _Tally(), "server_error" if ending == "completed" else f"batch_{ending}"
        async for _, entry, found in self._store.lines(parts):
            unanswered = entry.error or (code, _UNANSWERED[ending])
            result = found or _result(entry, Outcome(None, unanswered))
            await (errors if result.usage is None else output).write(bytes(result.line) + b"\n")
            tally.add(result)
        return tally

    async def _update(self, change: Callable[[StoredBatch], None]) -> StoredBatch:
        """Every write shuts out the lease's earlier holders."""
        attempt = self._lease.attempt

        def if_current(stored: StoredBatch) -> bool:
            if stored.attempt > attempt:
                raise _TakenOver
            if going := stored.batch.status not in ENDED:
                stored.attempt = attempt
                change(stored)
            return going

        return await self._store.update(if_current)


class _Tally:
    def __init__(self) -> None:
        self.bytes = 0
        self._completed = self._failed = 0
        self._tokens = TokenCounts(0, 0, 0, 0)

    def add(self, result: Result) -> None:
        self.bytes += len(result.line)
        if (usage := result.usage) is None:
            self._failed += 1
            return
        self._completed += 1
        tokens = self._tokens
        tokens.input, tokens.cached = tokens.input + usage.input, tokens.cached + usage.cached
        tokens.output += usage.output
        tokens.reasoning += usage.reasoning

    def show(self, batch: Batch, *, final: bool = False) -> None:
        counts, tokens = batch.request_counts, self._tokens
        # After a takeover it counts from the first line again.
        if final or (self._completed >= counts.completed and self._failed >= counts.failed):
            counts.completed, counts.failed = self._completed, self._failed
            batch.usage = BatchUsage(
                tokens.input,
                {"cached_tokens": tokens.cached},
                tokens.output,
                {"reasoning_tokens": tokens.reasoning},
                tokens.input + tokens.output,
            )


def _may_run(batch: Batch) -> bool:
    return batch.status == "in_progress" and time.time() < batch.expires_at


def _problem(error: ApiError) -> BatchError:
    return BatchError(error.code or "server_error", error.message)


def _fail(batch: Batch, errors: list[BatchError]) -> None:
    batch.errors = BatchErrors(errors)
    set_status(batch, "failed")


def _result(entry: Entry, outcome: Outcome) -> Result:
    response = None if outcome.error else outcome.response
    usage = _tokens(response["body"].get("usage") or {}) if response else None
    return Result(Raw(result_line(entry, outcome)), usage)


def _tokens(usage: dict[str, Any]) -> TokenCounts:
    """From the usage of any dialect. Anthropic's leaves cached tokens out of the input."""
    given, written = ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
    apart = usage.get("cache_read_input_tokens") or 0
    return TokenCounts(
        usage.get(f"{given}_tokens", 0) + apart,
        (usage.get(f"{given}_tokens_details") or {}).get("cached_tokens", apart),
        usage.get(f"{written}_tokens", 0),
        (usage.get(f"{written}_tokens_details") or {}).get("reasoning_tokens", 0),
    )
