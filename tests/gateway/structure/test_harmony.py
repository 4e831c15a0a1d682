"""Harmony. The texts follow the examples of OpenAI's guide to the format."""

import json
import random
from functools import partial

import numpy as np
import pytest
from jsonschema import validate

from tests.harness import structure as planning
from tests.harness.dialects import CITY
from tests.harness.harmony import TEMPLATE, write_tokenizer
from tests.harness.structure import Parsed, Writer, parse
from trunkline.gateway.errors import ApiError
from trunkline.gateway.prompt import history
from trunkline.gateway.prompt.template import ChatTemplate
from trunkline.gateway.request import Conversation, Format, Message, PastCall, Reasoning, Tool

TOOLS = [
    Tool("weather", None, CITY, strict=True),
    Tool("weather2", "Another."),
    Tool("browser.search", None, CITY, built_in=True),
    Tool("python", None, {"properties": {"code": {"type": "string"}}}, built_in=True),
]
SCHEMA = Format("json_schema", CITY)
OSLO = '{"city": "Oslo", "hot": false}'
NEXT = "<|end|><|start|>assistant"
THINK = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}"
PREAMBLE = f"<|channel|>commentary<|message|>Plan{NEXT}"
WEATHER = Parsed("", "", [["weather", OSLO]], 1)
plan = partial(planning.plan, tail=f"<|message|>Hello{NEXT}")


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmony")
    write_tokenizer(folder)
    writer = Writer(folder, eos="<|return|>")
    yield writer
    writer.grammars.close()


@pytest.fixture(scope="module")
def structure(harmony):
    return harmony.structure(TEMPLATE)


def parse_any_split(answer_plan, text, **how):
    whole = parse(answer_plan, [text], **how)
    for pieces in (text, *([text[:cut], text[cut:]] for cut in range(len(text)))):
        assert parse(answer_plan, pieces, **how) == whole
    return whole


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        (f"{THINK}{FINAL}2 + 2 = 4. <", Parsed("2 + 2 = 4. <", "Hm.")),
        (f"{THINK}{THINK}{PREAMBLE}{FINAL} Done\n", Parsed("Plan\n\n Done\n", "Hm.\n\nHm.")),
        (THINK + PREAMBLE + CALL, Parsed("Plan", "Hm.", WEATHER.calls, 1)),
        (CALL.replace(" <|constrain", "<|constrain"), WEATHER),
        (f" to=functions.weather<|channel|>commentary json<|message|>{OSLO}", WEATHER),
        (
            f"<|channel|>analysis to=browser.search code<|message|>{OSLO}",
            Parsed("", "", [["browser.search", OSLO]], 1),
        ),
        (
            '<|channel|>analysis to=python<|message|>print("é\\n")\n',
            Parsed("", "", [["python", r'{"code": "print(\"é\\n\")\n"}']], 1),
        ),
    ],
)
def test_the_grammar_admits_what_the_parser_reads(harmony, structure, text, parsed):
    answer_plan = plan(structure, tools=TOOLS)
    assert harmony.admits(answer_plan, text)
    assert parse_any_split(answer_plan, text) == parsed
    for cut in range(len(text)):  # cut off anywhere, it shows no markup and completes no call
        part = parse(answer_plan, [text[:cut]], cut_off=True)
        assert part.complete == 0
        for own, whole in ((part.text, parsed.text), (part.thought, parsed.thought)):
            assert whole.startswith(own.removesuffix("<|end|"[: len(own) - own.rfind("<")]))


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("No header.", Parsed("No header.")),
        (f"{FINAL}Write <|end|> last.", Parsed("Write <|end|> last.")),
        ("<|channel|>analysis to=python<|message|>1 + 1", Parsed("", "1 + 1")),
    ],
)
def test_a_plain_request_needs_no_grammar(structure, text, parsed):
    assert plan(structure).constraint is None
    assert parse_any_split(plan(structure), text) == parsed


def test_the_request_decides_how_an_answer_may_end(harmony, structure):
    texts = [FINAL + "Yes", FINAL + OSLO, CALL, PREAMBLE + CALL]

    def admitted(asked=None, **choice):
        answer_plan = plan(structure, asked, tools=TOOLS, **choice)
        never = ["", CALL + NEXT + CALL, CALL.replace("weather", "other"), FINAL + NEXT + FINAL]
        assert not any(harmony.admits(answer_plan, THINK + text) for text in never)
        return [harmony.admits(answer_plan, THINK + text) for text in texts]

    assert admitted() == [True, True, True, True]
    assert admitted(mode="none") == [True, True, False, False]
    assert admitted(mode="required") == [False, False, True, False]
    assert admitted(mode="required", allowed=("weather2",)) == [False] * 4
    assert admitted(SCHEMA) == [False, True, True, False]
    with pytest.raises(ApiError, match="remove the spaces"):
        plan(structure, tools=[Tool("a b")])


