"""Namespaces, custom tools, hosted tools and those that items declare, from request to items."""

import pytest
from openai.types.responses import ResponseItem
from pydantic import TypeAdapter

from tests.gateway.api.responses.test_streamer import parse
from tests.harness.dialects import check_life_cycle
from trunkline.gateway.api.responses.builder import ResponseBuilder
from trunkline.gateway.api.responses.items import describe, with_ids
from trunkline.gateway.api.responses.request import ResponsesRequest
from trunkline.gateway.api.responses.streamer import ResponseStreamer
from trunkline.gateway.errors import ApiError
from trunkline.gateway.events import CallArguments, CallOpened, Ended, Usage
from trunkline.gateway.request import UNREADABLE, Caller, InputGrammar, PastCall

HELLO = {"role": "user", "content": "Hello"}
DIGITS = {"type": "grammar", "syntax": "regex", "definition": "[0-9]+"}
DIAL = {"type": "custom", "name": "dial", "format": DIGITS}
FIND = {"type": "function", "name": "find", "description": "Finds."}
PHONE = {
    "type": "namespace",
    "name": "phone",
    "description": "Calls people.",
    "tools": [FIND, DIAL],
}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
WEB = {"type": "web_search"}


def read(*items, has_server=False, **fields):
    asked = ResponsesRequest(
        {"input": [*items] or "Hi", **fields}, Caller("id"), lambda _: has_server
    )
    return asked, asked.request(asked.items).prompts[0]


def offered(conversation):
    return {tool.name: tool.late for tool in conversation.tools}


def declared(*tools):
    return {"type": "additional_tools", "role": "developer", "tools": list(tools)}


def test_the_model_sees_flat_names_and_the_grammar():
    _, conversation = read(tools=[FIND, PHONE, PHONE | {"name": "functions", "tools": [DIAL]}])
    assert list(offered(conversation)) == ["find", "phone__find", "phone__dial", "dial"]
    _, find, dial, _ = conversation.tools
    assert "Finds." in find.description and "Calls people." in find.description
    assert dial.grammar == InputGrammar("regex", "[0-9]+") and "[0-9]+" in str(dial.parameters)


def test_calls_come_out_as_the_client_declared_them_and_go_back_in():
    asked, _ = read(tools=[PHONE, SEARCH])
    builder = ResponseBuilder(asked.echo("model"), Usage(), asked.tools.callees)
    calls = (
        PastCall("a", "phone__find", '{"who": "Ann"}'),
        PastCall("b", "phone__dial", '{"input": "1\\n\\"2"}'),
        PastCall("c", "tool_search", '{"query": "fax"}'),
    )
    streamer, data = ResponseStreamer(), b""
    for k, call in enumerate(calls):
        for event in (
            CallOpened(0, k, call.id, call.name),
            *(CallArguments(0, k, c) for c in call.arguments),
        ):
            builder.add([event])
            data += streamer.events(builder.response)
    builder.add([Ended(0, "tool_calls")])
    output = check_life_cycle(parse(data + streamer.events(builder.response)))["output"]
    find, dial, search = output
    assert (find["type"], find["namespace"], find["name"]) == ("function_call", "phone", "find")
    assert (dial["type"], dial["namespace"], dial["input"]) == (
        "custom_tool_call",
        "phone",
        '1\n"2',
    )
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "fax"})

    results = [
        {"type": "function_call_output", "call_id": "a", "output": "12"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": [{"type": "input_image"}]},
        {"type": "tool_search_output", "call_id": "c", "execution": "client", "tools": [FIND]},
    ]
    again, conversation = read(HELLO, *output, *results, tools=[PHONE, SEARCH])
    _, said, found, dialled, searched = conversation.messages
    assert said.calls == calls and (found.content, dialled.content) == ("12", UNREADABLE)
    assert "Finds." in searched.content and offered(conversation)["find"] is True
    for item in with_ids(again.items):
        assert TypeAdapter(ResponseItem).validate_python(describe(item)).type == item.type


def test_tools_that_come_after_the_first_turn_are_described_there():
    system = {"role": "developer", "content": "Be brief."}
    _, conversation = read(system, declared(DIAL), HELLO, declared(FIND), declared(DIAL))
    assert offered(conversation) == {"dial": False, "find": True}
    assert [m.role for m in conversation.messages] == ["developer", "user", "developer"]
    assert "Finds." in conversation.messages[-1].content


def test_a_deferred_tool_waits_only_for_a_search_that_can_happen():
    deferred = FIND | {"defer_loading": True}
    assert list(offered(read(tools=[deferred, SEARCH])[1])) == ["tool_search"]
    assert offered(read(tools=[deferred, {"type": "tool_search"}])[1]) == {"find": False}


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "custom", "name": "dial"}, ("phone__dial",)),
        ({"type": "function", "name": "find"}, ("find",)),
        ({"type": "function", "name": "find", "namespace": "phone"}, ("phone__find",)),
        (
            {"type": "allowed_tools", "tools": [WEB, {"type": "namespace", "name": "phone"}]},
            ("phone__find", "phone__dial"),
        ),
    ],
)
def test_a_choice_names_tools_as_the_client_does(choice, names):
    assert read(tools=[FIND, PHONE, WEB], tool_choice=choice)[1].tool_choice.allowed == names


def test_a_hosted_tool_that_is_lacking_is_left_out_with_a_note(caplog):
    with caplog.at_level("INFO"):
        _, conversation = read(tools=[WEB | {"filters": {"a": 1}}, {"type": "file_search"}, FIND])
    assert list(offered(conversation)) == ["find"] and not conversation.servers
    assert "'file_search', 'web_search'" in caplog.text
    assert read(tools=[WEB], has_server=True)[1].servers
    assert not read(tools=[WEB | {"external_web_access": False}], has_server=True)[1].servers


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [WEB, FIND], "tool_choice": WEB}, "tool_choice"),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [WEB]}},
            "tool_choice",
        ),
        ({"tools": [PHONE, FIND | {"name": "phone__find"}]}, "tools"),
        ({"tools": [PHONE | {"tools": [PHONE]}]}, "tools[0].tools[0]"),
        ({"tools": [PHONE | {"name": "n" * 200}]}, "tools[0].name"),
        ({"tools": [DIAL | {"format": {"type": "grammar"}}]}, "tools[0].format.syntax"),
        ({"input": [HELLO, declared({"type": "custom"})]}, "input[1].tools[0].name"),
    ],
)
def test_refusals_name_the_field(fields, param):
    with pytest.raises(ApiError) as caught:
        read(**fields)
    assert (caught.value.status, caught.value.param) == (400, param)
