"""How an answer ends, for text that a worker is scripted to have written."""

import asyncio
import gc

import pytest

from tests.harness.texts import model_files
from trunkline.gateway.api.base.fold import fold
from trunkline.gateway.api.openai.chat import read_request
from trunkline.gateway.errors import ApiError
from trunkline.gateway.generation import Generation
from trunkline.gateway.output.choice import Choice
from trunkline.gateway.output.token_decoder import TokenDecoder
from trunkline.gateway.prompt.builder import PromptBuilder
from trunkline.gateway.request import Caller
from trunkline.gateway.structure.parser import Parser
from trunkline.protocol.wire import Finish
from trunkline.shared.metrics import GatewayMetrics
from trunkline.shared.settings import Settings

EOS = "<|end_of_text|>"
# No grammar holds `uniqueItems`, so the finished call is checked.
DAYS = {"type": "object", "properties": {"days": {"type": "array", "uniqueItems": True}}}
TOOLS = [{"type": "function", "function": {"name": "book", "parameters": DAYS}}]


@pytest.fixture(scope="module")
def answer():
    files = model_files("granite")
    builder, decoder = PromptBuilder(files, Settings()), TokenDecoder(files.tokenizer)

    async def hear(said, **fields):
        body = {"messages": [{"role": "user", "content": "Hi"}], **fields}
        _, request = read_request(body, Caller("test"))
        prompt = await builder.build(request, request.prompts[0], 10**5, b"")
        generation = Generation(request, None, GatewayMetrics(), lambda _: None)
        ids = files.tokenizer.encode(said).ids
        choice = Choice(0, prompt, request.options, (ids[-1],), decoder, generation)
        for id_ in ids:
            choice.token(id_, None)
        choice.finished(Finish.STOP, 0)
        [whole] = await fold(generation)
        return whole

    yield lambda said, **fields: asyncio.run(hear(said, **fields))
    builder.close()


def booking(days):
    call = f'{{"name": "book", "arguments": {{"days": {days}}}}}'
    return f"<tool_call>\n{call}\n</tool_call>\nDone. Bye{EOS}"


@pytest.mark.parametrize(("stop", "text"), [(None, "Done. Bye"), (["days", "."], "Done")])
def test_a_call_decides_the_reason_also_at_a_stop_string(answer, stop, text):
    whole = answer(booking([1, 2]), tools=TOOLS, stop=stop)
    assert (whole.text, whole.ended.reason) == (text, "tool_calls")
    assert [call.arguments for call in whole.calls] == ['{"days": [1, 2]}']


@pytest.mark.parametrize("stop", [None, "."])
def test_a_broken_schema_is_reported_also_at_a_stop_string(answer, stop):
    with pytest.raises(ApiError, match="`book` breaks") as error:
        answer(booking([1, 1]), tools=TOOLS, stop=stop)
    assert (error.value.status, error.value.code) == (422, "schema_violation")


@pytest.mark.parametrize("keep", ["no_stop_trim", "include_stop_str_in_output"])
def test_a_stop_token_is_kept_on_request_unless_it_would_break_a_shape(answer, keep):
    kept, raw = {keep: True}, {"skip_special_tokens": False}
    assert answer("Yes!").text == answer(f"Yes{EOS}", **raw).text == "Yes"
    assert answer("Yes!", **kept).text == "Yes!"
    assert answer(f"Yes{EOS}", **kept).text == "Yes"
    assert answer(f"Yes{EOS}", **kept, **raw).text == f"Yes{EOS}"
    shaped = {"response_format": {"type": "json_object"}}
    assert answer(f"{{}}{EOS}", **kept, **raw, **shaped).text == "{}"


def test_an_abandoned_answer_leaves_nothing_for_the_collector():
    """A gateway collects seldom, so a cycle in each request looks like a leak."""
    files = model_files("granite")
    builder, decoder = PromptBuilder(files, Settings()), TokenDecoder(files.tokenizer)
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS}
    _, request = read_request(body, Caller("test"))
    ids = files.tokenizer.encode(booking([1, 2])).ids

    def parsers():
        return sum(type(one) is Parser for one in gc.get_objects())

    async def abandon():
        prompt = await builder.build(request, request.prompts[0], 10**5, b"")
        before = parsers()
        for cut in range(len(ids)):
            with Generation(request, None, GatewayMetrics(), lambda _: None) as generation:
                generation.choices = [Choice(0, prompt, request.options, (), decoder, generation)]
                for id_ in ids[:cut]:
                    generation.choices[0].token(id_, None)
        assert parsers() == before

    gc.disable()
    try:
        asyncio.run(abandon())
    finally:
        gc.enable()
        builder.close()
