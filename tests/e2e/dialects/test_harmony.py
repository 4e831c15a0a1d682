"""Harmony in every dialect, on a tiny random model that only the grammar keeps in line."""

import json

import pytest
from jsonschema import validate
from openai.types.responses import Response

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.dialects import CITY, check_life_cycle
from tests.harness.harmony import write_tokenizer
from tests.harness.server import Server

HELLO = [{"role": "user", "content": "Hello"}]
FUNCTION = {"name": "weather", "parameters": CITY, "strict": True}
FORMAT = {"name": "city", "schema": CITY}
BUILT_IN = [{"type": "web_search_preview"}, {"type": "code_interpreter", "container": "auto"}]


@pytest.fixture(scope="module")
def harmony(tmp_path_factory, tools, doors):
    """A door, and fields that make the model think first and end with the given stop token."""
    source = tmp_path_factory.mktemp("harmony")
    tokenizer = write_tokenizer(source)

    def leaning(stop, **more):
        bias = {"<|channel|>": 20, "<|message|>": 15, "<|end|>": -20, "analysis": 10, stop: 4}
        bias = {tokenizer.token_to_id(token): value for token, value in bias.items()}
        return {"logit_bias": bias, "seed": 1, "thinking_budget": 4, **more}

    model = tiny_checkpoint(source / "model", tokenizer=source)
    with Server(model, "--device", "cpu", *tools.flags, *tools.browser_flags) as server:
        yield doors(server)[0], leaning


def test_chat_reasons_then_calls_or_obeys_a_schema(harmony):
    door, leaning = harmony
    tools = [{"type": "function", "function": FUNCTION}]
    fields = {"max_tokens": 300, "tools": tools, "extra_body": leaning("<|call|>")}
    [choice] = door.chat(HELLO, tool_choice="required", **fields).choices
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert choice.message.reasoning_content and not choice.message.content
    validate(json.loads(call.function.arguments), CITY)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    messages = [*HELLO, choice.message.to_dict(), result]
    asked = {"type": "json_schema", "json_schema": FORMAT}
    fields |= {"tool_choice": "none", "response_format": asked, "extra_body": leaning("<|return|>")}
    whole = door.chat(messages, **fields)
    validate(json.loads(whole.choices[0].message.content), CITY)
    assert whole.choices[0].finish_reason == "stop"
    assert whole.usage.completion_tokens_details.reasoning_tokens >= 4
    deltas = [chunk.choices[0].delta for chunk in door.chat(messages, stream=True, **fields)]
    assert "".join(delta.content or "" for delta in deltas) == whole.choices[0].message.content


def test_messages_calls_without_thinking(harmony):
    message = harmony[0].messages.create(
        model="default",
        max_tokens=300,
        messages=HELLO,
        tools=[{"name": "weather", "input_schema": CITY}],
        tool_choice={"type": "any"},
        extra_body={"seed": 1},
    )
    assert (message.stop_reason, len(message.content)) == ("tool_use", 1)
    validate(message.content[0].input, CITY)


def test_a_continued_answer_has_no_header(harmony):
    extra = {"continue_final_message": True, "regex": "(warm|cold)"}
    answer = harmony[0].chat([*HELLO, {"role": "assistant", "content": "It is "}], extra_body=extra)
    assert answer.choices[0].message.content in ("warm", "cold")


@pytest.mark.parametrize("tool", BUILT_IN, ids=["browser", "python"])
def test_responses_runs_the_built_in_tools(harmony, tool):
    door, leaning = harmony
    fields = {"model": "default", "input": "Hello", "tools": BUILT_IN}
    with door.responses.stream(
        **fields,
        tool_choice={"type": tool["type"]},
        max_tool_calls=1,
        text={"format": {"type": "json_schema", **FORMAT}},
        extra_body=leaning("<|call|>"),
    ) as stream:
        events = [event.type for event in stream]
        name = stream.get_final_response().id
    replay = [event.to_dict() for event in door.responses.retrieve(name, stream=True)]
    response = Response.model_validate(check_life_cycle(replay))
    assert events == [event["type"] for event in replay]
    first, call, second, _ = response.output
    assert (first.type, second.type, call.status) == ("reasoning", "reasoning", "completed")
    validate(json.loads(response.output_text), CITY)
    if call.type == "web_search_call":
        assert call.results[0].snippet == f"{call.action.topn} pages on {call.action.query}"
        assert "response.web_search_call.searching" in events
    else:
        assert call.outputs[0].logs == f"{len(call.code)} characters"
        assert "response.code_interpreter_call.interpreting" in events

    # The reasoning, the call and the result all reached the second turn.
    def count(*items):
        given = [*HELLO, *(item.to_dict() for item in items)]
        return door.responses.input_tokens.count(**fields | {"input": given}).input_tokens

    assert count(call) < count(first, call)
    assert 0 <= response.usage.input_tokens - count() - count(first, call) <= 2  # JSON's spaces
