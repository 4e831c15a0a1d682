"""The one stream of events that every dialect encodes. `choice` counts as in `Request.prompts`."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from trunkline.gateway.request import ServerKind, Tool


class Text(Struct, gc=False):
    choice: int
    text: str


class Thought(Struct, gc=False):
    choice: int
    text: str


class CallOpened(Struct, gc=False):
    choice: int
    index: int  # counts this choice's calls from 0
    id: str
    name: str


class CallArguments(Struct, gc=False):
    """The next piece of the JSON arguments of the call last opened."""

    choice: int
    index: int
    text: str


class ToolsListed(Struct):
    choice: int
    label: str  # a tool server's
    tools: list[Tool]


class ServerCallOpened(Struct):
    """A call that the gateway makes itself. Its arguments follow, then the next two events."""

    choice: int
    kind: ServerKind
    label: str
    name: str


class CallSent(Struct):
    choice: int


class CallReturned(Struct):
    choice: int
    text: str
    failed: bool


class TokenLogprob(Struct, gc=False):
    id: int
    data: bytes  # the token's exact bytes, which may be part of a character
    value: float | None  # None for a prompt's first token
    top: Sequence["TokenLogprob"] = ()
    scored: Sequence["TokenLogprob"] = ()  # those that the request names
    rank: int = 0  # from 1, if it was asked for


class Logprobs(Struct):
    choice: int
    tokens: list[TokenLogprob]
    of_prompt: bool = False


class Ended(Struct):
    """A choice's last event."""

    choice: int
    reason: Literal["stop", "length", "tool_calls", "abort"]
    matched_stop: str | int | None = None  # the stop string or token id
    versions: Sequence[tuple[int, str]] = ()  # of the weights that wrote it, each from a token on

    @property
    def version(self) -> dict[str, str]:
        """As a field of an answer, if a worker has had it."""
        return {"weight_version": self.versions[-1][1]} if self.versions else {}

    @property
    def all_versions(self) -> dict[str, object]:
        if len(self.versions) < 2:
            return {**self.version}
        spans = [{"version": version, "start": start} for start, version in self.versions]
        return {**self.version, "weight_versions": spans}


class Usage(Struct):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0  # reasoning included
    reasoning_tokens: int = 0


Content = Text | Thought | CallOpened | CallArguments
Event = Content | Logprobs | Ended | ToolsListed | ServerCallOpened | CallSent | CallReturned
