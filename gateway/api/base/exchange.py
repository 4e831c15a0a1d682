"""One HTTP request and its answer, in raw ASGI: the body, JSON and SSE replies, disconnects."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, Protocol, TypeVar
from urllib.parse import parse_qsl

import orjson
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from trunkline.gateway.api.base.body import MAX_BODY_BYTES, MAX_ITEMS, convert, parse_json
from trunkline.gateway.api.base.errors import ErrorShape, openai_error
from trunkline.gateway.errors import ApiError
from trunkline.gateway.events import Event
from trunkline.gateway.generation import Generation
from trunkline.gateway.limits.budget import Holding, Memory
from trunkline.gateway.limits.threads import TENANT
from trunkline.gateway.request import Caller

logger = logging.getLogger(__name__)
T = TypeVar("T")

BODY_PAUSE_SECONDS = 60.0  # of silence within a body that counts against the budget
_FREE_BODY_BYTES = 64 * 1024  # no more than any connection may hold in its buffers
_VALUE_BYTES = 64  # about what a JSON value takes once it is parsed
_WRITE_BYTES = 2**20
_PARSE_INLINE_BYTES, _PARSE_INLINE_VALUES = 256 * 1024, 1000
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold tokens back
)
# JSON leaves these raw, and clients that split by Unicode's rules would end a line at them.
_LINE_BREAKS = [(c.encode(), b"\\u%04x" % ord(c)) for c in "\x85\u2028\u2029"]


def frame(payload: Any, event: str | None = None) -> bytes:
    """One server-sent event. JSON has no raw line break, so no text can end the frame early."""
    name = b"event: %b\n" % event.encode() if event else b""
    return b"%bdata: %b\n\n" % (name, orjson.dumps(payload))


class Encoder(Protocol):
    """A dialect's frames for one generation. Any method may return `b""`."""

    def opening(self) -> bytes: ...

    def encode(self, events: list[Event]) -> bytes: ...

    def closing(self) -> bytes: ...

    def failure(self, error: ApiError) -> bytes:
        """The last frames of a stream that failed after its headers."""


