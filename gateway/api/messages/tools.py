"""The tools of a Messages request, some of which join or leave as the conversation goes on."""

from msgspec.structs import replace

from trunkline.gateway.api.base.body import convert
from trunkline.gateway.api.base.errors import required, unsupported_type
from trunkline.gateway.api.base.tools import announcement, lacking
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Tool, ToolChoice
from trunkline.protocol.anthropic import ChosenTool, ContentBlock, ToolChange, ToolDefinition

# Anthropic runs these itself. A type goes on with the date of its version.
_SEARCH = "tool_search_tool_"
_HOSTED = ("web_search_", "web_fetch_", "code_execution_", "advisor_", _SEARCH)


class MessagesTools:
    def __init__(self, given: list[ToolDefinition], choice: ChosenTool | None) -> None:
        self.tools: dict[str, Tool] = {}
        self.left_out: dict[str | None, str] = {}  # the types of hosted tools, by name
        self._choice = choice or ChosenTool("auto")
        self._deferred: dict[str, Tool] = {}  # until the conversation refers to them
        self._removed: set[str] = set()
        # Without Anthropic's own search, the model could never find the tools that wait for it.
        findable = not any((tool.type or "").startswith(_SEARCH) for tool in given)
        for k, definition in enumerate(given):
            if tool := self._read(definition, f"tools[{k}]"):
                if tool.name in self.tools or tool.name in self._deferred:
                    raise ApiError(f"Two tools have the name `{tool.name[:128]}`.", param="tools")
                if definition.defer_loading and findable:
                    self._deferred[tool.name] = replace(tool, late=True)
                else:
                    self.tools[tool.name] = tool

    def load(self, name: str) -> str:
        """Make a tool callable. Returns what tells the model so, which describes it only once."""
        self._removed.discard(name)
        if name in self._deferred:
            self.tools[name] = self._deferred.pop(name)
            return announcement([self.tools[name]])
        # A client may have lost a tool, with its server, since it was referred to.
        return f"You can call the tool {name}." if name in self.tools else _withdrawal(name)

    def change(self, block: ContentBlock, at: str) -> str:
        """Obey a `tool_addition` or a `tool_removal`. Returns what tells the model of it."""
        at = f"{at}.tool"
        change = convert(required(block.tool, at), ToolChange, at)
        if change.type == "tool_definition":
            at = f"{at}.definition"
            if (tool := self._read(required(change.definition, at), at)) is None:
                return ""
            late = tool.name not in self.tools or self.tools[tool.name].late
            self._deferred[tool.name] = replace(tool, late=late)
            return self.load(tool.name)
        name = required(change.name, f"{at}.name")
        if block.type == "tool_addition":
            return self.load(name)
        self._removed.add(name)
        return _withdrawal(name)

    def choice(self) -> ToolChoice:
        """Call it last, since it loads a deferred tool that is demanded."""
        choice = self._choice
        if choice.type == "tool":
            name = required(choice.name, "tool_choice.name")
            if name in self.left_out:
                raise lacking(self.left_out[name])
            if name in self._removed:
                raise ApiError("`tool_choice` names a tool that was removed.", param="tool_choice")
            if name in self._deferred:
                self.tools[name] = replace(self._deferred.pop(name), late=False)
            return ToolChoice("required", (name,), parallel=False)
        if choice.type == "any" and self.left_out and not self.tools:
            raise lacking(min(self.left_out.values()))
        kept = tuple(name for name in self.tools if name not in self._removed)
        return ToolChoice(
            "required" if choice.type == "any" else choice.type,
            kept if self._removed else None,
            parallel=not choice.disable_parallel_tool_use,
        )

    def _read(self, tool: ToolDefinition, at: str) -> Tool | None:
        if tool.type and tool.type.startswith(_HOSTED):
            self.left_out[tool.name] = tool.type
            return None
        if tool.type and tool.type != "custom":
            raise unsupported_type(tool.type, at, "only tools with their own `input_schema`")
        name = required(tool.name, f"{at}.name")
        return Tool(name, tool.description, tool.input_schema, bool(tool.strict))


def _withdrawal(name: str) -> str:
    return f"The tool {name} can no longer be called."
