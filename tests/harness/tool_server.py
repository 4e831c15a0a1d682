"""Real MCP servers on loopback, in a thread of the test's process."""

import asyncio
import socket
import threading
import time
from typing import Annotated, Literal

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

from tests.harness.server import wait_until

Digit = Annotated[int, Field(ge=1, le=9)]  # small schemas, which a random model fills in quickly


class Served:
    """An ASGI app that `make_app` builds anew for each `start`, always on the same port."""

    def __init__(self, make_app):
        self._make_app = make_app
        self.port = 0

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self):
        listener = socket.create_server(("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        config = uvicorn.Config(self._make_app(), log_config=None, timeout_graceful_shutdown=0.1)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        wait_until(lambda: self._server.started, "the tool server to start")
        return self

    def stop(self):
        self._server.should_exit = True
        self._thread.join(30)


def calculator(log):
    """`log` gets each call, and the time of each cancellation."""
    server = MCPServer("calculator", log_level="CRITICAL")

    @server.tool()
    def add(a: Digit, b: Digit) -> str:
        """Adds two digits."""
        log.append(("add", a, b))
        return str(a + b)

    @server.tool()
    def fail() -> str:
        raise ToolError("the abacus broke")

    @server.tool()
    async def hang() -> str:
        log.append(("hang",))
        try:
            await asyncio.Event().wait()
        finally:
            log.append(("cancelled", time.monotonic()))

    @server.tool()
    def ramble() -> str:
        return "la" * 1000

    @server.tool(structured_output=False)
    def flood() -> str:
        return "x" * 9 * 2**20

    return server


def browser():
    server = MCPServer("browser", log_level="CRITICAL")

    @server.tool()
    def search(query: Literal["fjords", "tides"], topn: Digit) -> str:
        return f"{topn} pages on {query}"

    return server


def python():
    server = MCPServer("python", log_level="CRITICAL")

    @server.tool(name="python")
    def measure(code: Annotated[str, Field(max_length=4000)]) -> str:
        return f"{len(code)} characters"

    return server
