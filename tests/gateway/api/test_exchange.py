"""The exchange behind a real HTTP server, with handlers that misbehave or outlast their client."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import pytest
import uvicorn

from gateway.api import exchange as module
from gateway.api.body import MAX_BODY_BYTES
from gateway.api.exchange import frame, route
from gateway.errors import ApiError
from gateway.request import Caller

HEAD = b"POST / HTTP/1.1\r\nHost: x\r\nConnection: close\r\n"
EMPTY = HEAD + b"Content-Length: 0\r\n\r\n"


@asynccontextmanager
async def connected(handler):
    async def app(scope, receive, send):
        await route("/", handler).app(scope | {"caller": Caller("test")}, receive, send)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
        serving = asyncio.create_task(server.serve([listener]))
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        try:
            async with asyncio.timeout(60):
                yield reader, writer
        finally:
            writer.transport.abort()
            server.should_exit = True
            await serving


def answer(handler, request=EMPTY):
    async def ask():
        async with connected(handler) as (reader, writer):
            writer.write(request)
            return await reader.read()

    return asyncio.run(ask())


@pytest.mark.parametrize("how", ["leaves", "stops reading"])
def test_a_handler_ends_with_its_client(monkeypatch, how):
    monkeypatch.setattr(module, "STALL_SECONDS", 0.1)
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
    monkeypatch.setattr(module, "STALL_SECONDS", 0.01)

    async def handler(exchange):
        await exchange.open_stream()
        await asyncio.sleep(0.1)
        await exchange.write(frame("\n\ndata: [DONE]\r"), last=True)

    assert b'\r\ndata: "\\n\\ndata: [DONE]\\r"\n\n\r\n0\r\n\r\n' in answer(handler)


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
