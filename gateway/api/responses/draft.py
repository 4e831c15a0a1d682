"""Builds a response from a generation's events."""

import secrets
import time
from typing import Any, Literal

from gateway.api.openai.envelope import logprob_entry
from gateway.errors import ApiError
from gateway.events import (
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
from protocol.stored import Block, Failure, Response, TokenCounts


class Draft:
    def __init__(self, echo: dict[str, Any], usage: Usage) -> None:
        self.response = Response(
            f"resp_{secrets.token_hex(16)}", int(time.time()), "in_progress", echo
        )
        self._usage = usage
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
                    blocks[-1].logprobs += map(logprob_entry, self._logprobs)
                case Thought():
                    self._extend("reasoning", event.text)
                case CallOpened():
                    blocks.append(Block("function_call", call_id=event.id, name=event.name))
                case CallArguments():
                    blocks[-1].deltas.append(event.text)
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
                case CallSent():
                    blocks[-1].sent = True
                case CallReturned():
                    blocks[-1].output, blocks[-1].failed = event.text, event.failed
                case Ended():
                    self._end(event)
            self._logprobs.clear()

    def fail(self, error: ApiError) -> None:
        # Clients know only a few codes here.
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
        self.response.status = "failed"
        self.response.failure = Failure(code, error.message)
        self.response.completed_at = None
        self._count()

    def _extend(self, kind: Literal["message", "reasoning"], text: str) -> None:
        blocks = self.response.blocks
        if not blocks or blocks[-1].type != kind:
            blocks.append(Block(kind))
        blocks[-1].deltas.append(text)

    def _end(self, ended: Ended) -> None:
        response = self.response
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
