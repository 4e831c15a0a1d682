"""One rank of a prefill worker, as its receivers see it. It runs on the transfer thread."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
import zmq
import zmq.asyncio

from trunkline.shared.transport import frames
from trunkline.workers.features.kv_transfer.messages import (
    Acquire,
    Acquired,
    Call,
    Denied,
    Granted,
    Hello,
    Read,
    Release,
    Reply,
    Terms,
    Welcome,
    decode_call,
)
from trunkline.workers.features.kv_transfer.thread import Task
from trunkline.workers.features.kv_transfer.transport import Source, TransferError
from trunkline.workers.scheduler.plan import Ints

_NO_CHUNK = memoryview(b"")

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Lease:
    pages: Ints
    returned: asyncio.Event = field(default_factory=asyncio.Event)
    chunks: dict[int, tuple[str, int]] = field(default_factory=dict)  # start: transport, slot


class KVSender:
    def __init__(self, terms: Terms, sources: Mapping[str, Source], timeout: float) -> None:
        # Rank 0's step loop answers it with `grant` on every rank. Called on the transfer thread.
        self.on_acquire: Callable[[Acquire], None] = lambda _: None
        self._terms = terms
        self._sources = sources
        self._timeout = timeout
        self._leases: dict[bytes, _Lease] = {}
        self._opened = asyncio.Condition()
        self._free: dict[str, asyncio.LifoQueue[int]] = {}
        for name, source in sources.items():
            self._free[name] = asyncio.LifoQueue()
            for slot in range(source.slots):
                self._free[name].put_nowait(slot)

    async def serve(self, socket: zmq.asyncio.Socket) -> None:
        """Until cancelled. Closes the socket."""
        with socket:
            async with asyncio.TaskGroup() as answers:
                while True:
                    route, data, *_ = await socket.recv_multipart()
                    answers.create_task(self._answer(socket, route, data))

    async def grant(self, task: Task) -> int:
        """Let the pages be read until they are returned, or the time is up."""
        lease = self._leases[task.lease] = _Lease(task.pages)
        async with self._opened:
            self._opened.notify_all()
        try:
            await asyncio.wait_for(lease.returned.wait(), self._timeout)
        except TimeoutError:
            log.warning("A decode worker has not returned %d pages in time", len(lease.pages))
        del self._leases[task.lease]
        for start in list(lease.chunks):
            self._reclaim(lease, start)
        return 0

    async def _answer(self, socket: zmq.asyncio.Socket, route: bytes, data: bytes) -> None:
        number, chunk = -1, _NO_CHUNK
        reply: Reply | None
        try:
            number, call = decode_call(data)
            if isinstance(call, Read):
                reply, chunk = Granted(), await self._read(call)
            else:
                reply = await self._reply(call)
        except (msgspec.DecodeError, RecursionError, TransferError) as error:
            reply = Denied(str(error))
        if reply is not None:
            with suppress(zmq.ZMQError):  # its leases run out
                header = frames.encode((number, reply))
                await socket.send_multipart([route, header, chunk], frames.NOW, copy=False)

    async def _reply(self, call: Call) -> Reply | None:
        if isinstance(call, Hello):
            if mismatch := self._terms.mismatch(call.terms):
                return Denied(mismatch)
            return Welcome({name: source.offer for name, source in self._sources.items()})
        if isinstance(call, Acquire):
            self.on_acquire(call)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._timeout), self._opened:
                    await self._opened.wait_for(lambda: call.lease in self._leases)
            return Acquired(len(self._lease(call.lease).pages))
        if isinstance(call, Release):
            self._lease(call.lease).returned.set()
            return Granted()
        if (lease := self._leases.get(call.lease)) and call.start in lease.chunks:
            self._reclaim(lease, call.start)
        return None

    async def _read(self, read: Read) -> memoryview:
        if (source := self._sources.get(read.transport)) is None:
            raise TransferError("it has no such transport")
        free = self._free[read.transport]
        slot = await free.get()
        try:
            lease = self._lease(read.lease)
            most = min(source.offer.chunk_pages, len(lease.pages) - read.start)
            if read.start < 0 or not 0 < read.count <= most or read.start in lease.chunks:
                raise TransferError("that is not a part of the lease")
        except TransferError:
            free.put_nowait(slot)
            raise
        lease.chunks[read.start] = read.transport, slot
        return await source.pack(lease.pages[read.start :][: read.count], slot)

    def _lease(self, name: bytes) -> _Lease:
        if (lease := self._leases.get(name)) is None:
            raise TransferError("the lease has run out (--disaggregation-timeout)")
        return lease

    def _reclaim(self, lease: _Lease, start: int) -> None:
        transport, slot = lease.chunks.pop(start)
        self._free[transport].put_nowait(slot)
