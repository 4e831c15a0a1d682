"""Encodes a generation as one Anthropic message, or as the stream that builds it."""

import secrets
from typing import Any

import orjson

from trunkline.gateway.api.base.errors import anthropic_error
from trunkline.gateway.api.base.exchange import frame
from trunkline.gateway.errors import ApiError
from trunkline.gateway.events import CallArguments, CallOpened, Ended, Event, Text, Thought, Usage
from trunkline.gateway.prompt.arguments import whole_object
from trunkline.protocol.anthropic import MessagesBody

# Clients insist on a signature and send it back. Nothing here needs to verify one.
_SIGNATURE = "dHJ1bmtsaW5l"
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
_DELTA = (
    b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":%b}\n\n'
)


class Reply:
    def __init__(self, body: MessagesBody, model: str, usage: Usage) -> None:
        self._body = body
        self._usage = usage
        self._head = {
            "id": f"msg_{secrets.token_hex(16)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._hides_thoughts = body.thinking is not None and body.thinking.display == "omitted"
        self._blocks: list[dict[str, Any]] = []  # each as it was when it started
        self._stop: dict[str, Any] = {"stop_reason": None, "stop_sequence": None}

    def whole(self, events: list[Event]) -> dict[str, Any]:
        texts: list[list[str]] = []
        for event in events:
            if self._starts_block(event):
                texts.append([])
            if text := self._text(event):
                texts[-1].append(text)
        return self._message(list(map(_filled, self._blocks, map("".join, texts))))

    def opening(self) -> bytes:
        return _event("message_start", message=self._message([]))

    def encode(self, events: list[Event]) -> bytes:
        data = b""
        for event in events:
            if self._starts_block(event):
                index = len(self._blocks) - 1
                data += self._stop_block(index - 1)
                data += _event("content_block_start", index=index, content_block=self._blocks[-1])
            if text := self._text(event):
                kind, field = _DELTAS[self._blocks[-1]["type"]]
                data += _DELTA % (len(self._blocks) - 1, orjson.dumps({"type": kind, field: text}))
        return data

    def closing(self) -> bytes:
        return (
            self._stop_block(len(self._blocks) - 1)
            + _event("message_delta", delta=self._stop, usage=self._counts())
            + _event("message_stop")
        )

    def failure(self, error: ApiError) -> bytes:
        return frame(anthropic_error(error), "error")

    def _starts_block(self, event: Event) -> bool:
        """Note what the event begins or ends."""
        current = self._blocks[-1]["type"] if self._blocks else None
        block: dict[str, Any] | None = None
        match event:
            case Text() if current != "text":
                block = {"type": "text", "text": ""}
            case Thought() if current != "thinking":
                block = {"type": "thinking", "thinking": "", "signature": ""}
            case CallOpened():
                block = {"type": "tool_use", "id": event.id, "name": event.name, "input": {}}
            case Ended():
                stop = event.matched_stop if isinstance(event.matched_stop, str) else None
                self._stop = {"stop_reason": self._stop_reason(event), "stop_sequence": stop}
                self._stop |= event.version
        if block:
            self._blocks.append(block)
        return block is not None

    def _text(self, event: Event) -> str:
        if isinstance(event, Thought):
            return "" if self._hides_thoughts else event.text
        return event.text if isinstance(event, Text | CallArguments) else ""

    def _stop_block(self, index: int) -> bytes:
        if index < 0:
            return b""
        stop = _event("content_block_stop", index=index)
        if self._blocks[index]["type"] != "thinking":
            return stop
        signature = orjson.dumps({"type": "signature_delta", "signature": _SIGNATURE})
        return _DELTA % (index, signature) + stop

    def _stop_reason(self, ended: Ended) -> str:
        if ended.reason == "tool_calls":
            return "tool_use"
        if ended.reason == "stop":
            return "stop_sequence" if isinstance(ended.matched_stop, str) else "end_turn"
        if ended.reason == "length" and self._usage.completion_tokens < (
            self._body.max_tokens or 0
        ):
            return "model_context_window_exceeded"
        return "max_tokens"  # also after an abort: it is the reason that says "cut off"

    def _message(self, content: list[dict[str, Any]]) -> dict[str, Any]:
        return {**self._head, "content": content, **self._stop, "usage": self._counts()}

    def _counts(self) -> dict[str, Any]:
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # clients add the two
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _filled(block: dict[str, Any], text: str) -> dict[str, Any]:
    if block["type"] == "tool_use":
        return block | {"input": orjson.Fragment(whole_object(text))}  # numbers keep every digit
    if block["type"] == "thinking":
        return block | {"thinking": text, "signature": _SIGNATURE}
    return block | {"text": text}


def _event(kind: str, **fields: Any) -> bytes:
    return frame({"type": kind, **fields}, kind)
