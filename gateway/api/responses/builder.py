"""Builds a response from a generation's events."""

import secrets
import time
from typing import Any, Literal

from msgspec.structs import replace

from trunkline.gateway.api.base.tools import InputReader
from trunkline.gateway.api.openai.envelope import logprob_entry
from trunkline.gateway.api.responses.tools import Callee
from trunkline.gateway.errors import ApiError
from trunkline.gateway.events import (
    CallArguments,
    CallOpened,
    CallReturned,
    CallSent,
    Ended,
    Event,
    Logprobs,
    ServerCallOpened,
    Text,
    Thought,
    TokenLogprob,
    ToolsListed,
    Usage,
)
from trunkline.protocol.stored import Block, Failure, Response, TokenCounts


class ResponseBuilder:
    def __init__(self, echo: dict[str, Any], usage: Usage, callees: dict[str, Callee]) -> None:
        self.response = Response(
            f"resp_{secrets.token_hex(16)}", int(time.time()), "in_progress", echo
        )
        self._usage = usage
        self._callees = callees
        self._input: InputReader | None = None  # of the last call, if it is a custom tool's
        self._logprobs: list[TokenLogprob] = []  # of tokens whose text has not come yet

    def add(self, events: list[Event]) -> None:
        blocks = self.response.blocks
        for event in events:
            match event:
                case Logprobs():
                    self._logprobs += event.tokens
                    continue
                case Text():
                    self._extend("message", event.text)
                    _score(blocks[-1], list(map(logprob_entry, self._logprobs)))
                case Thought():
                    self._extend("reasoning", event.text)
                case CallOpened():
                    kind, name, namespace = self._callees.get(event.name) or Callee(
                        "function_call", event.name
                    )
                    blocks.append(Block(kind, call_id=event.id, name=name, namespace=namespace))
                    self._input = InputReader() if kind == "custom_tool_call" else None
                case CallArguments():
                    if text := self._input.feed(event.text) if self._input else event.text:
                        blocks[-1].deltas.append(text)
                case ToolsListed():
                    tools = [
                        {"name": t.name, "description": t.description, "input_schema": t.parameters}
                        for t in event.tools
                    ]
                    blocks.append(
                        Block("mcp_list_tools", label=event.label, tools=tools, output="")
                    )
                case ServerCallOpened():
                    blocks.append(Block(f"{event.kind}_call", name=event.name, label=event.label))
                    self._input = None
                case CallSent():
                    blocks[-1].sent = True
                case CallReturned():
                    blocks[-1].output, blocks[-1].failed = event.text, event.failed
                case Ended():
                    self._end(event)
            self._logprobs.clear()

    def continue_from(self, saved: Response) -> None:
        """Become `saved`, whose events have just been added again, in other pieces and perhaps with
        more after them. What clients may have heard of it stays as it is."""
        response = self.response
        for index, old in enumerate(saved.blocks):
            new = response.blocks[index] if index < len(response.blocks) else Block("")
            heard, text = "".join(old.deltas), "".join(new.deltas)
            rest = text[len(heard) :] if old is saved.blocks[-1] else ""
            if (new.type, new.name, text) != (old.type, old.name, heard + rest):
                raise ApiError("This gateway reads its tokens differently.")
            if rest:
                old.deltas.append(rest)
                _score(old, new.logprobs)  # replayed tokens bring none
            if old.output is None:
                old.sent, old.output, old.failed = old.sent or new.sent, new.output, new.failed
            response.blocks[index] = old
        response.id, response.created_at = saved.id, saved.created_at
        response.attempt = saved.attempt

    def fail(self, error: ApiError) -> None:
        self.response.status = "failed"
        self.response.failure = _failure(error)
        self.response.completed_at = None
        self._count()

    def _extend(self, kind: Literal["message", "reasoning"], text: str) -> None:
        blocks = self.response.blocks
        if not blocks or blocks[-1].type != kind:
            blocks.append(Block(kind))
        blocks[-1].deltas.append(text)

    def _end(self, ended: Ended) -> None:
        response = self.response
        response.weight_version = ended.version.get("weight_version", "")
        if ended.reason == "abort":
            response.status = "cancelled"
        elif ended.reason == "length":
            response.status = "incomplete"
        else:
            response.status = "completed"
            response.completed_at = int(time.time())
            # An empty answer is still a turn of the conversation.
            if not response.blocks or response.blocks[-1].label:
                response.blocks.append(Block("message"))
        self._count()

    def _count(self) -> None:
        usage = self._usage
        self.response.usage = TokenCounts(
            usage.prompt_tokens,
            usage.cached_tokens,
            usage.completion_tokens,
            usage.reasoning_tokens,
        )


def failed(response: Response, error: ApiError) -> Response:
    return replace(response, status="failed", failure=_failure(error), turns=[])


def _failure(error: ApiError) -> Failure:
    # Clients know only a few codes here.
    code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
    return Failure(code, error.message)


def _score(block: Block, logprobs: list[dict[str, Any]]) -> None:
    """Give these to the block's last delta."""
    block.logprobs += logprobs
    if block.logprobs:
        counts = block.logprob_counts
        counts += [0] * (len(block.deltas) - 1 - len(counts)) + [len(logprobs)]
