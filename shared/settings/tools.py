"""Settings of the MCP servers whose tools a gateway calls for the model."""

import re
from dataclasses import dataclass

from trunkline.shared.settings.declare import setting

_ADDRESS = re.compile(r"(?:([\w-]{1,48})=)?(?:(https?://[^\s/]\S*)|([^\s/=]+:\d+))")


@dataclass(frozen=True)
class ToolSettings:
    tool_server: tuple[str, ...] = setting(
        (),
        "MCP servers for the Responses API, each as LABEL=URL. The labels `browser` and `python` "
        "serve the built-in tools. Needs the `mcp` extra.",
        secret=True,
    )
    max_tool_calls: int = setting(
        32, "The most calls to tool servers in one response.", minimum=1, maximum=1024
    )
    tool_timeout: float = setting(
        120.0, "Seconds that one call to a tool server may take.", minimum=0.1, maximum=86400
    )
    tool_result_characters: int = setting(
        32768, "A tool server's result is cut to this length.", minimum=1, maximum=2**20
    )

    def __post_init__(self) -> None:
        labels = [label for label, _ in self.addresses() if label]
        if len(labels) > len(set(labels)):
            raise ValueError("--tool-server has the same label twice")

    def addresses(self) -> list[tuple[str | None, str]]:
        """Each server's label, if given, and URL. SGLang and vLLM take `HOST:PORT,HOST:PORT`."""
        found = []
        for text in (part for value in self.tool_server for part in value.split(",")):
            if not (match := _ADDRESS.fullmatch(text)):
                raise ValueError(
                    "--tool-server takes running MCP servers, such as python=http://host:8000/mcp"
                )
            found.append((match[1], match[2] or f"http://{match[3]}/sse"))
        return found
