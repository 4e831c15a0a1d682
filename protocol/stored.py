"""Responses and leases as stores hold them. Fields are only ever added, with defaults.

A response's version 2 adds namespaces, and the calls of custom tools and of a client's tool search.
Version 3 of its input adds images.
"""

from typing import Any, Literal

from msgspec import Struct

from trunkline.protocol.adapters import Adapter

Status = Literal["in_progress", "completed", "incomplete", "failed", "cancelled"]


class Block(Struct, omit_defaults=True):
    """One output item. It keeps its deltas, so that any gateway can stream it again alike."""

    type: str  # the item's
    deltas: list[str] = []
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    logprobs: list[dict[str, Any]] = []  # in the API's shape
    logprob_counts: list[int] = []  # of each delta, once there are logprobs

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


class Turn(Struct, omit_defaults=True):
    """What the model has written in one go, and the fate of the tool server's call at its end."""

    tokens: list[int] = []
    weights: str = ""  # the fingerprint of those that wrote them, as the first release computes it
    sent: bool = False
    output: str | None = None
    failed: bool = False
    fingerprint: str = ""  # of all their bytes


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
    alive_until: float = 0.0  # if still in progress after this time, nobody will carry it on
    attempt: int = 0  # the lease's, when it was last taken over; an earlier one may not write
    turns: list[Turn] = []  # behind the blocks, while it runs in the background
    weight_version: str = ""


class BackgroundRequest(Struct):
    """What another gateway needs beside the input, until the response has ended."""

    fields: dict[str, Any]  # of the body
    request_id: str
    arrived_at: float
    adapter: Adapter | None = None


class Lease(Struct):
    kind: str  # of the work
    tenant: str
    name: str  # the work's id
    deployment: str  # whose gateways can do it
    until: float
    attempt: int = 0  # counts the holders
    crashes: int = 0  # of holders, in a row
    released: bool = False  # by a holder that left in good order
    failure: str = ""  # if set, the work is only to be ended, for this reason
