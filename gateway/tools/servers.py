"""The MCP servers that the operator has named. A gateway contacts no other address for a tool."""

import asyncio
import logging
from contextlib import closing
from typing import TYPE_CHECKING

from trunkline.gateway.errors import ApiError, ToolError
from trunkline.gateway.request import ServerTools, Tool
from trunkline.shared.child import StartupError
from trunkline.shared.settings.tools import ToolSettings

if TYPE_CHECKING:
    from trunkline.gateway.tools.session import Session

CONNECT_SECONDS = 10.0

log = logging.getLogger(__name__)


class ToolServers:
    def __init__(self, settings: ToolSettings) -> None:
        self.settings = settings
        self._addresses = addresses = settings.addresses()
        self._urls = {label: url for label, url in addresses if label}
        self._nameless = {url for label, url in addresses if not label}  # until each has answered
        self._greeting: asyncio.Future[list[None]] | None = None
        if addresses:
            try:
                from trunkline.gateway.tools.session import Connector
            except ImportError:
                raise StartupError("--tool-server needs `pip install 'trunkline[mcp]'`.") from None
            self._connector = Connector()

    def start(self) -> None:
        """Warn of those that are down, without waiting for any."""
        self._greeting = asyncio.gather(*(self._greet(url) for _, url in self._addresses))

    def close(self) -> None:
        if self._greeting is not None:
            self._greeting.cancel()

    def may_have(self, label: str) -> bool:
        """A server that has not yet told its name may have any."""
        return label in self._urls or bool(self._nameless)

    async def open(self, wanted: ServerTools) -> tuple["Session", list[Tool]]:
        """A new session, so that no two responses share one, and the server's tools."""
        label = wanted.label
        if label not in self._urls:
            await asyncio.gather(*map(self._greet, self._nameless))
        if label not in self._urls:
            if self._nameless:
                raise _unavailable(wanted, "A server that may have that name does not answer.")
            raise ApiError(
                f"`{wanted.field}` ({wanted.kind}) needs the tool server {label[:100]!r}, and "
                f"--tool-server names {', '.join(self._urls) or 'none'}.",
                param=wanted.field,
                code="unsupported_value",
            )
        session = self._connector.session(self._urls[label])
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                return session, await session.tools()
        except BaseException as error:
            session.close()
            if isinstance(error, ToolError | TimeoutError):
                raise _unavailable(wanted, _reason(error)) from None
            raise

    async def _greet(self, url: str) -> None:
        try:
            with closing(self._connector.session(url)) as session:
                async with asyncio.timeout(CONNECT_SECONDS):
                    name = await session.name()
        except (ToolError, TimeoutError) as error:
            place = [known for _, known in self._addresses].index(url)
            label = self._addresses[place][0] or f"number {place + 1}"
            log.warning("Tool server %s is unavailable. %s", label, _reason(error))
            return
        if url in self._nameless:
            self._nameless.remove(url)
            self._urls.setdefault(name, url)


def _reason(error: Exception) -> str:
    return str(error) or f"It did not answer within {CONNECT_SECONDS:g} seconds."


def _unavailable(wanted: ServerTools, reason: str) -> ApiError:
    """Not a 503, which would tell a load balancer that this gateway is unwell."""
    message = f"The tool server {wanted.label[:100]!r} is unavailable. {reason}"
    return ApiError(message, status=424, param=wanted.field, code="tool_server_unavailable")
