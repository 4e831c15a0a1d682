"""The operator's list of tool servers."""

import asyncio
import socket
import subprocess
import sys

import pytest

from tests.harness.server import ROOT, wait_until
from tests.harness.tool_server import Served, calculator
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import ServerTools
from trunkline.gateway.tools import servers
from trunkline.gateway.tools.servers import ToolServers
from trunkline.shared.settings.tools import ToolSettings


def test_addresses_take_our_form_and_other_servers():
    assert ToolSettings(("a=https://h/mcp?k=v", "h:1,h:2", "http://h/?k=v")).addresses() == [
        ("a", "https://h/mcp?k=v"),
        (None, "http://h:1/sse"),
        (None, "http://h:2/sse"),
        (None, "http://h/?k=v"),
    ]
    for wrong in (["demo"], ["a=file:///x"], ["a=h:1", "a=h:2"]):
        with pytest.raises(ValueError, match="--tool-server"):
            ToolSettings(tuple(wrong))


def test_without_one_the_extra_is_not_imported():
    code = (
        "import sys, trunkline.gateway.app as app, trunkline.shared.settings as s;"
        "app.ToolServers(s.Settings().tools); assert 'mcp' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_a_silent_server_is_given_up(monkeypatch):
    async def attempt(port):
        named = ToolServers(ToolSettings((f"a=http://127.0.0.1:{port}/mcp",)))
        with pytest.raises(ApiError, match="did not answer within"):
            await named.open(ServerTools("mcp", "a", None, "tools[0]"))
        _, left = await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()}, timeout=30)
        assert not left

    monkeypatch.setattr(servers, "CONNECT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        asyncio.run(attempt(silent.getsockname()[1]))


def test_a_call_over_sse_is_cancelled_and_its_session_goes_on():
    async def attempt(port):
        named = ToolServers(ToolSettings((f"127.0.0.1:{port}",)))
        session, _ = await named.open(ServerTools("mcp", "calculator", None, "tools[0]"))
        call = asyncio.create_task(session.call("hang", {}))
        await asyncio.to_thread(wait_until, lambda: log)
        call.cancel()
        await asyncio.to_thread(wait_until, lambda: len(log) == 2, timeout=20)
        assert await session.call("add", {"a": 1, "b": 2}) == "3"
        session.close()
        await session.holder

    log = []
    with Served(lambda: calculator(log).sse_app()) as served:
        asyncio.run(attempt(served.port))
