"""Values that Anthropic's SDK can send get the meaning that its types give them."""

import pytest

from trunkline.gateway.api.messages.request import read_request
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import UNREADABLE, Caller, Reasoning

HELLO = [{"role": "user", "content": "Hello"}]


def request_of(**fields):
    return read_request({"messages": HELLO, **fields}, Caller("test"))[1]


def test_thinking_between_tools_is_thinking_off():
    assert request_of(thinking={"type": "between_tools"}).reasoning == Reasoning("none")


@pytest.mark.parametrize(
    ("state", "text"),
    [
        ({"is_error": True}, "Error: no"),
        ({"status": "failed"}, "Error: no"),
        ({"status": "completed"}, "no"),
    ],
)
def test_the_model_learns_that_a_call_failed(state, text):
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "no", **state}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert request_of(messages=HELLO + turns).prompts[0].messages[-1].content == text


SEARCH = {"name": "search"}
DEFERRED = [{"name": name, "description": f"Does {name}.", "defer_loading": True} for name in "ab"]
WEB = {"type": "web_search_20250305", "name": "web"}


def returned(*content):
    call = {"type": "tool_use", "id": "c", "name": "search", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": list(content)}
    return [*HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


def offered(conversation):
    return {tool.name: tool.late for tool in conversation.tools}


def test_a_deferred_tool_is_described_once_where_it_is_referred_to():
    assert offered(request_of(tools=[SEARCH, *DEFERRED]).prompts[0]) == {"search": False}
    references = [{"type": "tool_reference", "tool_name": name} for name in ("b", "b", "gone")]
    [found] = request_of(tools=[SEARCH, *DEFERRED], messages=returned(*references)).prompts
    assert offered(found) == {"search": False, "b": True}
    text = found.messages[-1].content
    assert text.count("Does b.") == 1 and text.endswith("gone can no longer be called.")


def test_a_deferred_tool_is_listed_if_it_is_demanded_or_cannot_be_found():
    [demanded] = request_of(tools=DEFERRED, tool_choice={"type": "tool", "name": "a"}).prompts
    assert offered(demanded) == {"a": False}
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert offered(request_of(tools=[hosted, *DEFERRED]).prompts[0]) == {"a": False, "b": False}


def test_tools_join_and_leave_in_system_messages():
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "a"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "c"}}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "search"}},
    ]
    messages = [*HELLO, {"role": "system", "content": changes}]
    [changed] = request_of(tools=[SEARCH, *DEFERRED], messages=messages).prompts
    assert offered(changed) == {"search": False, "a": True, "c": True}
    assert changed.tool_choice.allowed == ("a", "c")
    assert "Does a." in changed.messages[-1].content


def test_a_hosted_tool_is_left_out_unless_it_is_demanded(caplog):
    with caplog.at_level("INFO"):
        assert offered(request_of(tools=[WEB, SEARCH]).prompts[0]) == {"search": False}
    assert "web_search_20250305" in caplog.text
    for choice in {"type": "tool", "name": "web"}, {"type": "any"}:
        with pytest.raises(ApiError, match="web_search_20250305"):
            request_of(tools=[WEB], tool_choice=choice)


@pytest.mark.parametrize(("kind", "source"), [("image", "file"), ("document", "base64")])
def test_what_a_tool_returned_and_the_model_cannot_read_gets_a_placeholder(kind, source):
    media = {"type": kind, "source": {"type": source}}
    [conversation] = request_of(messages=returned({"type": "text", "text": "See:"}, media)).prompts
    assert conversation.messages[-1].content == f"See:\n{UNREADABLE}"
