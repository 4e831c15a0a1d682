"""Schemas, tools and reasoning through two gateways and the official client."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

from tests.harness.schemas import random_schema
from tests.harness.server import Server
from tests.harness.structure import SLOW_EBNF
from tests.harness.tokenizer import read_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]


class Order(BaseModel):
    code: str = Field(pattern=r"^[A-Z]{2}-\d{2}$")
    count: int = Field(ge=1, le=20)
    size: Literal["S", "M"] | None
    note: str = Field(max_length=6)


class Light(BaseModel):
    on: bool


TOOLS = [openai.pydantic_function_tool(model) for model in (Order, Light)]


def ask(server, **fields):
    fields = {"messages": HELLO, "temperature": 1, "seed": 1, "max_tokens": 200} | fields
    return server.client.chat.completions.create(model="default", **fields)


def schema_format(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, **more}}


def test_a_random_model_never_ends_with_an_invalid_answer(tiny_server):
    def ended(seed):
        schema = random_schema(random.Random(seed))
        try:
            answer = ask(tiny_server, response_format=schema_format(schema), n=2, max_tokens=40)
        except openai.BadRequestError as error:
            assert "admits no answer" in error.message
            return 0
        except openai.UnprocessableEntityError as error:
            assert error.code == "schema_violation"
            return 0
        texts = [c.message.content for c in answer.choices if c.finish_reason == "stop"]
        for text in texts:
            Draft202012Validator(schema).validate(json.loads(text))
        return len(texts)

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(ended, range(1000, 1020))) >= 10


def test_the_parse_and_stream_helpers_agree(tiny_server):
    fields = {"model": "default", "messages": HELLO, "seed": 2, "response_format": Order}
    completions = tiny_server.client.chat.completions
    whole = completions.parse(**fields, stop=['"', ","]).choices[0]
    with completions.stream(**fields) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert isinstance(whole.message.parsed, Order) and whole.finish_reason == "stop"
    assert streamed.message.parsed == whole.message.parsed


@pytest.mark.parametrize("extra", [{"ignore_eos": True}, {"min_tokens": 100}])
def test_a_finished_grammar_ends_whatever_puts_off_the_end(tiny_server, extra):
    [choice] = ask(
        tiny_server, response_format=schema_format(Light.model_json_schema()), extra_body=extra
    ).choices
    assert choice.finish_reason == "stop" and Light.model_validate_json(choice.message.content)


@pytest.mark.parametrize(
    "extra",
    [
        {"regex": "(red|blue)"},
        {"guided_regex": "red|blue"},
        {"guided_choice": ["red", "blue"]},
        {"structured_outputs": {"choice": ["red", "blue"]}},
        {"ebnf": 'root ::= "red" | "blue"'},
    ],
)
def test_other_servers_fields(tiny_server, extra):
    assert ask(tiny_server, extra_body=extra).choices[0].message.content in ("red", "blue")


def test_a_named_call_streams_valid_arguments(tiny_server):
    named = {"type": "function", "function": {"name": "Order"}}
    fields = {
        "model": "default",
        "messages": HELLO,
        "tools": TOOLS,
        "tool_choice": named,
        "seed": 3,
    }
    with tiny_server.client.chat.completions.stream(**fields) as stream:
        deltas = [e for e in stream if e.type == "tool_calls.function.arguments.delta"]
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Order) and deltas
    assert choice.finish_reason == "tool_calls" and not choice.message.content
    [cut] = ask(
        tiny_server, **{k: fields[k] for k in ("tools", "tool_choice")}, max_tokens=30
    ).choices
    assert cut.finish_reason == "length" and not cut.message.content


def test_a_call_opened_under_auto_obeys_its_schema(tiny_server):
    opens_call = {read_tokenizer(tiny_server.model).token_to_id("<tool_call>"): 100}
    [choice] = ask(
        tiny_server, tools=TOOLS[1:], parallel_tool_calls=False, logit_bias=opens_call
    ).choices
    [call] = choice.message.tool_calls
    assert Light.model_validate_json(call.function.arguments)
    [choice] = ask(
        tiny_server, tools=TOOLS, tool_choice="none", logit_bias=opens_call, max_tokens=4
    ).choices
    assert not choice.message.tool_calls and "<tool_call>" not in choice.message.content


def test_a_broken_keyword_is_never_a_stop(tiny_server):
    impossible = {"items": {"const": 1}, "contains": {"const": 2}, "maxItems": 1}
    with pytest.raises(openai.BadRequestError, match="`contains`"):
        ask(tiny_server, response_format=schema_format(impossible, strict=True))
    with pytest.raises(openai.UnprocessableEntityError, match="`contains`"):
        ask(tiny_server, response_format=schema_format(impossible))


def test_a_grammar_too_slow_to_follow_is_named_as_the_cause(tiny_server):
    ambiguous = 'root ::= "x"{30} many "!"\nmany ::= many many many | many many | [a-w]'
    unending = {read_tokenizer(tiny_server.model).token_to_id("!"): -100}
    with pytest.raises(openai.UnprocessableEntityError, match="too slow") as refusal:
        ask(tiny_server, extra_body={"ebnf": ambiguous}, logit_bias=unending, max_tokens=400)
    assert refusal.value.code == "grammar_failed"


def test_a_grammar_that_needs_a_stop_token_is_the_requests_fault(tiny_server):
    stop = read_tokenizer(tiny_server.model).token_to_id("!")
    with pytest.raises(openai.UnprocessableEntityError, match="need a stop token"):
        ask(tiny_server, extra_body={"regex": "!", "stop_token_ids": [stop]})


@pytest.fixture(scope="module")
def thinking_server(tmp_path_factory):
    from tests.harness.checkpoints import tiny_checkpoint

    model = tiny_checkpoint(tmp_path_factory.mktemp("thinking"), "llama", tokenizer="smollm3")
    flags = ("--device", "cpu", "--tokenizer-worker-num", 2, "--grammar-timeout", 8)
    with Server(model, *flags) as server:
        yield server


def test_json_follows_reasoning_within_its_budget(thinking_server):
    opens_thinking = {"128002": 100}  # SmolLM3's <think>
    answer = ask(
        thinking_server,
        response_format=schema_format(Light.model_json_schema()),
        logit_bias=opens_thinking,
        extra_body={"thinking_token_budget": 6},
    )
    message = answer.choices[0].message
    assert Light.model_validate_json(message.content) and message.reasoning_content == "<think>" * 6
    assert 8 <= answer.usage.completion_tokens_details.reasoning_tokens <= 15
    off = ask(thinking_server, reasoning_effort="none", max_tokens=3, logit_bias=opens_thinking)
    assert off.usage.completion_tokens_details.reasoning_tokens == 0


def test_hostile_grammars_are_refused_while_other_requests_go_on(thinking_server):
    def colour(pattern):
        answer = ask(thinking_server, extra_body={"regex": pattern}, reasoning_effort="none")
        assert re.fullmatch(pattern, answer.choices[0].message.content)

    def refusal(grammar):
        with pytest.raises(openai.BadRequestError) as error:
            ask(thinking_server, extra_body={"ebnf": grammar}, stream=True)
        return error.value.message

    colour("red")
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(refusal, SLOW_EBNF)
        colour("red")
        colour("blue")
        assert not slow.done()
        assert "within 8 s" in slow.result()
    assert "grammar" in refusal("root ::= " + "(" * 100_000 + '"a"' + ")" * 100_000)
    assert "grammar" in refusal('root ::= c{0,500}\nc ::= [^"\\\\] | "\\\\" [nt]')
    colour("green")


def test_granite_completes_a_tool_loop():
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    weather = {"name": "get_weather", "description": "The weather in a city.", "parameters": city}
    fields = {"tools": [{"type": "function", "function": weather}], "tool_choice": "auto"}
    fields |= {"temperature": 0, "max_tokens": 40}
    messages = [{"role": "user", "content": "What is the weather in Boston?"}]
    flags = ("--device", "cpu", "--tokenizer-worker-num", 2, "--context-length", 1024)
    with Server("ibm-granite/granite-4.0-350m", *flags) as server:
        [first] = ask(server, messages=messages, **fields).choices
        [call] = first.message.tool_calls
        assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert "Boston" in json.loads(call.function.arguments)["city"]
        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23}'}
        [second] = ask(server, messages=[*messages, first.message, result], **fields).choices
    assert second.finish_reason == "stop" and "23" in second.message.content
