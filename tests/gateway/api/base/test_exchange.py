"""The exchange behind a real HTTP server, with handlers that misbehave or outlast their client."""

import asyncio
import json
import socket
import threading
from contextlib import asynccontextmanager

import pytest
import uvloop

from tests.harness.core import core_of
from tests.harness.mesh import until, with_mesh
from trunkline.gateway.api.base import exchange as module
from trunkline.gateway.api.base.body import MAX_BODY_BYTES
from trunkline.gateway.api.base.exchange import frame, route
from trunkline.gateway.api.native import tokens
from trunkline.gateway.api.openai import completions
from trunkline.gateway.errors import ApiError
from trunkline.gateway.http import server as http
from trunkline.gateway.limits.budget import Budget, Memory
from trunkline.gateway.limits.threads import PythonThreads
from trunkline.gateway.request import Caller
from trunkline.shared.settings.server import ServerSettings

HEAD = b"POST / HTTP/1.1\r\nHost: x\r\nConnection: close\r\n"
EMPTY = HEAD + b"Content-Length: 0\r\n\r\n"


@asynccontextmanager
async def serving(handler, memory=None):
    """Yields a function that connects. A request's path is its tenant."""

    async def app(scope, receive, send):
        own = {"caller": Caller("test", scope["path"]), "memory": memory}
        await route("/", handler).app(scope | own, receive, send)

    async def connect():
        reader, writer = await asyncio.open_connection(*address)
        writers.append(writer)
        return reader, writer

    listener, writers = socket.create_server(("127.0.0.1", 0)), []
    address = listener.getsockname()
    server = http.HttpServer(app, ServerSettings(), listener.detach())
    server.start()
    try:
        async with asyncio.timeout(60):
            yield connect
    finally:
        for writer in writers:
            writer.transport.abort()
        await server.drain(lambda: False)


@asynccontextmanager
async def connected(handler):
    async with serving(handler) as connect:
        yield await connect()


def answer(handler, request=EMPTY):
    async def ask():
        async with connected(handler) as (reader, writer):
            writer.write(request)
            return await reader.read()

    return asyncio.run(ask())


@pytest.mark.parametrize("how", ["leaves", "stops reading"])
def test_a_handler_ends_with_its_client(monkeypatch, how):
    monkeypatch.setattr(http, "_UNREAD_MS", 500)
    began, ended = asyncio.Event(), asyncio.Event()

    async def handler(exchange):
        began.set()
        try:
            if how == "leaves":
                await asyncio.Future()
            await exchange.open_stream()
            while True:
                await exchange.write(b"x" * 65536)
        finally:
            ended.set()

    async def ask():
        async with connected(handler) as (_, writer):
            writer.write(EMPTY)
            await began.wait()
            if how == "leaves":
                writer.close()
            return await ended.wait()

    assert asyncio.run(ask())


def test_a_quiet_stream_is_not_taken_for_a_stalled_client(monkeypatch):
    monkeypatch.setattr(http, "_UNREAD_MS", 10)

    async def handler(exchange):
        await exchange.open_stream()
        await asyncio.sleep(0.1)
        await exchange.write(frame("\n\ndata: [DONE]\r"), last=True)

    assert b'\r\ndata: "\\n\\ndata: [DONE]\\r"\n\n\r\n0\r\n\r\n' in answer(handler)


def test_no_character_of_a_stream_can_be_taken_for_the_end_of_a_line():
    text = "é" + "".join(c for c in map(chr, range(0x3000)) if len(f"a{c}b".splitlines()) > 1)

    async def handler(exchange):
        await exchange.open_stream()
        await exchange.write(frame(text), last=True)

    [line] = [line for line in answer(handler).decode().splitlines() if line.startswith("data: ")]
    assert json.loads(line.removeprefix("data: ")) == text


