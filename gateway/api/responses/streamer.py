"""The stream of a response, made from its state, whether that is live or read from the store."""

from typing import Any

from trunkline.gateway.api.base.errors import openai_error
from trunkline.gateway.api.base.exchange import frame
from trunkline.gateway.api.responses.items import CLIENT_CALLS, SERVER_ITEMS
from trunkline.gateway.api.responses.shapes import (
    content_part,
    item_id,
    opened_item,
    output_item,
    response_object,
)
from trunkline.gateway.errors import ApiError
from trunkline.protocol.stored import Block, Response

_STEMS = {
    "message": "response.output_text",
    "reasoning": "response.reasoning_text",
    "function_call": "response.function_call_arguments",
    "custom_tool_call": "response.custom_tool_call_input",
    "mcp_call": "response.mcp_call_arguments",
}
_AT_WORK = {"web_search_call": "searching", "code_interpreter_call": "interpreting"}


class ResponseStreamer:
    """The events and their numbers depend on the response alone, not on how often it is shown."""

    def __init__(self, after: int = -1) -> None:
        self._after = after  # the client has the events up to this number
        self._number = 0
        self._frames: list[bytes] = []
        self._index = 0  # of the first block that is not done
        self._place: dict[str, Any] = {}  # names that block in its events, once it is opened
        self._deltas = 0  # how many of its deltas have been sent
        self._logprobs = 0
        self._whole = False  # whether the end of a server call's arguments has been sent

    def events(self, response: Response) -> bytes:
        """The events since the last call."""
        if not self._number:
            new = Response(response.id, response.created_at, "in_progress", response.echo)
            self._emit("response.created", response=response_object(new))
            self._emit("response.in_progress", response=response_object(new))
        running = response.status == "in_progress"
        for block in response.blocks[self._index :]:
            if not self._place:
                self._open(response, block)
            self._continue(block)
            over = not running or block is not response.blocks[-1] or block.output is not None
            if block.type in SERVER_ITEMS and (block.sent or over) and not self._whole:
                self._end_arguments(response, block)
            if over:
                self._close(response, block)
        if not running:
            # There is no event for a cancelled response.
            ending = "incomplete" if response.status == "cancelled" else response.status
            self._emit(f"response.{ending}", response=response_object(response))
        return self._take()

    def interrupt(self, error: ApiError) -> bytes:
        """Ends a stream whose response can no longer be read."""
        body = openai_error(error)
        self._after = -1
        self._emit("error", code=error.code, message=error.message, param=error.param, **body)
        return self._take()

    def _open(self, response: Response, block: Block) -> None:
        index = self._index
        self._emit(
            "response.output_item.added", output_index=index, item=opened_item(response, index)
        )
        self._place = {"item_id": item_id(response, index), "output_index": index}
        if block.type in SERVER_ITEMS:
            self._emit(f"response.{block.type}.in_progress", **self._place)
        elif block.type not in CLIENT_CALLS:
            self._place["content_index"] = 0
            part = content_part(Block(block.type))
            self._emit("response.content_part.added", **self._place, part=part)

    def _continue(self, block: Block) -> None:
        if block.type not in _STEMS:
            return
        kind = f"{_STEMS[block.type]}.delta"
        counts = block.logprob_counts  # an earlier release stored none
        for k, delta in enumerate(block.deltas[self._deltas :], self._deltas):
            if block.type == "message":
                end = self._logprobs + counts[k] if counts else len(block.logprobs)
                logprobs, self._logprobs = block.logprobs[self._logprobs : end], end
                self._emit(kind, **self._place, delta=delta, logprobs=logprobs)
            else:
                self._emit(kind, **self._place, delta=delta)
        self._deltas = len(block.deltas)

    def _end_arguments(self, response: Response, block: Block) -> None:
        self._whole, item = True, output_item(response, self._index)
        if block.type == "mcp_call":
            self._emit(f"{_STEMS[block.type]}.done", **self._place, arguments=item["arguments"])
        elif block.type == "code_interpreter_call":
            self._emit(f"response.{block.type}_code.delta", **self._place, delta=item["code"])
            self._emit(f"response.{block.type}_code.done", **self._place, code=item["code"])
        if block.sent and block.type in _AT_WORK:
            self._emit(f"response.{block.type}.{_AT_WORK[block.type]}", **self._place)

    def _close(self, response: Response, block: Block) -> None:
        kind, item = f"{_STEMS.get(block.type)}.done", output_item(response, self._index)
        if block.type in SERVER_ITEMS:
            if item["status"] == "completed":
                self._emit(f"response.{block.type}.completed", **self._place)
            elif block.type == "mcp_call":  # the others have no such event
                self._emit("response.mcp_call.failed", **self._place)
        elif block.type == "function_call":
            self._emit(kind, **self._place, name=block.name, arguments=item["arguments"])
        elif block.type == "custom_tool_call":
            self._emit(kind, **self._place, input=item["input"])
        elif block.type not in CLIENT_CALLS:
            [part] = item["content"]
            scores = {"logprobs": block.logprobs} if block.type == "message" else {}
            self._emit(kind, **self._place, text=part["text"], **scores)
            self._emit("response.content_part.done", **self._place, part=part)
        self._emit("response.output_item.done", output_index=self._index, item=item)
        self._index += 1
        self._place, self._deltas, self._logprobs, self._whole = {}, 0, 0, False

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._number > self._after:
            event = {"type": kind, "sequence_number": self._number, **fields}
            self._frames.append(frame(event, kind))
        self._number += 1

    def _take(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)