@pytest.mark.parametrize("budget", [0, 5])
def test_random_answers_are_valid_however_they_are_split(harmony, structure, budget):
    answer_plan = plan(structure, SCHEMA, tools=TOOLS[::2], reasoning=Reasoning(budget=budget))
    texts, generator = harmony.write(answer_plan, 24), random.Random(0)
    answers = [parse(answer_plan, [text]) for text in texts]
    assert len(texts) == 24 and {answer.complete for answer in answers} == {0, 1}
    assert any(answer.thought for answer in answers) == bool(budget)
    for text, answer in zip(texts, answers, strict=True):
        validate(json.loads(answer.calls[0][1] if answer.calls else answer.text), CITY)
        cuts = [0, *sorted(generator.choices(range(len(text)), k=9)), len(text)]
        assert parse(answer_plan, map(text.__getitem__, map(slice, cuts, cuts[1:]))) == answer


def test_a_budget_ends_the_analysis(harmony, structure):
    def allowed(thought):  # as after a failover
        generated = harmony.tokenizer.encode("<|channel|>analysis<|message|>" + thought).ids
        constraint = plan(structure, reasoning=Reasoning(budget=5)).constraint
        harmony.start([harmony.job(constraint, generated)])
        return {harmony.text([token]) for token in np.flatnonzero(harmony.allowed([0])[0])}

    assert "x" in allowed("xxxx") and "<|return|>" not in allowed("xxxx")
    assert allowed("xxxxx") == {"<", "<|end|>"}


def render(structure, *messages, effort=None, **fields):
    conversation = structure.adapt(Conversation(messages, **fields), Reasoning(effort))
    return history.render(conversation, ChatTemplate({"default": TEMPLATE}, {}), structure.form)


def test_past_turns_are_written_as_the_format_wants(structure):
    calls = (PastCall("a", "weather", OSLO), PastCall("b", "python", '{"code": "1\\n"}'))
    turn = (
        Message("user", "Hi"),
        Message("assistant", "Plan", "Hm.", calls),
        Message("tool", '{"sunny": true}', call_id="a"),
        Message("tool", "1", call_id="b"),
    )
    written = (
        f"<|start|>user<|message|>Hi{NEXT}{THINK}{PREAMBLE}{CALL}<|call|>"
        '<|start|>functions.weather to=assistant<|channel|>commentary<|message|>{"sunny": true}'
        f"{NEXT}<|channel|>analysis to=python<|message|>1\n<|call|>"
        f"<|start|>python to=assistant<|channel|>analysis<|message|>1{NEXT}"
    )
    opening = (
        "<|start|>system<|message|>Reasoning: high\n## browser\n## python<|end|>"
        "<|start|>developer<|message|>Be brief."
        "\n// \ntype weather\n// Another.\ntype weather2<|end|>"
    )
    system, fields = Message("system", "Be brief."), {"tools": TOOLS, "effort": "xhigh"}
    assert render(structure, system, *turn, **fields) == opening + written

    later = Message("assistant", "Sunny.", "Hm."), Message("system", "Go on.")
    assert render(structure, system, *turn, *later, **fields) == (
        f"{opening}{written.replace(THINK, '')}{FINAL}Sunny.<|end|>"
        f"<|start|>developer<|message|>Go on.{NEXT}"
    )
    interrupted = render(structure, system, *turn[:3], later[1], turn[3], **fields)
    assert (
        interrupted.replace("<|start|>developer<|message|>Go on.<|end|>", "") == opening + written
    )
    with pytest.raises(ApiError, match="no such call"):
        render(structure, turn[0], turn[2])


def test_an_answer_can_be_continued(structure):
    text = render(
        structure, Message("assistant", "It is"), effort="none", continue_final_message=True
    )
    assert text == f"<|start|>system<|message|>Reasoning: low{NEXT}{FINAL}It is"


def test_the_flags_take_other_servers_names(harmony):
    for settings in ({"tool_call_parser": "openai"}, {"tool_call_parser": "gpt-oss"}):
        structure = harmony.structure("{{ tools }}", reasoning_parser="gpt-oss", **settings)
        assert parse(plan(structure, tools=TOOLS), [CALL]) == WEATHER
