"""A response as stores hold it, in version 1. Fields are only ever added, with defaults."""

from typing import Any, Literal

from msgspec import Struct

Status = Literal["in_progress", "completed", "incomplete", "failed", "cancelled"]


class Block(Struct, omit_defaults=True):
    """One output item. It keeps its deltas, so that any gateway can stream it again alike."""

    type: str  # the item's
    deltas: list[str] = []
    call_id: str = ""
    name: str = ""
    logprobs: list[dict[str, Any]] = []  # in the API's shape

    # Of a tool server's listing or call:
    label: str = ""
    tools: list[dict[str, Any]] = []  # in the API's shape
    sent: bool = False
    output: str | None = None  # set once, when it has ended
    failed: bool = False


class TokenCounts(Struct):
    input: int
    cached: int
    output: int
    reasoning: int


class Failure(Struct):
    code: str
    message: str


class Response(Struct, omit_defaults=True):
    """In progress, blocks are added and only the last one grows. Once ended, it is fixed."""

    id: str
    created_at: int
    status: Status
    echo: dict[str, Any]  # the request's fields that a response repeats, in the API's shape
    blocks: list[Block] = []
    usage: TokenCounts | None = None
    failure: Failure | None = None
    completed_at: int | None = None
    alive_until: float = 0.0  # if still in progress after this time, its gateway is gone
