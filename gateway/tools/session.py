"""One response's connection to one MCP server. Only this module imports the `mcp` extra."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import httpx2
import orjson
from mcp import Client, MCPError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import EmbeddedResource, TextContent, TextResourceContents

from trunkline.gateway.errors import ToolError
from trunkline.gateway.request import Tool

MAX_MESSAGE_BYTES = 8 * 2**20
_CLOSING_SECONDS = 5.0


class Connector:
    def __init__(self) -> None:
        self._tls = ssl.create_default_context()  # takes tens of milliseconds, so it is shared
        self._holders: set[asyncio.Task[None]] = set()
        logging.getLogger("mcp").setLevel(logging.CRITICAL)  # it logs URLs, which may hold keys

    def session(self, url: str) -> "Session":
        """It connects in the background, and must be closed."""
        session = Session(url, self._tls)
        self._holders.add(session.holder)
        session.holder.add_done_callback(self._holders.discard)
        return session


class Session:
    """A task of its own holds the client, since a failing client cancels the task that it is in."""

    def __init__(self, url: str, tls: ssl.SSLContext) -> None:
        self._tls = tls
        self._client: Client | None = None
        self._failure: Exception = ConnectionError()
        self._settled = asyncio.Event()
        self._closed = asyncio.Event()
        self.holder = asyncio.create_task(self._hold(url))

    async def name(self) -> str:
        async with self._connected() as client:
            return client.server_info.name if client.server_info else ""

    async def tools(self) -> list[Tool]:
        async with self._connected() as client:
            page = await client.list_tools()
            listed = page.tools
            while page.next_cursor:
                page = await client.list_tools(cursor=page.next_cursor)
                listed = listed + page.tools
        return [Tool(tool.name, tool.description, tool.input_schema) for tool in listed]

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        async with self._connected() as client:
            result = await client.call_tool(name, arguments)
        text = "\n".join(map(_text, result.content))
        if not text and result.structured_content is not None:
            text = orjson.dumps(result.structured_content).decode()
        if result.is_error:
            raise ToolError(text)
        return text

    def close(self) -> None:
        """The server first gets some time to hear of a cancelled call and of the session's end."""
        self._closed.set()
        patience = _CLOSING_SECONDS if self._client else 0
        asyncio.get_running_loop().call_later(patience, self.holder.cancel)

    async def _hold(self, url: str) -> None:
        # Neither transport follows a redirect, or an announced endpoint, to another origin.
        try:
            async with self._http() as http:
                if urlsplit(url).path.rstrip("/").endswith("/sse"):
                    transport = sse_client(
                        url, httpx_client_factory=self._http, max_sse_event_size=MAX_MESSAGE_BYTES
                    )
                else:
                    transport = streamable_http_client(
                        url, http_client=http, max_sse_event_size=MAX_MESSAGE_BYTES
                    )
                async with Client(transport, validate_tool_results=False) as self._client:
                    self._settled.set()
                    await self._closed.wait()
        except Exception as error:
            self._failure = error
        finally:
            self._client = None
            self._settled.set()

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Client]:
        await self._settled.wait()
        try:
            if self._client is None:
                raise self._failure
            yield self._client
        except Exception as error:  # whatever a server does costs only its own call
            raise ToolError(_cause(error)) from None

    def _http(self, *_: Any, **__: Any) -> httpx2.AsyncClient:
        """The callers keep the time."""
        return httpx2.AsyncClient(
            verify=self._tls,
            trust_env=False,
            timeout=None,
            headers={"accept-encoding": "identity"},
            event_hooks={"response": [_bound]},
        )


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > MAX_MESSAGE_BYTES:
                raise httpx2.ReadError(f"its answer is over {MAX_MESSAGE_BYTES >> 20} MiB")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _bound(response: httpx2.Response) -> None:
    """The transports bound each event of a stream, but not a plain body."""
    is_events = response.headers.get("content-type", "").startswith("text/event-stream")
    if not is_events and isinstance(response.stream, httpx2.AsyncByteStream):
        response.stream = _Bounded(response.stream)


def _text(part: object) -> str:
    match part:
        case TextContent(text=text) | EmbeddedResource(resource=TextResourceContents(text=text)):
            return text
    return "[A part that is not text was left out.]"


def _cause(error: BaseException) -> str:
    """For the client and the model, so it never holds the server's URL."""
    match error:
        case BaseExceptionGroup():
            return _cause(error.exceptions[0])
        case httpx2.HTTPStatusError():
            return f"The tool server answered with HTTP {error.response.status_code}."
        case MCPError() if "://" not in error.message:
            return f"The tool server failed: {error.message[:500]}"
        case MCPError():
            return "The tool server failed, or sent a redirect, which is not followed."
    return f"The connection to the tool server failed ({type(error).__name__})."
