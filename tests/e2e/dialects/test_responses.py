"""/v1/responses through OpenAI's client, on two gateways."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseItemList

from tests.harness.dialects import CITY, check_life_cycle

SHORT = {"model": "default", "max_output_tokens": 6, "temperature": 0}
ENDLESS = {"model": "default", "input": "Go on", "extra_body": {"ignore_eos": True}}
TOOLS = [
    {"type": "function", "name": name, "parameters": CITY, "strict": True}
    for name in ("weather", "climate")
]
CALLING = SHORT | {
    "input": "Weather?",
    "tools": TOOLS,
    "tool_choice": {"type": "function", "name": "weather"},
    "max_output_tokens": 300,
}
THINKING = {"reasoning": {"effort": "low"}, "extra_body": {"thinking_budget": 4}}


def streamed(door, **fields):
    events = [event.to_dict() for event in door.responses.create(stream=True, **fields)]
    return Response.model_validate(check_life_cycle(events))


def gist(response):
    own = {"id", "call_id"}
    return [item.model_dump(exclude=own) for item in response.output], response.usage.total_tokens


def refusal(call, *arguments, **fields):
    with pytest.raises(openai.APIStatusError) as caught:
        call(*arguments, **fields)
    return caught.value


def test_the_answer_is_chats_and_any_gateway_serves_it(one, other):
    fields = SHORT | {"instructions": "Be brief.", "input": "Hello", "metadata": {"k": "v"}}
    response = one.responses.create(**fields)
    Response.model_validate(response.to_dict())
    chat = one.chat(
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    )
    assert response.output_text == chat.choices[0].message.content
    assert response.usage.total_tokens == chat.usage.total_tokens
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert other.responses.retrieve(response.id) == response
    assert gist(streamed(one, **fields)) == gist(response)
    count = other.responses.input_tokens.count(instructions="Be brief.", input="Hello")
    assert count.input_tokens == chat.usage.prompt_tokens

    other.responses.delete(response.id)
    for call in one.responses.retrieve, one.responses.delete, one.responses.input_items.list:
        assert refusal(call, response.id).status_code == 404


def test_a_tool_loop_keeps_its_reasoning_and_its_call(one, other):
    first = streamed(one, **CALLING, **THINKING)
    assert gist(one.responses.create(**CALLING, **THINKING)) == gist(first)
    thought, call = first.output
    assert (first.status, thought.type, call.name) == ("completed", "reasoning", "weather")
    assert first.usage.output_tokens_details.reasoning_tokens >= 4
    jsonschema.validate(json.loads(call.arguments), CITY)

    question = {"role": "user", "content": "Weather?"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    function = {"name": "weather", "arguments": call.arguments}
    said = {"role": "assistant", "reasoning": thought.content[0].text}
    said["tool_calls"] = [{"id": call.call_id, "type": "function", "function": function}]
    chat = one.chat(
        [question, said, {"role": "tool", "content": "Rain", "tool_call_id": call.call_id}]
    )
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for history in (
        {"previous_response_id": first.id, "input": [result]},
        {"input": [question, *first.output, result], "store": False},
        {"input": [question, *references, result]},
    ):
        second = other.responses.create(**SHORT, **history)
        assert second.usage.input_tokens == chat.usage.prompt_tokens
        assert second.output_text == chat.choices[0].message.content

    listed = one.responses.input_items.list(second.id, order="asc")
    ResponseItemList.model_validate(listed.to_dict())
    again = one.responses.create(**SHORT, input=listed.data)
    assert gist(again) == gist(second)


def test_the_stream_helper_parses_formats_and_calls(one):
    class City(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]

    with one.responses.stream(
        model="default", input="Where?", text_format=City, **THINKING
    ) as stream:
        response = stream.get_final_response()
    assert isinstance(response.output_parsed, City)
    assert [item.type for item in response.output] == ["reasoning", "message"]

    choice = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "function", "name": "climate"}],
    }
    with one.responses.stream(
        **CALLING | {"tool_choice": choice}, parallel_tool_calls=False
    ) as stream:
        [call] = stream.get_final_response().output
    assert call.name == "climate"
    jsonschema.validate(call.parsed_arguments, CITY)


def test_a_cut_off_call_is_incomplete_and_still_valid_input(one, other):
    length = one.responses.create(**CALLING).usage.output_tokens
    response = streamed(one, **CALLING | {"max_output_tokens": length - 6})
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert other.responses.create(**SHORT, input=response.output).output_text
    assert other.responses.create(**SHORT, input="On", previous_response_id=response.id).output_text


def test_logprobs_are_chats(one):
    fields = SHORT | {
        "input": "Hello",
        "top_logprobs": 2,
        "include": ["message.output_text.logprobs"],
    }
    events = list(one.responses.create(stream=True, **fields))
    whole = events[-1].response.output[0].content[0].logprobs
    assert [t.token for e in events if e.type.endswith(".delta") for t in e.logprobs] == [
        t.token for t in whole
    ]
    chat = one.chat([{"role": "user", "content": "Hello"}], logprobs=True, top_logprobs=2)
    for ours, theirs in zip(whole, chat.choices[0].logprobs.content, strict=True):
        assert (ours.bytes, len(ours.top_logprobs)) == (theirs.bytes, 2)
        assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-3)


def test_a_chain_outlives_its_start_and_drops_old_instructions(one, other):
    first = one.responses.create(**SHORT, input="One", instructions="Old rules.")
    second = other.responses.create(**SHORT, input="Two", previous_response_id=first.id)
    one.responses.delete(first.id)
    third = one.responses.create(**SHORT, input="Three", previous_response_id=second.id)
    texts = ["One", first.output_text, "Two", second.output_text, "Three"]
    roles = ["user", "assistant"] * 3
    chat = one.chat(
        [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    )
    assert third.usage.input_tokens == chat.usage.prompt_tokens
    error = refusal(one.responses.create, **SHORT, input="x", previous_response_id=first.id)
    assert (error.status_code, error.code) == (404, "previous_response_not_found")


def test_input_items_are_paged(one, other):
    texts = [str(n) for n in range(7)]
    items = [{"role": "user", "content": text, "id": "twin"} for text in texts]
    response = one.responses.create(**SHORT, input=items)
    page = other.responses.input_items.list(response.id, limit=3)
    assert (len(page.data), page.has_more) == (3, True)
    assert [item.content[0].text for item in page] == texts[::-1]
    ascending = other.responses.input_items.list(response.id, limit=3, order="asc")
    assert [item.content[0].text for item in ascending] == texts
    for name, value in ("limit", 0), ("order", "up"), ("after", "nothing"):
        assert refusal(one.responses.input_items.list, response.id, **{name: value}).param == name


def test_a_response_is_its_own_keys_alone(one, stranger):
    response = one.responses.create(**SHORT, input="Secret")
    api = stranger.responses
    for call in api.retrieve, api.delete, api.cancel, api.input_items.list:
        assert refusal(call, response.id).status_code == 404
    for fields in (
        {"input": "x", "previous_response_id": response.id},
        {"input": [{"id": response.output[0].id}]},
    ):
        assert refusal(api.create, **SHORT, **fields).status_code == 404
    assert one.responses.retrieve(response.id) == response
    unstored = streamed(one, **SHORT, input="Secret", store=False)
    assert refusal(one.responses.retrieve, unstored.id).status_code == 404


def test_a_background_response_is_polled_and_streamed_elsewhere(one, other):
    started = one.responses.create(**CALLING, background=True)
    assert (started.status, started.output) == ("in_progress", [])
    with other.responses.stream(response_id=started.id) as stream:
        assert stream.get_final_response().output[0].name == "weather"
    done = other.responses.retrieve(started.id)
    assert gist(done) == gist(one.responses.create(**CALLING))
    assert other.responses.cancel(started.id) == done


def test_a_dropped_background_stream_resumes_and_is_cancelled_elsewhere(one, other, admin):
    with one.responses.create(**ENDLESS, background=True, stream=True) as stream:
        events = [next(stream).to_dict() for _ in range(6)]
    name = events[0]["response"]["id"]
    assert (
        refusal(one.responses.create, **SHORT, input="x", previous_response_id=name).status_code
        == 400
    )
    resumed = other.responses.retrieve(name, stream=True, starting_after=5)
    cancelled = other.responses.cancel(name)
    assert (cancelled.status, cancelled.output[0].status) == ("cancelled", "incomplete")
    last = check_life_cycle(events + [event.to_dict() for event in resumed])
    admin.wait_for_idle_workers()
    assert last == cancelled.to_dict() == one.responses.retrieve(name).to_dict()


def test_deleting_a_background_response_ends_it(one, other, admin):
    stream = one.responses.create(**ENDLESS, background=True, stream=True)
    name = next(stream).response.id
    other.responses.delete(name)
    with pytest.raises(openai.APIError, match="not found"):
        list(stream)
    admin.wait_for_idle_workers()
    assert refusal(one.responses.retrieve, name).status_code == 404


def test_a_deadline_fails_the_stream_with_its_items_closed(one):
    response = streamed(one, **ENDLESS | {"extra_body": {"ignore_eos": True, "timeout": 2}})
    assert response.status == "failed"
    assert "deadline" in response.error.message


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [{"type": "local_shell"}]}, "tools[0]", "local_shell"),
        (
            {"tools": [{"type": "web_search"}], "tool_choice": "required"},
            "tool_choice",
            "web_search",
        ),
        ({"input": [{"role": "user"}]}, "input[0].content", "required"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "file_search"),
        ({"input": [{"type": "shell_call", "id": "1"}]}, "input[0]", "shell_call"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
            "images",
        ),
        (
            {"input": [{"type": "function_call_output", "call_id": "c", "output": ""}]},
            "input",
            "no such call",
        ),
        ({"input": []}, "input", "required"),
        ({"input": "word " * 9000}, "input", "maximum context length"),
        ({"max_output_tokens": 9000}, "max_output_tokens", "`max_output_tokens`"),
        ({"background": True, "store": False}, "store", "background"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
    ],
)
def test_refusals_come_before_the_headers(one, fields, param, words):
    error = refusal(one.responses.create, **SHORT | {"input": "x", "stream": True} | fields)
    assert (error.status_code, error.param) == (400, param)
    assert words in error.message
