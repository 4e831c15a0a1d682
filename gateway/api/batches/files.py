"""One tenant's files. Each is a record, and chunks that are never all in memory."""

import re
import secrets
import time
from collections.abc import AsyncIterator
from typing import Literal

from trunkline.gateway.errors import ApiError
from trunkline.gateway.store.records import Kind, Records
from trunkline.protocol.batches import File, StoredFile

FILE = Kind("file", 1, StoredFile, pinned=True, listed=True)
CHUNK = Kind("file-chunk", 1, bytes, pinned=True)

MAX_FILES = 10_000
MAX_CLAIMS = 100  # uploads and batches under way
CHUNK_BYTES = 1 << 18
WRITING_SECONDS = 3600  # then what a writer has not published is dropped
_CHUNKS_OUTLIVE = 60  # seconds, so that they never expire before their file

_ID = re.compile(r"(file-|batch_)[0-9a-f]{32}")


def new_id(prefix: str) -> str:
    """Ids sort by age, so a page can follow one that has since been deleted."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


def is_id(name: str) -> bool:
    return bool(_ID.fullmatch(name))


def not_found(what: str, name: str, param: str | None = None) -> ApiError:
    return ApiError(
        f"The {what} {name[:100]!r} was not found. It was not made with this API key, or it has "
        "expired or been deleted.",
        status=404,
        param=param,
        code=f"{what}_not_found",
    )


class Files:
    def __init__(self, records: Records, tenant: str, quota: int) -> None:
        self.records = records
        self.tenant = tenant
        self.quota = quota  # bytes

    async def get(self, name: str, param: str | None = None) -> StoredFile:
        stored = await self.records.get(FILE, self.tenant, name) if is_id(name) else None
        if stored is None or stored.file is None:
            raise not_found("file", name, param)
        return stored

    async def listing(self) -> list[File]:
        """The oldest first."""
        return [stored.file for stored in await self._all() if stored.file]

    async def content(self, stored: StoredFile) -> AsyncIterator[bytes]:
        assert stored.file
        for index in range(stored.chunks):
            chunk = await self.records.get(CHUNK, self.tenant, f"{stored.content}-{index}")
            if chunk is None:
                raise not_found("file", stored.file.id)
            yield chunk

    async def delete(self, name: str) -> None:
        """A file, or a claim."""
        # The chunks go first: after a failure in between, deleting again finds the rest.
        if stored := await self.records.get(FILE, self.tenant, name):
            await self.delete_chunks(stored.content, stored.chunks)
            await self.records.delete(FILE, self.tenant, name)

    async def delete_chunks(self, content: str, count: int) -> None:
        for index in range(count):
            await self.records.delete(CHUNK, self.tenant, f"{content}-{index}")

    async def claim(self, name: str, size: int, seconds: float, *, new: bool = True) -> None:
        """Count `size` against the quota, even if that raises. The caller deletes the claim.

        It is stored before it is checked, so claims that race cannot both take the last room.
        """
        await self.records.put(FILE, self.tenant, name, StoredFile(size), seconds)
        everything = await self._all()
        if (used := sum(stored.size for stored in everything)) > self.quota:
            raise ApiError(
                f"This key's files and batches would take {used / 2**20:,.1f} MiB, and "
                f"--files-max-mb is {self.quota >> 20:,}. Delete some files.",
                code="files_quota_exceeded",
            )
        if new and len(everything) > MAX_FILES:
            message = f"A key may have at most {MAX_FILES:,} files. Delete some."
            raise ApiError(message, code="files_quota_exceeded")
        if new and sum(stored.file is None for stored in everything) > MAX_CLAIMS:
            message = f"A key may have at most {MAX_CLAIMS} uploads and batches under way."
            raise ApiError(message, status=429, code="too_many_batches")

    async def _all(self) -> list[StoredFile]:
        most = 2 * MAX_FILES  # a batch's own files are never refused
        return list((await self.records.scan(FILE, self.tenant, most)).values())


class FileWriter:
    def __init__(self, files: Files) -> None:
        self.size = 0
        self._files = files
        self._content = secrets.token_hex(16)
        self._chunks = 0
        self._buffer = bytearray()

    async def write(self, data: bytes) -> None:
        self.size += len(data)
        self._buffer += data
        while len(self._buffer) >= CHUNK_BYTES:
            await self._flush()

    async def publish(
        self, name: str, filename: str, purpose: Literal["batch", "batch_output"], seconds: float
    ) -> File:
        """It takes the place of any claim of that name."""
        records, tenant = self._files.records, self._files.tenant
        if self._buffer:
            await self._flush()
        now, lasting = time.time(), seconds + _CHUNKS_OUTLIVE
        for index in range(self._chunks):
            if not await records.keep(CHUNK, tenant, f"{self._content}-{index}", lasting):
                message = f"Writing the file took over {WRITING_SECONDS:,} seconds; try again."
                raise ApiError(message, status=503)
        file = File(name, self.size, int(now), int(now + seconds), filename, purpose)
        stored = StoredFile(self.size, file, self._content, self._chunks)
        self._chunks = 0  # no longer ours to discard, since the write may succeed unseen
        await records.put(FILE, tenant, name, stored, seconds)
        return file

    async def discard(self) -> None:
        """Delete what has not been published."""
        await self._files.delete_chunks(self._content, self._chunks)

    async def _flush(self) -> None:
        name, chunk = f"{self._content}-{self._chunks}", bytes(self._buffer[:CHUNK_BYTES])
        self._chunks += 1
        del self._buffer[:CHUNK_BYTES]
        await self._files.records.put(CHUNK, self._files.tenant, name, chunk, WRITING_SECONDS)
