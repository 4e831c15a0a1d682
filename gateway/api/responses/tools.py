"""The tools that a Responses request declares, under the flat names that the model knows."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from trunkline.gateway.api.base.body import convert
from trunkline.gateway.api.base.errors import required, unsupported_type
from trunkline.gateway.api.base.tools import custom_tool, lacking
from trunkline.gateway.api.responses.server_tools import SERVER_KINDS, chosen_name, read_server
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import InputGrammar, ServerTools, Tool, ToolChoice
from trunkline.gateway.structure.answers import MAX_TOOLS
from trunkline.gateway.tools.toolbox import BUILT_IN
from trunkline.protocol.responses import ClientTool, Function, Json, ResponsesBody

SEARCH = "tool_search"
_DEFAULT_NAMESPACE = "functions"
_MAX_NAMESPACE = 120  # a flat name has up to 128 characters
_CALL_ITEMS = {"function": "function_call", "custom": "custom_tool_call"}
# OpenAI runs these itself, and no tool server stands in for them.
_HOSTED = ("file_search", "image_generation", "programmatic_tool_calling", "clock", SEARCH)
_SUPPORTED = "function, custom, namespace, tool_search, mcp, web_search and code_interpreter"


class Callee(NamedTuple):
    """A tool as its client knows it."""

    item_type: str  # of its calls
    name: str
    namespace: str = ""


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name


class ResponsesTools:
    def __init__(self, has_server: Callable[[str], bool]) -> None:
        self.tools: dict[str, Tool] = {}
        self.callees: dict[str, Callee] = {}
        self.servers: dict[tuple[str, str], ServerTools] = {}
        self.left_out: list[str] = []  # the types of hosted tools
        self._has_server = has_server

    def add(self, given: list[Json], field: str, *, late: bool = False) -> list[Tool]:
        """Returns the client's own tools. `late` ones are declared inside the conversation."""
        searchable = not late and any(map(_is_client_search, given))
        added: dict[str, Tool] = {}
        servers = set()
        for k, fields in enumerate(given):
            at, kind = f"{field}[{k}]", _type(fields)
            if self._lacks(fields):
                self.left_out.append(kind)
            elif kind in SERVER_KINDS:
                server = read_server(fields, at)
                if (key := (server.kind, server.label)) in servers:
                    raise ApiError(f"`{field}` names the same tool server twice.", param=field)
                servers.add(key)
                self.servers[key] = server
            else:
                for tool, callee in _client_tools(convert(fields, ClientTool, at), at, searchable):
                    if tool.name in added:
                        raise ApiError(f"Two tools have the name `{tool.name[:128]}`.", param=field)
                    _check_count(len(added) + 1, field)
                    earlier = self.tools.get(tool.name)
                    added[tool.name] = replace(tool, late=earlier.late if earlier else late)
                    self.callees[tool.name] = callee
        self.tools |= added
        _check_count(len(self.tools), field)
        return list(added.values())

    def choice(self, body: ResponsesBody) -> ToolChoice:
        choice, parallel = body.tool_choice or "auto", body.parallel_tool_calls is not False
        if isinstance(choice, str):
            if choice == "required" and self.left_out and not (self.tools or self.servers):
                raise lacking(self.left_out[0])
            return ToolChoice(choice, parallel=parallel)
        if choice.type != "allowed_tools":
            fields = msgspec.to_builtins(choice)
            if self._lacks(fields):
                raise lacking(choice.type)
            return ToolChoice("required", self._named(fields, "tool_choice"), parallel=False)
        at = "tool_choice.tools"
        given = required(choice.tools, at)
        _check_count(len(given), at)
        kept = [(f"{at}[{k}]", tool) for k, tool in enumerate(given) if not self._lacks(tool)]
        if choice.mode == "required" and given and not kept:
            raise lacking(_type(given[0]))
        names = tuple(name for place, tool in kept for name in self._named(tool, place))
        return ToolChoice(choice.mode or "auto", names, parallel, lasting=True)

    def _lacks(self, fields: Json) -> bool:
        kind = _type(fields)
        if kind == SEARCH:  # `tool_choice` names it without its `execution`
            return not (_is_client_search(fields) or SEARCH in self.tools)
        if (server := SERVER_KINDS.get(kind)) in BUILT_IN:
            # A search of cached pages only is nothing that a tool server offers.
            offline = fields.get("external_web_access") is False
            return offline or not self._has_server(BUILT_IN[server][0])
        return kind in _HOSTED

    def _named(self, fields: Json, at: str) -> tuple[str, ...]:
        if _type(fields) in SERVER_KINDS:
            return (chosen_name(fields, at),)
        tool = convert(fields, ClientTool, at)
        if tool.type == SEARCH:
            return (SEARCH,)
        if tool.type not in (None, "namespace", *_CALL_ITEMS):
            raise unsupported_type(tool.type or "", at, _SUPPORTED)
        name, callees = required(tool.name, f"{at}.name"), self.callees.items()
        if tool.type == "namespace":
            return tuple(flat for flat, callee in callees if callee.namespace == name) or (name,)
        if tool.namespace or name in self.tools:
            return (flat_name(name, tool.namespace),)
        return tuple(flat for flat, callee in callees if callee.name == name) or (name,)