def test_overload_says_when_to_retry():
    async def handler(_):
        raise ApiError("Full.", status=429, code="overloaded")

    head, body = answer(handler).split(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 429") and b"retry-after: 1" in head
    error = {"message": "Full.", "type": "rate_limit_error", "param": None, "code": "overloaded"}
    assert json.loads(body) == {"error": error}


def test_a_fault_after_the_headers_ends_the_stream_with_an_error():
    async def handler(exchange):
        await exchange.open_stream()
        raise RuntimeError("private")

    reply = answer(handler)
    assert b'data: {"error":' in reply and reply.endswith(b"0\r\n\r\n") and b"private" not in reply


def test_a_large_body_is_refused_before_it_is_sent():
    request = HEAD + b"Content-Length: %d\r\n\r\n" % (MAX_BODY_BYTES + 1)
    assert answer(None, request).startswith(b"HTTP/1.1 413")


def test_a_slow_reader_is_not_cut_off_and_its_reply_counts_against_its_key(monkeypatch):
    """At 300 times the pace of 1 KB/s, and with the patience cut to match."""
    monkeypatch.setattr(http, "_UNREAD_MS", http._UNREAD_MS // 300)
    memory, text = Memory(Budget(0), Budget(0)), "x" * 2**24

    async def ask():
        async with serving(lambda exchange: exchange.reply(text), memory) as connect:
            reader, writer = await connect()
            writer.write(EMPTY)
            slowly = b""
            for _ in range(30):
                slowly += await reader.readexactly(30_000)
                await asyncio.sleep(0.1)
            assert memory.answers.total > len(text)
            return slowly + await reader.read()

    assert asyncio.run(ask()).endswith(json.dumps(text).encode())
    assert memory.answers.total == 0


def post(tenant, size):
    return b"POST /%b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % (tenant, size)


async def measure(exchange):
    await exchange.reply(len((await exchange.json())["x"]))


def test_unfinished_uploads_hold_only_their_keys_share():
    memory, body = (
        Memory(Budget(20 << 20), Budget(0)),
        json.dumps({"x": "y" * (2**20 - 9)}).encode(),
    )

    async def status(connect, request):
        reader, writer = await connect()
        writer.write(request)
        await writer.drain()  # as most clients do, it sends all before it reads
        return int((await reader.readline())[9:12])

    async def ask():
        async with serving(measure, memory) as connect:
            for _ in range(50):
                (await connect())[1].write(post(b"a", len(body)) + body[:100_000])
            await until(lambda: memory.bodies.total == 10 << 20)
            assert await status(connect, post(b"a", 2**23) + b" " * 2**23) == 429
            assert await status(connect, post(b"c", 2**24)) == 413  # no retry would help
            assert await status(connect, post(b"a", 9) + b'{"x": ""}') == 200
            assert await status(connect, post(b"b", len(body)) + body) == 200
            values = b'{"x": [%b0]}' % (b"0," * 100_000)  # larger once it is parsed
            assert await status(connect, post(b"b", len(values)) + values) == 429
            chunked = HEAD.replace(b"/", b"/a", 1) + b"Transfer-Encoding: chunked\r\n\r\n"
            assert await status(connect, chunked + b"100000\r\n" + body) == 429
            assert memory.bodies.total == 10 << 20
        assert memory.bodies.total == 0

    asyncio.run(ask())


@pytest.mark.parametrize(
    ("handler", "small", "large"),
    [
        (tokens.tokenize, {}, {"return_token_strs": True}),
        (completions.serve, {"echo": True, "n": 2}, {"echo": True, "n": 128}),
    ],
)
@with_mesh
async def test_a_reply_that_multiplies_its_body_counts_as_that_body(mesh, handler, small, large):
    core, memory = await core_of(mesh, mesh.worker()), Memory(Budget(2**19), Budget(2**30))
    async with serving(lambda exchange: handler(core, exchange), memory) as connect:
        for fields, status in ((large, b"413"), (small, b"200")):
            body = json.dumps({"prompt": "a " * 3000, "max_tokens": 1} | fields).encode()
            reader, writer = await connect()
            writer.write(post(b"a", len(body)) + body)
            assert status in await reader.readline()
    assert memory.bodies.total == 0


def test_an_upload_that_falls_silent_gives_its_room_back(monkeypatch):
    monkeypatch.setattr(module, "BODY_PAUSE_SECONDS", 0.05)
    memory = Memory(Budget(2**30), Budget(0))

    async def ask():
        async with serving(measure, memory) as connect:
            reader, writer = await connect()
            writer.write(post(b"a", 2**20) + b"{")
            assert (await reader.readline()).startswith(b"HTTP/1.1 408")
            assert memory.bodies.total == 0

    asyncio.run(ask())


def test_a_keys_slow_work_leaves_threads_for_another():
    release = threading.Event()

    async def handler(exchange):
        work = release.wait if exchange.caller.tenant == "/a" else int
        await exchange.reply_built(work, large=True)

    async def ask():
        asyncio.get_running_loop().set_default_executor(PythonThreads())
        async with serving(handler) as connect:
            try:
                for tenant in [b"a"] * 16 + [b"b"]:
                    reader, writer = await connect()
                    writer.write(post(tenant, 0))
                return await reader.readline()
            finally:
                release.set()

    assert uvloop.run(ask()).startswith(b"HTTP/1.1 200")
