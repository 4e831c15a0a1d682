"""The kinds of tool that models do not know, put as the functions and text that they do."""

import codecs
import json
import logging
import re
from collections.abc import Iterable

from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import CUSTOM_INPUT, Caller, InputGrammar, PastCall, Tool
from trunkline.gateway.structure.calls.prompting import describe_tool

log = logging.getLogger(__name__)

_BEFORE_INPUT = re.compile(r'[^:]*:\s*"')
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*+')
_SYNTAXES = {"lark": "Lark grammar", "regex": "regular expression"}


def custom_tool(name: str, description: str | None, grammar: InputGrammar | None) -> Tool:
    """A tool that takes free text is a function of one string."""
    about = "The tool's whole input, as plain text."
    if grammar:
        about += f" It must match this {_SYNTAXES[grammar.syntax]}:\n{grammar.definition}"
    parameters = {
        "type": "object",
        "properties": {CUSTOM_INPUT: {"type": "string", "description": about}},
        "required": [CUSTOM_INPUT],
        "additionalProperties": False,
    }
    return Tool(name, description, parameters, strict=True, grammar=grammar)


def custom_call(call_id: str, name: str, text: str) -> PastCall:
    return PastCall(call_id, name, json.dumps({CUSTOM_INPUT: text}, ensure_ascii=False))


class InputReader:
    """Takes a custom tool's input out of its call's JSON arguments, which arrive in pieces."""

    def __init__(self) -> None:
        self._unread = ""
        self._inside = False
        # Two escapes may spell one character, and arrive apart.
        self._pairs = codecs.getincrementaldecoder("utf-16-le")("replace")

    def feed(self, piece: str) -> str:
        self._unread += piece
        if not self._inside:
            if not (opening := _BEFORE_INPUT.match(self._unread)):
                return ""
            self._unread, self._inside = self._unread[opening.end() :], True
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole is not None  # it may be empty
        self._unread = self._unread[whole.end() :]
        units = json.loads(f'"{whole[0]}"', strict=False).encode("utf-16-le", "surrogatepass")
        return self._pairs.decode(units, final=self._unread.startswith('"'))


def announcement(tools: Iterable[Tool]) -> str:
    """Describes tools where they join a conversation, so that what came before stays cached."""
    return "\n".join(["You can now call these tools too:", *map(describe_tool, tools)])


def note_left_out(kinds: Iterable[str], caller: Caller) -> None:
    if listed := ", ".join(sorted({repr(kind[:50]) for kind in kinds})):
        log.info("Request %s runs without %s, which this server lacks", caller.request_id, listed)


def lacking(kind: str) -> ApiError:
    return ApiError(
        f"`tool_choice` demands the hosted tool {kind[:100]!r}, which this server lacks. Declare "
        "a tool that the client runs instead.",
        param="tool_choice",
        code="unsupported_value",
    )
