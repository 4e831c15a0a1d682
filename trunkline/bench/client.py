"""A keep-alive HTTP client that only notes the time of each read while an answer streams."""

import asyncio
import re
import resource
import ssl
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias, cast

import httptools
import orjson

Json: TypeAlias = dict[str, Any]
CHAT = "/v1/chat/completions"
_SPARE_FILES = 64
_TEXT = re.compile(rb'content": ?"(?!")')
_REASONING = re.compile(rb'reasoning(?:_content)?": ?"(?!")')
_HIDDEN_REASONING = re.compile(rb'reasoning_tokens": ?[1-9]')


class BadAnswer(Exception):
    """The server answered, and wrongly."""


# What a request can raise because of the server; the last three come from malformed bodies.
FAILURES = (BadAnswer, OSError, LookupError, ValueError, TypeError)


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    tls: bool = False
    key: str = field(default="", repr=False)


@dataclass(slots=True)
class Reply:
    start: float
    status: int = 0
    pieces: list[bytes] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # when each piece arrived

    @property
    def body(self) -> bytes:
        return b"".join(self.pieces)

    def json(self) -> Json:
        return dict(orjson.loads(self.body))

    def require_ok(self) -> None:
        if self.status != 200:
            raise BadAnswer(f"HTTP {self.status}: {self.body[:300].decode(errors='replace')}")

    def events(self) -> Iterator[Json]:
        """Every event of a stream that ended properly."""
        *frames, last = self.body.replace(b"\r", b"").rstrip().split(b"\n\n")
        if last not in (b"data: [DONE]", b"data:[DONE]"):
            raise BadAnswer(f"the stream ended without [DONE]: {last[-300:]!r}")
        for frame in frames:
            if data := frame.partition(b"data:")[2]:
                event = orjson.loads(data)
                if "error" in event:
                    raise BadAnswer(f"the stream failed: {event['error']}")
                yield event

    def text(self) -> str:
        choices = (choice for event in self.events() for choice in event["choices"])
        return "".join(choice["delta"].get("content") or "" for choice in choices)

    def has_reasoning(self) -> bool:
        return bool(_REASONING.search(self.body) or _HIDDEN_REASONING.search(self.body))

    def usage(self) -> Json:
        """A stream's token counts. Where they come last, as usual, nothing else is parsed."""
        try:
            *_, last, done, _ = b"".join(self.pieces[-4:]).rsplit(b"\n\n", 3)
            if done == b"data: [DONE]" and (usage := orjson.loads(last[6:]).get("usage")):
                return cast(Json, usage)
        except ValueError:
            pass
        for event in reversed(list(self.events())):
            if usage := event.get("usage"):
                return cast(Json, usage)
        raise BadAnswer("the stream has no `usage`, though `stream_options` asked for it")

    def first_token(self) -> int:
        """The index of the first piece with text or reasoning in it, or else of the last piece."""
        for index, piece in enumerate(self.pieces):
            if _TEXT.search(piece) or _REASONING.search(piece):
                return index
        return len(self.pieces) - 1


class Connection(asyncio.Protocol):
    """One request at a time. The `on_` methods are httptools' callbacks."""

    def __init__(self) -> None:
        self.open = True
        self._parser = httptools.HttpResponseParser(self)
        self._reply = Reply(0.0)
        self._done: asyncio.Future[Reply] = asyncio.Future()
        self._done.cancel()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self.close(f"the answer is not HTTP: {error}")

    def connection_lost(self, exc: Exception | None) -> None:
        if self.open and self._reply.pieces and not self._parser.should_keep_alive():
            self.on_message_complete()  # a body without a length ends so
        self.close("the server closed the connection before the answer ended")

    def on_body(self, piece: bytes) -> None:
        reply = self._reply
        reply.pieces.append(piece)
        reply.times.append(time.monotonic())

    def on_message_complete(self) -> None:
        self._reply.status = self._parser.get_status_code()
        if not self._done.done():
            self._done.set_result(self._reply)
        if not self._parser.should_keep_alive():
            self.close()

    def close(self, reason: str = "closed") -> None:
        self.open = False
        self._transport.abort()
        if not self._done.done():
            self._done.set_exception(ConnectionError(reason))

    async def exchange(self, request: bytes, start: float, limit: float) -> Reply:
        loop = asyncio.get_running_loop()
        self._reply, self._done = Reply(start), loop.create_future()
        timer = loop.call_later(limit, self.close, f"no whole answer within {limit:.0f} s")
        self._transport.write(request)
        try:
            return await self._done
        except asyncio.CancelledError:
            self.close()
            raise
        finally:
            timer.cancel()


class Client:
    """Opens as many connections as there are requests at once, and reuses them."""

    IDLE_SECONDS = 2.0  # servers close idle connections after five, and a request could race that

    def __init__(self, address: Address) -> None:
        self._address = address
        self._idle: list[tuple[Connection, float]] = []
        self._tls = ssl.create_default_context() if address.tls else None
        host = f"[{address.host}]" if ":" in address.host else address.host
        port = "" if address.port == (443 if address.tls else 80) else f":{address.port}"
        key = f"\r\nAuthorization: Bearer {address.key}" if address.key else ""
        self._headers = f"Host: {host}{port}{key}".encode()

    async def request(self, path: str, body: Json | None = None, *, limit: float) -> Reply:
        """POST `body`, or GET without one, and read the whole answer within `limit` seconds."""
        data = b"" if body is None else orjson.dumps(body)
        request = (
            b"%b %b HTTP/1.1\r\n%b\r\nContent-Type: application/json\r\n"
            b"Content-Length: %d\r\n\r\n%b"
        ) % (b"POST" if data else b"GET", path.encode(), self._headers, len(data), data)
        start = time.monotonic()
        connection = self._reuse(start) or await self._connect(limit)
        reply = await connection.exchange(request, start, limit)
        self._idle.append((connection, time.monotonic()))
        return reply

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()

    def _reuse(self, now: float) -> Connection | None:
        while self._idle:
            connection, since = self._idle.pop()
            if connection.open and now - since < self.IDLE_SECONDS:
                return connection
            connection.close()
        return None

    async def _connect(self, limit: float) -> Connection:
        loop, address = asyncio.get_running_loop(), self._address
        async with asyncio.timeout(limit):
            _, connection = await loop.create_connection(
                Connection, address.host, address.port, ssl=self._tls
            )
        return connection


def fetch(address: Address, path: str, body: Json | None = None, *, limit: float) -> Reply:
    """One request, from code that has no event loop."""

    async def once() -> Reply:
        client = Client(address)
        try:
            return await client.request(path, body, limit=limit)
        finally:
            client.close()

    return asyncio.run(once())


def within_file_limit(connections: int) -> int:
    """Raises this process's limit on open files, and says how many of them it then allows."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return max(1, min(connections, hard - _SPARE_FILES))
