"""What coding agents send, through the official SDKs and two gateways."""

import re

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.harness.dialects import CITY, check_life_cycle
from trunkline.gateway.request import UNREADABLE

HELLO = {"role": "user", "content": "Hello"}
GREEDY = {"model": "default", "temperature": 0}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
NOTE = {"type": "custom", "name": "note", "description": "Keeps a note."}
QUOTED = r'say "[aé\\]{2,4}"\n'


def test_a_call_in_a_namespace_is_continued_from_the_store_on_another_gateway(one, other):
    sky = {"type": "namespace", "name": "sky", "description": "The sky.", "tools": [WEATHER]}
    opening = [{"type": "additional_tools", "role": "developer", "tools": [sky]}, HELLO]
    fields = GREEDY | {"tools": [{"type": "web_search"}], "parallel_tool_calls": False}
    with one.responses.stream(input=opening, tool_choice="required", **fields) as stream:
        first = stream.get_final_response()
    [call] = first.output
    assert (call.type, call.namespace, call.name) == ("function_call", "sky", "weather")

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Wet"}
    fields |= {"tool_choice": "required"}
    stored = other.responses.create(input=[result], previous_response_id=first.id, **fields)
    sent_again = one.responses.create(input=[*opening, call.to_dict(), result], **fields)
    assert stored.output[0].namespace == "sky"
    assert stored.usage.input_tokens == sent_again.usage.input_tokens


def test_a_custom_call_streams_as_it_is_stored(one, other):
    fields = GREEDY | {"input": "Hello", "tools": [NOTE], "max_output_tokens": 70}
    with one.responses.stream(tool_choice={"type": "custom", "name": "note"}, **fields) as stream:
        deltas = [e.delta for e in stream if e.type == "response.custom_tool_call_input.delta"]
    events = one.responses.create(tool_choice="required", stream=True, **fields)
    response = check_life_cycle([event.to_dict() for event in events])
    [call] = other.responses.retrieve(response["id"]).output
    assert (call.type, call.name) == ("custom_tool_call", "note")
    assert call.input == "".join(deltas) != ""


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [
        ("regex", QUOTED),
        ("lark", 'start: "say " QUOTE WORD QUOTE "\\n"\nQUOTE: "\\""\nWORD: /[aé\\\\]{2,4}/'),
    ],
)
def test_a_custom_tools_input_obeys_its_grammar(one, syntax, definition):
    grammar = {"syntax": syntax, "definition": definition}
    fields = {"tool_choice": "required", "parallel_tool_calls": False}
    tool = NOTE | {"format": {"type": "grammar", **grammar}}
    with one.responses.stream(input="Hello", tools=[tool], **GREEDY, **fields) as stream:
        [call] = stream.get_final_response().output
    assert re.fullmatch(QUOTED, call.input)

    custom = {"name": "note", "format": {"type": "grammar", "grammar": grammar}}
    fields |= {"tools": [{"type": "custom", "custom": custom}], "max_tokens": 200}
    for choice in one.chat([HELLO], n=3, temperature=1, seed=0, **fields).choices:
        assert re.fullmatch(QUOTED, choice.message.tool_calls[0].custom.input)


def test_a_broken_grammar_is_refused_by_its_tools_name(one):
    tool = NOTE | {"format": {"type": "grammar", "syntax": "lark", "definition": "start: absent"}}
    with pytest.raises(openai.BadRequestError, match=r"`note`.*`absent`"):
        one.responses.create(input="Hello", tools=[tool], **GREEDY)


def test_chat_takes_custom_tools_and_their_calls_back(one):
    note = {"type": "custom", "custom": {"name": "note"}}
    fields = {"tools": [note], "tool_choice": note, "max_tokens": 70}
    message = one.chat([HELLO], **fields).choices[0].message
    [call] = message.tool_calls
    assert (call.type, call.custom.name) == ("custom", "note") and call.custom.input

    state = ChatCompletionStreamState()
    for chunk in one.chat([HELLO], stream=True, **fields):
        state.handle_chunk(chunk)
    [rebuilt] = state.current_completion_snapshot.choices[0].message.tool_calls
    assert rebuilt.to_dict()["custom"] == call.custom.to_dict()

    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    result = {"role": "tool", "tool_call_id": call.id, "content": [image]}
    tokens = one.post("/tokenize", messages=[HELLO, message.to_dict(), result], tools=[note])
    prompt = one.post("/detokenize", tokens=tokens["tokens"])["prompt"]
    assert '"name": "note", "arguments": {"input": ' in prompt and UNREADABLE in prompt


@pytest.mark.parametrize("message", [{"role": "user"}, {"role": "user", "content": None}])
def test_a_user_message_needs_content(one, message):
    with pytest.raises(openai.BadRequestError) as caught:
        one.chat([HELLO, message])
    assert caught.value.param == "messages[1].content"


def test_loading_a_deferred_tool_keeps_the_cached_prefix(one):
    search = {"name": "search", "input_schema": {"type": "object"}}
    weather = {"name": "weather", "input_schema": CITY, "defer_loading": True}
    fields = {"model": "default", "max_tokens": 300, "extra_body": {"cache_salt": "deferred"}}
    first = one.messages.create(messages=[HELLO], tools=[search], **fields | {"max_tokens": 1})

    call = {"type": "tool_use", "id": "c", "name": "search", "input": {}}
    reference = {"type": "tool_reference", "tool_name": "weather"}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [reference]}
    turns = [HELLO, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    choice = {"type": "tool", "name": "weather"}
    with one.messages.stream(
        messages=turns, tools=[search, weather], tool_choice=choice, **fields
    ) as stream:
        second = stream.get_final_message()
    assert second.content[0].name == "weather" and set(second.content[0].input) == {"city", "hot"}
    # All but the last page, which held the opening of the first answer.
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens - 32 > 0
