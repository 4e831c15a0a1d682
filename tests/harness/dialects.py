"""What the tests of Responses and Messages share, with the SDKs' own types as the judge."""

from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

# Small and bounded, so that a random model fills it in quickly.
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "hot": {"type": "boolean"}},
    "required": ["city", "hot"],
    "additionalProperties": False,
}
_STREAMED = {
    "function_call": "arguments",
    "mcp_call": "arguments",
    "custom_tool_call": "input",
    "code_interpreter_call": "code",
}
_EVENT = TypeAdapter(ResponseStreamEvent)


def check_life_cycle(events):
    """Check a whole Responses stream, given as dicts, and return its last response."""
    for event in events:
        _EVENT.validate_python(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    created, started, *middle, last = events
    assert (created["type"], started["type"]) == ("response.created", "response.in_progress")
    assert created["response"]["output"] == []
    response = last["response"]
    assert last["type"] == f"response.{response['status'].replace('cancelled', 'incomplete')}"
    indices = [event["output_index"] for event in middle]
    assert indices == sorted(indices)
    assert set(indices) == set(range(len(response["output"])))
    for index, item in enumerate(response["output"]):
        added, *inner, done = [event for event in middle if event["output_index"] == index]
        assert (added["type"], added["item"]["id"]) == ("response.output_item.added", item["id"])
        assert (done["type"], done["item"]) == ("response.output_item.done", item)
        assert item["status"] != "in_progress"
        assert {event["item_id"] for event in inner} <= {item["id"]}
        assert inner or item["type"] == "tool_search_call"  # which has no events of its own
        text = "".join(event.get("delta", "") for event in inner)
        if field := _STREAMED.get(item["type"]):
            assert [event[field] for event in inner if field in event] == [text] == [item[field]]
        elif "content" in item:
            assert text == inner[-2]["text"] == item["content"][0]["text"]
            assert inner[-1]["part"] == item["content"][0]
    return response
