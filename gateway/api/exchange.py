"""One HTTP request and its answer, in raw ASGI: the body, JSON and SSE replies, disconnects."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol, TypeVar

import orjson
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from gateway.api.body import MAX_BODY_BYTES, parse_json
from gateway.api.errors import ErrorShape, openai_error
from gateway.errors import ApiError
from gateway.events import Event
from gateway.generation import Generation
from gateway.request import Caller

logger = logging.getLogger(__name__)
T = TypeVar("T")

STALL_SECONDS = 30.0  # a client that reads nothing for once to twice this long is cut off
_PARSE_INLINE_BYTES = 256 * 1024
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold tokens back
)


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
        self._receive = receive
        self._send = send
        self._body = b""
        self._task = asyncio.current_task()
        self._started = False
        self._answered = False
        self._abandoned = False
        self._write_marks = 0  # odd while a write waits for the client
        self._stall_timer: asyncio.TimerHandle | None = None

    async def json(self) -> dict[str, Any]:
        return await self.read(lambda fields, _: fields)

    async def read(self, reader: Callable[[dict[str, Any], Caller], T]) -> T:
        """Parse the body and pass it through `reader`, both off the loop if it is large."""
        body, self._body = self._body, b""
        if len(body) > _PARSE_INLINE_BYTES:
            return await asyncio.to_thread(lambda: reader(parse_json(body), self.caller))
        return reader(parse_json(body), self.caller)

    async def reply(
        self, payload: Any, status: int = 200, headers: Sequence[tuple[bytes, bytes]] = ()
    ) -> None:
        body = orjson.dumps(payload)
        own = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._start(status, [*own, *headers])
        await self.write(body, last=True)

    async def reply_built(self, build: Callable[[], Any], *, large: bool) -> None:
        """Reply with what `build` returns, off the loop if it is `large`."""
        await self.reply(await asyncio.to_thread(build) if large else build())

    async def open_stream(self) -> None:
        self._check_stall(-1)
        await self._start(200, list(_STREAM_HEADERS))

    async def write(self, data: bytes, *, last: bool = False) -> None:
        self._write_marks += 1
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        self._write_marks += 1
        self._answered = last

    async def stream(self, generation: Generation, encoder: Encoder) -> None:
        """Send a whole generation, in one write for each batch of events, and close it."""
        with generation:
            await self.open_stream()
            data = encoder.opening()  # leaves with the first token, as the closing with the last
            try:
                async for events in generation:
                    if generation.request.options.prompt_logprobs:  # a batch may be huge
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

    async def run(self, handler: "Handler", shape: ErrorShape) -> None:
        watcher = None
        try:
            if await self._read_body():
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
            if self._stall_timer is not None:
                self._stall_timer.cancel()

    async def refuse(self, error: ApiError, shape: ErrorShape = openai_error) -> None:
        if not self._started:
            headers = [(b"retry-after", b"1")] if error.status in (429, 503) else []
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
        declared = 0
        for name, value in self.scope["headers"]:
            if name == b"content-length":
                declared = int(value)
        chunks, size = [], 0
        while max(size, declared) <= MAX_BODY_BYTES:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                return False
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            if not message.get("more_body") and size <= MAX_BODY_BYTES:
                self._body = b"".join(chunks)
                return True
        raise ApiError(f"The request body is larger than {MAX_BODY_BYTES >> 20} MiB.", status=413)

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._abandon()

    def _check_stall(self, marks_before: int) -> None:
        if self._write_marks == marks_before and marks_before % 2:
            self._abandon()
        else:
            loop = asyncio.get_running_loop()
            self._stall_timer = loop.call_later(STALL_SECONDS, self._check_stall, self._write_marks)

    def _abandon(self) -> None:
        if not self._answered and not self._abandoned and self._task is not None:
            self._abandoned = True
            self._task.cancel()


Handler = Callable[[Exchange], Awaitable[None]]


class _Endpoint:
    """An object, because Starlette wraps a function in its own request and response classes."""

    def __init__(self, handler: Handler, shape: ErrorShape) -> None:
        self._handler = handler
        self._shape = shape

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return Exchange(scope, receive, send).run(self._handler, self._shape)


def route(
    path: str,
    handler: Handler,
    methods: Sequence[str] = ("POST",),
    shape: ErrorShape = openai_error,
) -> Route:
    """Serve `handler`, answering an `ApiError` that it raises in the dialect's `shape`."""
    return Route(path, _Endpoint(handler, shape), methods=list(methods), name=path)