class Exchange:
    """What a handler gets. If the client leaves, the handler is cancelled where it waits."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.caller: Caller = scope["caller"]
        self.repeatable = True  # False once the request may have had an effect elsewhere
        self.max_body: int = scope.get("max_body", MAX_BODY_BYTES)  # bytes
        self._receive = receive
        self._send = send
        self._body = b""
        self._task = asyncio.current_task()
        self._started = False
        self._answered = False
        self._abandoned = False
        self._memory: Memory | None = scope.get("memory")  # a batch bounds its own lines
        self._holding: Holding | None = None  # of the body, which lives on in what is made of it

    @property
    def id(self) -> str:
        """The path's `{id}`."""
        return str(self.scope["path_params"]["id"])

    @property
    def declared_bytes(self) -> int:
        return int(self.header(b"content-length") or 0)

    def header(self, name: bytes) -> bytes:
        return next((value for key, value in self.scope["headers"] if key == name), b"")

    def query(self, shape: type[T]) -> T:
        return convert(dict(parse_qsl(self.scope["query_string"].decode("latin-1"))), shape)

    async def body_chunks(self) -> AsyncIterator[bytes]:
        """For a route that `streams_body`. The client is not read from while the handler works."""
        more = True
        while more:
            message = await self._receive_soon()
            if message["type"] == "http.disconnect":
                raise ApiError("The client left before the end of its request.", status=499)
            more = message.get("more_body", False)
            yield message.get("body", b"")

    def hold(self, size: int) -> None:
        """Count at least so many bytes against the key until the handler ends, or raise."""
        if size <= _FREE_BODY_BYTES or self._memory is None:
            return
        holding = self._holding = self._holding or Holding(self._memory.bodies, self.caller.tenant)
        if size > (most := self._memory.bodies.capacity // 2):
            message = f"This request takes over {most >> 20} MiB, half of --max-body-memory-mb."
            raise ApiError(message, status=413)
        if size > holding.amount:
            if not holding.fits(size):
                message = (
                    "This API key's requests fill its share of --max-body-memory-mb; try again."
                )
                raise ApiError(message, status=429, code="overloaded")
            holding.resize(size)

    async def json(self) -> dict[str, Any]:
        return await self.read(lambda fields, _: fields)

    async def read(self, reader: Callable[[dict[str, Any], Caller], T]) -> T:
        """Parse the body and pass it through `reader`, both off the loop if it is large."""
        body, self._body = self._body, b""
        if len(body) > _PARSE_INLINE_BYTES or body.count(b",") > _PARSE_INLINE_VALUES:
            return await asyncio.to_thread(lambda: reader(parse_json(body), self.caller))
        return reader(parse_json(body), self.caller)

    async def reply(
        self, payload: Any, status: int = 200, headers: Sequence[tuple[bytes, bytes]] = ()
    ) -> None:
        await self.reply_encoded(orjson.dumps(payload), status, headers)

    async def reply_encoded(
        self, body: bytes, status: int = 200, headers: Sequence[tuple[bytes, bytes]] = ()
    ) -> None:
        own = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._start(status, [*own, *headers])
        await self._write(body, last=True)

    async def reply_built(self, build: Callable[[], Any], *, large: bool) -> None:
        """Reply with what `build` returns, off the loop if it is `large`."""
        await self.reply(await asyncio.to_thread(build) if large else build())

    async def download(self, size: int, chunks: AsyncIterator[bytes]) -> None:
        """If `chunks` raises, the connection closes short of `size`, as clients will notice."""
        first = await anext(chunks)
        kind = b"content-type", b"application/octet-stream"
        await self._start(200, [kind, (b"content-length", b"%d" % size)])
        try:
            await self._write(first, last=False)
            async for chunk in chunks:
                await self._write(chunk, last=False)
            await self._write(b"", last=True)
        finally:
            self._answered = True  # so that no error is appended to the file

    async def open_stream(self) -> None:
        await self._start(200, list(_STREAM_HEADERS))

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Send frames of a stream."""
        if not data.isascii():
            for character, escape in _LINE_BREAKS:
                data = data.replace(character, escape)
        await self._write(data, last)

    async def _write(self, data: bytes, last: bool) -> None:
        if len(data) > _WRITE_BYTES and self._memory:
            await self._write_in_pieces(data, Holding(self._memory.answers, self.caller.tenant))
            data = b""
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        self._answered = last

    async def _write_in_pieces(self, data: bytes, holding: Holding) -> None:
        """So that it counts against its key for as long as the client takes to read it."""
        holding.resize(len(data))
        try:
            for start in range(0, len(data), _WRITE_BYTES):
                await self._write(data[start : start + _WRITE_BYTES], last=False)
                await asyncio.sleep(0)
        finally:
            holding.resize(0)

    async def stream(self, generation: Generation, encoder: Encoder) -> None:
        """Send a whole generation, in one write for each batch of events, and close it."""
        generation.streamed = True
        with generation:
            await self.open_stream()
            data = encoder.opening()  # leaves with the first token, as the closing with the last
            try:
                async for events in generation.in_batches():
                    if generation.request.options.reads_prompt:  # a batch may be huge
                        data += await asyncio.to_thread(encoder.encode, events)
                    else:
                        data += encoder.encode(events)
                    if data and not generation.done:
                        await self.write(data)
                        data = b""
                data += encoder.closing()
            except ApiError as error:
                data += encoder.failure(error)
        await self.write(data, last=True)

    async def run(self, handler: "Handler", shape: ErrorShape, streams_body: bool = False) -> None:
        watcher = None
        TENANT.set(self.caller.share)
        try:
            if streams_body:
                await handler(self)
            elif await self._read_body():
                watcher = asyncio.create_task(self._watch())
                await handler(self)
        except asyncio.CancelledError:
            if not self._abandoned or self._task is None or self._task.uncancel():
                raise
        except ApiError as error:
            await self.refuse(error, shape)
        except Exception:
            logger.exception("Request %s failed", self.caller.request_id)
            await self.refuse(ApiError("The server failed; see its log.", status=500), shape)
        finally:
            if watcher is not None:
                watcher.cancel()
            if self._holding is not None:
                self._holding.resize(0)

    async def refuse(self, error: ApiError, shape: ErrorShape = openai_error) -> None:
        if receipt := self.caller.receipt:
            receipt.error = error.message
        if not self._started:
            wait = b"%d" % error.retry_after
            headers = [(b"retry-after", wait)] if error.status in (429, 503) else []
            if not self.repeatable:  # the official SDKs would retry a 408, a 429 and a 5xx
                headers = [(b"x-should-retry", b"false")]
            await self.reply(shape(error), error.status, headers)
        elif not self._answered:
            await self.write(frame(shape(error)), last=True)

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self._started = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _read_body(self) -> bool:
        """False if the client left first."""
        chunks: list[bytes] = []
        declared, size, values, more = self.declared_bytes, 0, 0, True
        while (expected := max(size, declared)) <= self.max_body:
            self.hold(expected + _VALUE_BYTES * min(values, MAX_ITEMS))
            if not more:
                self._body = b"".join(chunks)
                return True
            message = await (self._receive_soon() if self._holding else self._receive())
            if message["type"] == "http.disconnect":
                return False
            chunks.append(chunk := message.get("body", b""))
            size, more = size + len(chunk), message.get("more_body", False)
            values += chunk.count(b",") if self._holding else 0
        raise ApiError(f"The request body is larger than {self.max_body >> 20} MiB.", status=413)

    async def _receive_soon(self) -> Message:
        try:
            async with asyncio.timeout(BODY_PAUSE_SECONDS):
                return await self._receive()
        except TimeoutError:
            message = f"The rest of the request body did not come for {BODY_PAUSE_SECONDS:g} s."
            raise ApiError(message, status=408, code="request_timeout") from None

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._abandon()

    def _abandon(self) -> None:
        if not self._answered and not self._abandoned and self._task is not None:
            self._abandoned = True
            self._task.cancel()


Handler = Callable[[Exchange], Awaitable[None]]


class _Endpoint:
    """An object, because Starlette wraps a function in its own request and response classes."""

    def __init__(self, handler: Handler, shape: ErrorShape, streams_body: bool) -> None:
        self._streams_body = streams_body
        self._handler = handler
        self._shape = shape

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return Exchange(scope, receive, send).run(self._handler, self._shape, self._streams_body)


def route(
    path: str,
    handler: Handler,
    methods: Sequence[str] = ("POST",),
    shape: ErrorShape = openai_error,
    streams_body: bool = False,
) -> Route:
    """Serve `handler`, answering an `ApiError` that it raises in the dialect's `shape`."""
    return Route(path, _Endpoint(handler, shape, streams_body), methods=list(methods), name=path)
