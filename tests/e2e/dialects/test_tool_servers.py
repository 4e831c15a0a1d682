"""A model that knows no Harmony takes turns with real MCP servers."""

import json
import time

import openai
import pytest
from openai.types.responses import Response

from tests.harness.dialects import CITY, check_life_cycle
from tests.harness.server import wait_until

CALC = {"type": "mcp", "server_label": "calc"}
ENDS = {"<|end_of_text|>": 50}  # as soon as the grammar lets it
CALLS = ENDS | {"<tool_call>": 100}


def streamed(door, **fields):
    events = [event.to_dict() for event in door.responses.create(stream=True, **fields)]
    return Response.model_validate(check_life_cycle(events))


def kinds(response):
    return [item.type for item in response.output]


def count(door, fields, *items):
    question = {"role": "user", "content": fields["input"]}
    given = [question, *(item.to_dict() for item in items)]
    return door.responses.input_tokens.count(input=given, tools=fields["tools"]).input_tokens


def test_a_loop_completes_and_its_items_are_the_next_input(one, other, tools, asking):
    fields = asking("add", text={"format": {"type": "json_schema", "name": "c", "schema": CITY}})
    with one.responses.stream(**fields, max_tool_calls=1) as stream:
        events = [event.type.removeprefix("response.") for event in stream]
        response = stream.get_final_response()
    assert response.status == "completed"
    assert kinds(response) == ["mcp_list_tools", "mcp_call", "message"]
    listing, call, _ = response.output
    a, b = map(json.loads(call.arguments).get, "ab")
    assert tools.log[-1] == ("add", a, b)
    assert (call.server_label, call.name, call.output) == ("calc", "add", str(a + b))
    assert [(t.name, t.description) for t in listing.tools] == [("add", "Adds two digits.")]
    assert json.loads(response.output_text).keys() == CITY["properties"].keys()
    assert [kind for kind in dict.fromkeys(events) if kind.startswith("mcp")] == [
        *("mcp_list_tools.in_progress", "mcp_list_tools.completed", "mcp_call.in_progress"),
        *("mcp_call_arguments.delta", "mcp_call_arguments.done", "mcp_call.completed"),
    ]

    stored = other.responses.retrieve(response.id)
    assert stored.output[1].output == call.output
    prompts = count(one, fields), count(one, fields, *stored.output[:2])
    assert response.usage.input_tokens == sum(prompts)
    assert 0 < response.usage.input_tokens_details.cached_tokens < sum(prompts)
    short = {"model": "default", "tools": fields["tools"], "max_output_tokens": 1}
    following = other.responses.create(**short, input=[], previous_response_id=response.id)
    assert following.usage.input_tokens == count(one, fields, *stored.output)
    listed = other.responses.input_items.list(following.id, order="asc").data
    assert listed[2].to_dict()["output"] == call.output


def test_limits_on_calls_and_tokens_span_the_turns(one, asking):
    assert kinds(streamed(one, **asking("add", bias=CALLS))).count("mcp_call") == 3
    response = streamed(one, **asking("add", bias=CALLS, max_tool_calls=2))
    assert kinds(response) == ["mcp_list_tools", "mcp_call", "mcp_call", "message"]

    most = response.usage.output_tokens - 5
    cut = streamed(one, **asking("add", bias=CALLS, max_output_tokens=most))
    assert (cut.status, cut.usage.output_tokens) == ("incomplete", most)
    assert [call.status for call in cut.output[1:]] == ["completed", "incomplete"]


def test_the_clients_own_function_ends_the_loop(one, asking):
    fields = asking("add", bias=CALLS, max_tool_calls=1)
    fields["tools"].append({"type": "function", "name": "own"})
    response = streamed(one, **fields)
    assert kinds(response) == ["mcp_list_tools", "mcp_call", "function_call"]
    assert (response.status, response.output[-1].name) == ("completed", "own")


@pytest.mark.parametrize(
    ("name", "words"),
    [("fail", "the abacus broke"), ("hang", "within 4 seconds"), ("flood", "tool server failed")],
)
def test_a_tool_that_fails_is_a_result(one, asking, name, words):
    response = streamed(one, **asking(name))
    call = response.output[1]
    assert (response.status, call.status, call.output) == ("completed", "failed", None)
    assert words in call.error.content
    prompts = count(one, asking(name)), count(one, asking(name), call)
    assert response.usage.input_tokens == sum(prompts)


