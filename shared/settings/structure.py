"""Settings of tool calls, reasoning and grammars."""

from dataclasses import dataclass

from shared.settings.declare import setting


@dataclass(frozen=True)
class StructureSettings:
    tool_call_parser: str | None = setting(None, "The tool format. Default: from the template.")
    reasoning_parser: str | None = setting(None, "The reasoning format. Default: from the template.")
