"""One rank of a decode worker, copying pages from senders. It runs on the transfer thread."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import zmq.asyncio

from trunkline.shared.transport.addresses import Address, parse_address
from trunkline.shared.transport.keys import PeerKeys
from trunkline.workers.features.kv_transfer.connection import Connection
from trunkline.workers.features.kv_transfer.messages import (
    Acquire,
    Acquired,
    Granted,
    Hello,
    Read,
    Release,
    Taken,
    Terms,
    Welcome,
)
from trunkline.workers.features.kv_transfer.thread import Task
from trunkline.workers.features.kv_transfer.transport import Sink, TransferError, Transport

HANDSHAKE_SHARE = 0.25  # of the timeout: it needs no step of the sender, only its thread

log = logging.getLogger(__name__)


class Failure(IntEnum):
    """The outcome of a task, in place of the number of pages that came."""

    HANDSHAKE_LATE = -4
    TRANSFER_LATE = -3
    HANDSHAKE = -2
    TRANSFER = -1


@dataclass(frozen=True)
class _Session:
    connection: Connection
    transport: str
    sink: Sink
    chunk_pages: int
    reads: asyncio.Semaphore


class KVReceiver:
    def __init__(
        self,
        context: zmq.asyncio.Context,
        keys: PeerKeys,
        terms: Terms,
        transports: Sequence[Transport],  # the best first
        timeout: float,
    ) -> None:
        self._context = context
        self._keys = keys
        self._terms = terms
        self._transports = transports
        self._timeout = timeout
        self._sessions: dict[str, asyncio.Task[_Session]] = {}
        self._last_complaint = ""

    async def fetch(self, task: Task) -> int:
        """Fill the task's leading pages. Returns how many, or why none."""
        url = task.senders[self._terms.rank % len(task.senders)]  # a handshake compares sizes
        deadline = asyncio.get_running_loop().time() + self._timeout
        try:
            session = await self._session(url)
        except TimeoutError:
            cause = "it does not answer; a firewall must pass --disaggregation-bootstrap-port"
            return self._fail(Failure.HANDSHAKE_LATE, f"The handshake with {url} failed: {cause}")
        except TransferError as error:
            return self._fail(Failure.HANDSHAKE, f"The handshake with {url} failed: {error}")
        try:
            async with asyncio.timeout_at(deadline):
                pages = await self._transfer(session, task)
        except TimeoutError:
            cause = f"it took more than {self._timeout:g} s (--disaggregation-timeout)"
            session.connection.close(cause)
            return self._fail(Failure.TRANSFER_LATE, f"A transfer from {url} failed: {cause}")
        except TransferError as error:
            session.connection.tell(Release(task.lease))
            return self._fail(Failure.TRANSFER, f"A transfer from {url} failed: {error}")
        self._last_complaint = ""
        return pages

    async def _transfer(self, session: _Session, task: Task) -> int:
        connection, lease = session.connection, task.lease
        acquired, _ = await connection.call(Acquire.of(lease, task.names), Acquired)
        pages = task.pages[: max(acquired.pages, 0)]

        async def read(start: int) -> None:
            part = pages[start : start + session.chunk_pages]
            call = Read(lease, session.transport, start, len(part))
            async with session.reads:
                _, chunk = await connection.call(call, Granted)
                if connection.broken:  # and the sink closed, since the reply came
                    raise TransferError(connection.broken)
                await session.sink.unpack(chunk, part)
                connection.tell(Taken(lease, start))

        try:
            async with asyncio.TaskGroup() as reads:  # none outlives it, to write a freed page
                for start in range(0, len(pages), session.chunk_pages):
                    reads.create_task(read(start))
        except* TransferError as errors:
            raise errors.exceptions[0] from None
        await connection.call(Release(lease), Granted)
        return len(pages)

    async def _session(self, url: str) -> _Session:
        if url not in self._sessions:
            try:
                address = parse_address(url)
            except ValueError as error:
                raise TransferError(str(error)) from error
            self._sessions[url] = asyncio.create_task(self._open(url, address))
        return await self._sessions[url]

    async def _open(self, url: str, address: Address) -> _Session:
        sink = None

        def forget() -> None:
            del self._sessions[url]
            if sink:
                sink.close()

        async def greet() -> Welcome:
            connection.widen()
            welcome, _ = await connection.call(Hello(self._terms), Welcome)
            if connection.broken:
                raise TransferError(connection.broken)
            return welcome

        connection = Connection(self._context, address, self._keys, forget)
        try:
            async with asyncio.timeout(HANDSHAKE_SHARE * self._timeout):
                welcome = await greet()
            name, sink = self._attach(url, welcome)
            # One by one, or ZMQ would give several the same thread, at either end.
            for _ in range(1, sink.lanes if address.scheme == "tcp" else 1):
                await asyncio.wait_for(greet(), HANDSHAKE_SHARE * self._timeout)
        except (TimeoutError, TransferError):
            connection.close("the handshake failed")
            raise
        offer = welcome.transports[name]
        reads = asyncio.Semaphore(max(offer.depth, 1))
        return _Session(connection, name, sink, max(offer.chunk_pages, 1), reads)

    def _attach(self, url: str, welcome: Welcome) -> tuple[str, Sink]:
        passed_over = []
        for transport in self._transports:
            try:
                if transport.name not in welcome.transports:
                    raise TransferError("it is not offered")
                sink = transport.sink(welcome.transports[transport.name])
            except TransferError as error:
                passed_over.append(f"not by {transport.name}: {error}")
            else:
                how = "; ".join([transport.name, *passed_over])
                log.info("Pages from %s come by %s", url, how)
                return transport.name, sink
        raise TransferError("pages can come " + "; ".join(passed_over))

    def _fail(self, failure: Failure, complaint: str) -> Failure:
        if complaint != self._last_complaint:  # every request would repeat it
            self._last_complaint = complaint
            log.warning("%s. Its pages are recomputed.", complaint)
        return failure