def test_a_long_result_is_cut(one, asking):
    output = one.responses.create(**asking("ramble")).output[1].output
    assert output == "la" * 50 + "\n[1,900 more characters were left out.]"


@pytest.mark.parametrize("how", ["disconnect", "abort", "cancel"])
def test_whatever_ends_a_response_cancels_its_call(one, other, tools, asking, how):
    tools.log.clear()
    fields = asking("hang", extra={"rid": "hanging"}, background=how == "cancel")
    with one.responses.create(stream=True, **fields) as stream:
        name = next(stream).response.id
        wait_until(lambda: tools.log, "the call")
        began = time.monotonic()
        if how == "abort":
            other.post("/abort_request", rid="hanging")
        elif how == "cancel":
            other.responses.cancel(name)
        if how != "disconnect":
            response = list(stream)[-1].response
            assert response.status == "cancelled"
    wait_until(lambda: len(tools.log) == 2, "the cancellation")
    assert tools.log[1][1] - began < 3.5  # so the tool's own timeout did not do it


def test_a_deadline_spans_the_loop(one, asking):
    response = streamed(one, **asking("hang", extra={"timeout": 2}))
    assert (response.status, response.output[-1].status) == ("failed", "incomplete")
    assert "deadline" in response.error.message


def test_an_sdk_does_not_repeat_a_response_that_may_have_run_a_tool(one, asking):
    client = one.openai.with_options(max_retries=2)
    with pytest.raises(openai.APIStatusError, match="deadline") as error:
        client.responses.create(**asking("hang", extra={"timeout": 3}))
    assert error.value.response.request.headers["x-stainless-retry-count"] == "0"


def test_any_model_can_use_a_built_in_tool(one, asking):
    python = {"type": "code_interpreter"}
    fields = asking("", bias=ENDS | {'"}}Ċ': 20}, tool_choice=python, max_output_tokens=200)
    response = streamed(one, **fields | {"tools": [python | {"container": {"type": "auto"}}]})
    assert kinds(response) == ["code_interpreter_call", "message"]
    assert response.output[0].outputs[0].logs == f"{len(response.output[0].code)} characters"


def test_a_server_may_be_down_and_come_back(server, one, tools, asking):
    def refused(label):
        with pytest.raises(openai.APIStatusError) as caught:
            one.responses.create(**asking("add", label), stream=True)
        error = caught.value
        assert (error.status_code, error.code) == (424, "tool_server_unavailable")
        assert f"'{label}' is unavailable" in error.body["message"]
        assert "127.0.0.1" not in error.body["message"]

    refused("spare")
    refused("moved")
    with tools.spare:
        assert streamed(one, **asking("add", "spare")).output[1].status == "completed"
        assert streamed(one, **asking("flood", "spare")).output[1].status == "failed"
        tools.log.clear()
        stream = one.responses.create(**asking("hang", "spare"), stream=True)
        wait_until(lambda: tools.log, "the call")
    response = list(stream)[-1].response
    assert (response.status, response.output[1].status) == ("completed", "failed")
    assert "seconds" not in response.output[1].error.content
    refused("spare")
    assert "Tool server spare is unavailable" in server.log()
    assert "SECRET" not in server.log() + one.http.get("/server_info").text


def test_a_request_cannot_name_an_address(one, tools):
    with tools.spare, pytest.raises(openai.BadRequestError) as caught:
        url = f"http://127.0.0.1:{tools.spare.port}/mcp"
        one.responses.create(model="default", input="x", tools=[CALC | {"server_url": url}])
    assert caught.value.param == "tools[0].server_url"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [CALC | {"server_label": "other"}]}, "tools[0]"),
        ({"tools": [CALC | {"require_approval": "always"}]}, "tools[0].require_approval"),
        ({"tools": [CALC | {"allowed_tools": {"read_only": True}}]}, "tools[0].allowed_tools"),
        ({"tools": [{"type": "mcp"}]}, "tools[0].server_label"),
        ({"tools": [CALC, CALC]}, "tools"),
        ({"tools": [CALC, {"type": "function", "name": "calc__add"}]}, "tools"),
        ({"tools": [CALC], "tool_choice": CALC | {"name": "divide"}}, "tool_choice"),
        ({"tool_choice": CALC}, "tool_choice"),
        ({"max_tool_calls": 0}, "max_tool_calls"),
    ],
)
def test_refusals_name_their_field(one, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        one.responses.create(model="default", input="x", stream=True, **fields)
    assert caught.value.param == param
