"""The servers' tools that one response may use, under the names that the model knows them by."""

import asyncio
from typing import TYPE_CHECKING, NamedTuple, Self

import orjson
from msgspec.structs import replace

from trunkline.gateway.errors import ApiError, ToolError
from trunkline.gateway.events import CallReturned, ToolsListed
from trunkline.gateway.request import Conversation, ServerKind, ServerTools
from trunkline.gateway.tools.servers import ToolServers

if TYPE_CHECKING:
    from trunkline.gateway.tools.session import Session

# A built-in tool's label and tools, as OpenAI's reference servers for gpt-oss have them.
BUILT_IN: dict[ServerKind, tuple[str, tuple[str, ...]]] = {
    "web_search": ("browser", ("search", "open", "find")),
    "code_interpreter": ("python", ("python",)),
}


def model_name(kind: ServerKind, label: str, tool: str | None) -> str:
    """Without `tool`, what stands for all of that server's tools in a `ToolChoice`."""
    if tool is None:
        return f"{kind}({label})"  # no tool can have this name
    return {"web_search": f"browser.{tool}", "code_interpreter": tool}.get(kind, f"{label}__{tool}")


class Hosted(NamedTuple):
    server: ServerTools
    name: str  # the server's own
    session: "Session"


class Toolbox:
    def __init__(self, servers: ToolServers) -> None:
        self.hosted: dict[str, Hosted] = {}
        self.listings: list[ToolsListed] = []
        self._servers = servers
        self._sessions: list[Session] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for session in self._sessions:
            session.close()

    async def equip(self, conversation: Conversation) -> Conversation:
        """Connect to the conversation's servers, and add their tools to its own."""
        tools, choice = list(conversation.tools), conversation.tool_choice
        groups: dict[str, list[str]] = {}
        for wanted in conversation.servers:
            session, listed = await self._servers.open(wanted)
            self._sessions.append(session)
            offered = [t for t in listed if wanted.names is None or t.name in wanted.names]
            built_in = wanted.kind in BUILT_IN
            if not built_in:
                self.listings.append(ToolsListed(0, wanted.label, offered))
            elif not offered:
                raise ApiError(
                    f"The tool server {wanted.label!r} has none of the tools that {wanted.kind} "
                    f"needs: {', '.join(wanted.names or ())}.",
                    status=424,
                    param=wanted.field,
                )
            group = groups[model_name(wanted.kind, wanted.label, None)] = []
            for tool in offered:
                group.append(name := model_name(wanted.kind, wanted.label, tool.name))
                tools.append(replace(tool, name=name, built_in=built_in))
                self.hosted[name] = Hosted(wanted, tool.name, session)
        allowed = choice.allowed and tuple(n for a in choice.allowed for n in groups.get(a, [a]))
        # One call a turn, since a call's item holds its result and must end before the next.
        choice = replace(choice, allowed=allowed, parallel=False)
        return replace(conversation, tools=tuple(tools), tool_choice=choice, servers=())

    async def call(self, tool: Hosted, arguments: str) -> CallReturned:
        """A failure is a result too, which the model may act on."""
        settings, failed = self._servers.settings, True
        try:
            async with asyncio.timeout(settings.tool_timeout):
                text, failed = await tool.session.call(tool.name, orjson.loads(arguments)), False
        except TimeoutError:
            text = f"The tool did not answer within {settings.tool_timeout:g} seconds."
        except (ToolError, orjson.JSONDecodeError) as error:
            text = str(error)
        if (excess := len(text) - settings.tool_result_characters) > 0:
            text = f"{text[:-excess]}\n[{excess:,} more characters were left out.]"
        return CallReturned(0, text, failed)


def result_text(text: str, *, failed: bool) -> str:
    """A result as the model reads it."""
    return f"Error: {text}" if failed else text
