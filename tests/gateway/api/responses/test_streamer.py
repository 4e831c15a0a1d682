"""Every answer, however it is split and however it ends, makes a sound stream."""

import json

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness.dialects import check_life_cycle
from trunkline.gateway.api.responses.builder import ResponseBuilder
from trunkline.gateway.api.responses.items import check_items, to_messages
from trunkline.gateway.api.responses.request import ResponsesRequest
from trunkline.gateway.api.responses.streamer import ResponseStreamer
from trunkline.gateway.api.responses.tools import ResponsesTools
from trunkline.gateway.errors import ApiError
from trunkline.gateway.events import CallArguments, CallOpened, Ended, Text, Thought, Usage
from trunkline.gateway.images.marks import ImageSources
from trunkline.gateway.request import Caller
from trunkline.protocol.responses import Item
from trunkline.protocol.stored import Response

PIECES = st.lists(
    st.sampled_from(["a", " é", "\n\ndata: x\n\n", '"', "😀"]), min_size=1, max_size=3
)
RUNS = st.lists(st.tuples(st.sampled_from([Text, Thought, CallOpened]), PIECES), max_size=5)
STATUSES = {"stop": "completed", "length": "incomplete", "abort": "cancelled", None: "failed"}


def events_of(runs):
    for index, (kind, pieces) in enumerate(runs):
        if kind is CallOpened:
            yield CallOpened(0, index, f"call_{index}", "f")
            yield from (CallArguments(0, index, piece) for piece in pieces)
        else:
            yield from (kind(0, piece) for piece in pieces)


def parse(data):
    frames = [frame.split("\n") for frame in data.decode().split("\n\n")[:-1]]
    events = [json.loads(line.removeprefix("data: ")) for _, line in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    return events


@settings(derandomize=True, deadline=None, max_examples=60)
@given(RUNS, st.sampled_from(list(STATUSES)), st.randoms(use_true_random=False))
def test_streams_are_whole_and_resume_anywhere(runs, reason, random):
    builder = ResponseBuilder(
        ResponsesRequest({"input": "x"}, Caller("id")).echo("model"), Usage(), {}
    )
    streamer, data = ResponseStreamer(), b""
    for event in events_of(runs):
        builder.add([event])
        if random.random() < 0.5:
            data += streamer.events(builder.response)
    if reason:
        builder.add([Ended(0, reason)])
    else:
        builder.fail(ApiError("lost", status=503))
    events = parse(data + streamer.events(builder.response))
    response = check_life_cycle(events)
    assert response["status"] == STATUSES[reason]

    stored = msgspec.json.decode(msgspec.json.encode(builder.response), type=Response)
    after = random.randrange(-1, len(events))
    assert parse(ResponseStreamer(after).events(stored)) == events[after + 1 :]

    # Sent back as input, the items make one assistant turn that has lost nothing.
    items = check_items(msgspec.convert(response["output"], list[Item]))
    messages = to_messages(None, items, ResponsesTools(bool), ImageSources())
    calls = [(call.id, call.arguments) for message in messages for call in message.calls]
    assert calls == [(f"call_{k}", "".join(p)) for k, (t, p) in enumerate(runs) if t is CallOpened]
    for kind, text in (
        (Text, [m.content for m in messages]),
        (Thought, [m.reasoning for m in messages]),
    ):
        said = "".join("".join(pieces) for own, pieces in runs if own is kind)
        assert "".join(filter(None, text)).replace("\n", "") == said.replace("\n", "")
    assert len(messages) == (1 if response["output"] else 0)