def echoed(given: list[Json]) -> list[Json | Function]:
    """A response repeats a function with all its fields, as SDKs expect."""
    return [convert(tool, Function) if _type(tool) == "function" else tool for tool in given]


def _client_tools(tool: ClientTool, at: str, searchable: bool) -> Iterator[tuple[Tool, Callee]]:
    """A deferred tool waits for the client's search to find it, if there is one."""
    if tool.type == SEARCH:
        yield Tool(SEARCH, tool.description, tool.parameters), Callee("tool_search_call", SEARCH)
        return
    namespace, about, members = "", "", [(tool, at)]
    if tool.type == "namespace":
        namespace = required(tool.name, f"{at}.name")
        if len(namespace) > _MAX_NAMESPACE:
            raise ApiError(f"`{at}.name` is over {_MAX_NAMESPACE} characters.", param=f"{at}.name")
        about = f"\n\nOf the {namespace} tools: {tool.description}" if tool.description else ""
        places = ((one, f"{at}.tools[{k}]") for k, one in enumerate(tool.tools or ()))
        members = [(convert(one, ClientTool, place), place) for one, place in places]
    for member, place in members:
        kind = member.type or "function"
        if kind not in _CALL_ITEMS:
            raise unsupported_type(kind, place, "function and custom" if namespace else _SUPPORTED)
        if member.defer_loading and searchable:
            continue
        name = required(member.name, f"{place}.name")
        description = f"{member.description or ''}{about}".lstrip() if about else member.description
        about = ""  # once is enough
        flat = flat_name(name, namespace)
        if kind == "custom":
            made = custom_tool(flat, description, _grammar(member, place))
        else:
            made = Tool(flat, description, member.parameters, bool(member.strict))
        yield made, Callee(_CALL_ITEMS[kind], name, namespace)


def _grammar(tool: ClientTool, at: str) -> InputGrammar | None:
    if tool.format is None or tool.format.type == "text":
        return None
    return InputGrammar(
        required(tool.format.syntax, f"{at}.format.syntax"),
        required(tool.format.definition, f"{at}.format.definition"),
    )


def _check_count(count: int, field: str) -> None:
    if count > MAX_TOOLS:
        raise ApiError(f"`{field}` may hold at most {MAX_TOOLS} tools.", param=field)


def _is_client_search(fields: Json) -> bool:
    return _type(fields) == SEARCH and fields.get("execution") == "client"


def _type(fields: Json) -> str:
    return str(fields.get("type") or "function")
