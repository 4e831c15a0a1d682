"""Anthropic's stream helper rebuilds exactly the unstreamed message, wherever it is cut off."""

import json

import orjson
import pytest
from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from trunkline.gateway.api.messages.reply import Reply
from trunkline.gateway.events import CallArguments, CallOpened, Ended, Text, Thought, Usage
from trunkline.gateway.prompt.arguments import whole_object
from trunkline.protocol.anthropic import MessagesBody, Thinking

EVENT = TypeAdapter(RawMessageStreamEvent)
ARGUMENTS = r'{"a": [1, {"b": "x\"]},\\"}, [], "y"], "c": -12.5e3, "d": true, "e": {}, "f": null}'


def both_ways(events, **fields):
    def reply():
        return Reply(MessagesBody([], max_tokens=9, **fields), "m", Usage(40, 16, 9, 2))

    streamed = reply()
    data = streamed.opening() + b"".join(streamed.encode([event]) for event in events)
    snapshot, buffers = None, {}
    for frame in (data + streamed.closing()).split(b"\n\n")[:-1]:
        event = EVENT.validate_json(frame.partition(b"\ndata: ")[2])
        assert frame.startswith(b"event: %b\n" % event.type.encode())
        snapshot = accumulate_event(event=event, current_snapshot=snapshot, json_bufs=buffers)
    whole = Message.model_validate_json(orjson.dumps(reply().whole(events)))
    dump = {"exclude": {"id"}, "exclude_none": True, "warnings": False}
    assert snapshot.model_dump(**dump) == whole.model_dump(**dump)
    return whole


def test_every_cut_of_a_call():
    for end in range(len(ARGUMENTS) + 1):
        call = [CallOpened(0, 0, "id", "f"), *(CallArguments(0, 0, c) for c in ARGUMENTS[:end])]
        message = both_ways([*call, Ended(0, "length")])
        assert message.stop_reason == "max_tokens"
    assert message.content[0].input == json.loads(ARGUMENTS)


@pytest.mark.parametrize(("display", "thought"), [(None, "Hm\n\nm"), ("omitted", "")])
def test_blocks_keep_their_order(display, thought):
    events = [Thought(0, "Hm\n\n"), Thought(0, "m"), Text(0, "A"), Text(0, "nd")]
    events += [CallOpened(0, 0, "1", "f"), CallOpened(0, 1, "2", "f"), Text(0, "so")]
    thinking = Thinking("adaptive", display=display)
    message = both_ways([*events, Ended(0, "tool_calls")], thinking=thinking)
    assert [b.type for b in message.content] == ["thinking", "text", "tool_use", "tool_use", "text"]
    assert (message.content[0].thinking, message.content[1].text) == (thought, "And")
    assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (24, 16)


@pytest.mark.parametrize("text", ["", "[1]", "3", "}{", '{"a" 1 2', "{" * 5000, '{"a":' * 5000])
def test_input_is_an_object_whatever_was_said(text):
    assert whole_object(text) == "{}"
