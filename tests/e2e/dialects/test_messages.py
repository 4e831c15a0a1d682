"""/v1/messages through Anthropic's client."""

from typing import Literal

import anthropic
import jsonschema
import pydantic
import pytest
from anthropic.types import Message

from tests.harness.dialects import CITY

HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"model": "default", "max_tokens": 6, "messages": HELLO, "extra_body": {"temperature": 0}}
TOOLS = [{"name": name, "input_schema": CITY} for name in ("weather", "climate")]
THINKING = {"type": "enabled", "budget_tokens": 4}


def ask(door, **fields):
    """The unstreamed message, once the stream helper has rebuilt the same."""
    message = door.messages.create(**SHORT | fields)
    Message.model_validate(message.to_dict())
    with door.messages.stream(**SHORT | fields) as stream:
        rebuilt = stream.get_final_message()

    def gist(one):
        blocks = [b.model_dump(exclude={"id"}, exclude_none=True) for b in one.content]
        return (
            blocks,
            one.stop_reason,
            one.stop_sequence,
            prompt_tokens(one),
            one.usage.output_tokens,
        )

    assert gist(rebuilt) == gist(message)
    return message


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def assert_same(message, chat):
    assert message.content[0].text == chat.choices[0].message.content
    assert prompt_tokens(message) == chat.usage.prompt_tokens


def test_the_answer_is_chats(one, other):
    rules = "Be brief. " * 20
    chat = one.chat([{"role": "system", "content": rules}, *HELLO])
    billing = {"type": "text", "text": "x-anthropic-billing-header: cch=1;"}
    for system in (
        rules,
        [billing, {"type": "text", "text": rules, "cache_control": {"type": "ephemeral"}}],
    ):
        message = ask(other, system=system)
        assert_same(message, chat)
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 6)
    assert message.usage.cache_read_input_tokens > 0
    count = one.messages.count_tokens(model="default", system=rules, messages=HELLO)
    assert count.input_tokens == chat.usage.prompt_tokens


def test_a_stop_sequence_is_named_and_left_out(one):
    text = ask(one).content[0].text
    stop = text[len(text) // 2 :][:4]
    message = ask(one, stop_sequences=["never said", stop])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", stop)
    assert message.content[0].text == text[: text.index(stop)]


def test_a_prefill_is_continued(one):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    chat = one.chat(messages, extra_body={"continue_final_message": True})
    assert_same(ask(one, messages=messages), chat)
    assert_same(ask(one, messages=[*HELLO, {"role": "assistant", "content": []}]), one.chat(HELLO))


def test_a_tool_loop_keeps_its_thinking_and_its_call(one, other):
    choice = {"type": "tool", "name": "climate"}
    first = ask(one, tools=TOOLS, tool_choice=choice, thinking=THINKING, max_tokens=300)
    thought, use = first.content
    assert (first.stop_reason, use.name) == ("tool_use", "climate")
    assert thought.thinking and thought.signature
    jsonschema.validate(use.input, CITY)

    result = {"type": "tool_result", "tool_use_id": use.id, "is_error": True}
    result["content"] = [{"type": "text", "text": "No data"}]
    turns = [{"role": "assistant", "content": first.content}]
    turns += [{"role": "user", "content": [result, {"type": "text", "text": "Guess."}]}]
    call = {
        "id": use.id,
        "type": "function",
        "function": {"name": "climate", "arguments": use.input},
    }
    same = [{"role": "assistant", "reasoning": thought.thinking, "tool_calls": [call]}]
    same += [{"role": "tool", "content": "Error: No data"}, {"role": "user", "content": "Guess."}]
    assert_same(ask(other, messages=HELLO + turns), one.chat(HELLO + same))


def test_any_tool_but_only_one(one):
    choice = {"type": "any", "disable_parallel_tool_use": True}
    whole = ask(one, tools=TOOLS, tool_choice=choice, max_tokens=300)
    assert [block.type for block in whole.content] == ["tool_use"]
    cut = ask(one, tools=TOOLS, tool_choice=choice, max_tokens=whole.usage.output_tokens - 6)
    assert cut.stop_reason == "max_tokens"


def test_structured_output_is_parsed(one):
    class City(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]

    message = one.messages.parse(
        **SHORT | {"max_tokens": 100}, output_format=City, thinking=THINKING
    )
    assert isinstance(message.parsed_output, City)
    assert (message.stop_reason, message.content[0].type) == ("end_turn", "thinking")


def test_max_tokens_yields_to_the_context(one):
    overhead = one.messages.count_tokens(model="default", messages=HELLO).input_tokens
    messages = [{"role": "user", "content": "Hello" + " a" * (8190 - overhead)}]
    message = one.messages.create(**SHORT | {"messages": messages, "max_tokens": 20000})
    assert (message.stop_reason, message.usage.output_tokens) == (
        "model_context_window_exceeded",
        2,
    )


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "`max_tokens` is required"),
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "user", "content": "word " * 9000}]}, "prompt is too long"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "messages[0].content[0]",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]}, "cannot hold"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"stop_sequences": [""]}, "`stop_sequences`"),
    ],
)
def test_refusals_have_anthropics_shape(one, fields, words):
    with pytest.raises(anthropic.BadRequestError) as caught:
        one.messages.create(**SHORT | fields, stream=True)
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert words in body["error"]["message"]


def test_so_do_the_other_errors(server, one, doors):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        doors(server, "wrong")[0].messages.create(**SHORT)
    assert caught.value.body["error"]["type"] == "authentication_error"
    assert one.http.get("/v1/messages/batches").json()["error"]["type"] == "not_found_error"
    endless = {"max_tokens": 8000, "extra_body": {"ignore_eos": True, "timeout": 1}}
    with pytest.raises(anthropic.APIStatusError) as caught:
        list(one.messages.create(**SHORT | endless, stream=True))
    assert caught.value.body["error"]["type"] == "timeout_error"
