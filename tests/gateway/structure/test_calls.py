"""Every format's grammar and parser agree, with each other and with the format's own spelling."""

import json
import random
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import pytest

from tests.harness.schemas import Validator, random_schema
from tests.harness.structure import Writer, parse, plan
from tests.harness.texts import model_folder
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Conversation, Format, Message, PastCall, Tool
from trunkline.gateway.structure.calls.formats import FORMATS, HARMONY, call_format
from trunkline.gateway.structure.calls.prompting import with_calls_as_text, with_tools_described
from trunkline.shared.child import StartupError

WEATHER = Tool(
    "weather",
    "The forecast.",
    {
        "type": "object",
        "properties": {"city": {"type": "string"}, "options": {"$ref": "#/$defs/options"}},
        "required": ["city"],
        "$defs": {
            "options": {
                "properties": {"days": {"items": {"type": "integer"}}, "rain": {"type": "boolean"}}
            }
        },
    },
)
NOW = Tool("now")
TOOLS = WEATHER, NOW

CITY = 'Os"lo\\ }) </tool_call> True, [x]'
QUOTED = json.dumps(CITY)
ARGUMENTS = {"city": CITY, "options": {"days": [1, 2], "rain": True}}
JSON = json.dumps(ARGUMENTS)
BEGIN, SEP, END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
SAMPLES = {
    "hermes": f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    "qwen3_coder": f"<tool_call>\n<function=weather>\n<parameter=city>\n{CITY}\n</parameter>\n"
    '<parameter=options>\n{"days": [1, 2], "rain": true}\n</parameter>\n</function>\n</tool_call>\n'
    "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "llama3": f'<|python_tag|>{{"name": "weather", "parameters": {JSON}}}; '
    '{"name": "now", "parameters": {}}',
    "mistral": f'[TOOL_CALLS] [{{"name": "weather", "arguments": {JSON}}}, '
    '{"name": "now", "arguments": {}}]',
    "mistral_args": f"[TOOL_CALLS]weather[ARGS]{JSON}[TOOL_CALLS]now[ARGS]{{}}",
    "pythonic": f'[weather(city={QUOTED}, options={{"days": [1, 2], "rain": True}}), now()]',
    "deepseekv3": f"<｜tool▁calls▁begin｜>{BEGIN}function{SEP}weather\n```json\n{JSON}\n```{END}\n"
    f"{BEGIN}function{SEP}now\n```json\n{{}}\n```{END}<｜tool▁calls▁end｜>",
    "deepseekv31": f"<｜tool▁calls▁begin｜>{BEGIN}weather{SEP}{JSON}{END}{BEGIN}now{SEP}{{}}{END}"
    "<｜tool▁calls▁end｜>",
}
SAMPLES["longcat"] = SAMPLES["hermes"].replace("\n<tool_", "\n<longcat_tool_")
SAMPLES["longcat"] = "<longcat_" + SAMPLES["longcat"][1:].replace("\n</", "\n</longcat_")
NESTED = '{"days": [1, 2], "rain": true}'
LISTED = f'[{{"name": "weather", "arguments": {JSON}}}, {{"name": "now", "arguments": {{}}}}]'
SAMPLES |= {
    "mistral_ids": SAMPLES["mistral_args"].replace("weather[", "weather[CALL_ID]a1b2c3d4e["),
    "nemotron_json": f"<TOOLCALL>{LISTED}</TOOLCALL>",
    "granite": f"<|tool_call|>{LISTED}",
    "lfm2": f"<|tool_call_start|>[weather(city={CITY!r}, options={ARGUMENTS['options']}), now()]"
    "<|tool_call_end|>",
    "seed_oss": f"<seed:tool_call>\n<function=weather>\n<parameter=city>{CITY}</parameter>\n"
    f"<parameter=options>{ARGUMENTS['options']}</parameter>\n</function>\n</seed:tool_call>\n"
    "<seed:tool_call>\n<function=now>\n</function>\n</seed:tool_call>",
    "glm45": f"<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>{CITY}</arg_value>\n"
    f"<arg_key>options</arg_key>\n<arg_value>{NESTED}</arg_value>\n</tool_call>\n"
    "<tool_call>now\n</tool_call>",
    "gemma4": f'<|tool_call>call:weather{{city:<|"|>{CITY}<|"|>,options:{{days:[1, 2],rain:true}}}}'
    "<tool_call|><|tool_call>call:now{}<tool_call|>",
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:9"
    f"<|tool_call_argument_begin|>{JSON}<|tool_call_end|><|tool_call_begin|>functions.now:10"
    "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    "minimax_m2": f'<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">{CITY}'
    f'</parameter>\n<parameter name="options">{NESTED}</parameter>\n</invoke>\n'
    '<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    "deepseekv4": '<§tool_calls>\n<§invoke name="weather">\n<§parameter name="city" string="true">'
    f'{CITY}</§parameter>\n<§parameter name="options" string="false">{NESTED}</§parameter>\n'
    '</§invoke>\n<§invoke name="now">\n\n</§invoke>\n</§tool_calls>'.replace("§", "｜DSML｜"),
}
SAMPLES["glm47"] = SAMPLES["glm45"].replace("\n", "")
SAMPLES["deepseekv32"] = SAMPLES["deepseekv4"].replace("tool_calls", "function_calls")
each_format = pytest.mark.parametrize("name", [f.names[0] for f in FORMATS if f is not HARMONY])


def decoded(parsed):
    return [(name, json.loads(arguments)) for name, arguments in parsed.calls]


def parse_split_anyhow(answer_plan, text, *, cut_off=False, tries=8):
    whole = parse(answer_plan, [text], cut_off=cut_off)
    assert parse(answer_plan, text, cut_off=cut_off) == whole
    rng = random.Random(text)
    for _ in range(tries):
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(1, 12)))
        pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
        assert parse(answer_plan, pieces, cut_off=cut_off) == whole
    return whole


@each_format
def test_the_formats_own_spelling_is_admitted_and_parsed(writer, name):
    structure = writer.structure("<think></think>", tool_call_parser=name)
    for mode, before, after, text in [
        ("required", "", "", ""),
        ("auto", "", "", ""),
        (
            "auto",
            "<think>\nA <tool_call>?\n</think>\n\nI <[{ see.\n",
            "\nDone <",
            "I <[{ see.\nDone <",
        ),
    ]:
        answer_plan = plan(structure, tools=TOOLS, mode=mode)
        assert writer.admits(answer_plan, before + SAMPLES[name] + after)
        parsed = parse_split_anyhow(answer_plan, before + SAMPLES[name] + after, tries=200)
        assert decoded(parsed) == [("weather", ARGUMENTS), ("now", {})]
        assert (parsed.text, parsed.complete) == (text, 2)
        assert parsed.thought == ("A <tool_call>?" if before else "")


@each_format
def test_a_cut_off_answer_streams_its_arguments_and_leaks_no_markup(writer, name):
    answer_plan = plan(writer.structure(tool_call_parser=name), tools=TOOLS, mode="required")
    sample = SAMPLES[name]
    arguments = parse(answer_plan, [sample]).calls[0][1]
    for end in range(len(sample)):
        parsed = parse_split_anyhow(answer_plan, sample[:end], cut_off=True, tries=1)
        assert parsed.text == "" and all(arguments.startswith(a) for _, a in parsed.calls[:1])
        if parsed.complete:
            assert parsed.calls[0][1] == arguments
    parser = answer_plan.parser(0)
    assert parser.feed(sample[: sample.index("Os") + 2])[-1].text == '{"city": "Os'


@pytest.mark.parametrize(  # the others differ from one of these only in their tags
    "name",
    [
        *("hermes", "llama3", "mistral", "mistral_ids", "kimi_k2", "deepseekv3", "pythonic"),
        *("gemma4", "qwen3_coder", "seed_oss", "glm47", "deepseekv4"),
    ],
)
def test_random_calls_of_random_tools_are_valid(writer, name):
    structure, seen = writer.structure(tool_call_parser=name), 0
    for seed in range(10):
        rng = random.Random(f"{name} {seed}")
        tools = [Tool(f"tool{k}", None, random_schema(rng, "object")) for k in range(2)]
        try:
            answer_plan = plan(structure, tools=tools, mode="required", parallel=seed % 2 == 0)
        except ApiError as error:
            assert "No object obeys" in error.message
            continue
        schemas = {tool.name: Validator(tool.parameters) for tool in tools}
        for text in writer.write(answer_plan, seed=seed, steps=300):
            parsed = parse_split_anyhow(answer_plan, text, tries=2)
            valid = all(schemas[tool].is_valid(value) for tool, value in decoded(parsed))
            assert valid == (parsed.violation is None), (tools, text)
            assert parsed.text == "" and parsed.complete == len(parsed.calls) >= 1
            assert seed % 2 == 0 or parsed.complete == 1
            seen += 1
    assert seen > 10


@each_format
def test_tool_choice(writer, name):
    structure, both = writer.structure(tool_call_parser=name), SAMPLES[name]

    def admits(text, asked=None, **choice):
        return writer.admits(plan(structure, asked, tools=TOOLS, **choice), text)

    assert admits("Hello") and admits("Hello", mode="none") and admits("Hello", parallel=False)
    assert not admits("Hello", mode="required")
    assert not admits(both, mode="none")
    assert not admits(both, parallel=False)
    assert not admits(both, mode="required", allowed=("now",))
    assert not admits(both.replace("[1, 2]", "[1, 2.5]"))
    assert not admits("<<[[{{" + both.replace("[1, 2]", "[1, 2.5]"))

    answer = Format("json_schema", {"properties": {"say": {"type": "string"}}})
    quoting = json.dumps({"say": both}, ensure_ascii=False)
    assert admits(both, answer) and admits(quoting, answer) and not admits("Hello", answer)
    assert not admits(quoting, answer, mode="required")
    either = plan(structure, answer, tools=TOOLS)
    assert parse_split_anyhow(either, quoting).text == quoting
    assert parse_split_anyhow(either, both).complete == 2


def test_xml_tells_strings_from_other_values_by_the_schema(writer):
    properties = {
        "text": {"type": "string"},
        "flag": {"type": "boolean"},
        "maybe": {"type": ["string", "null"]},
        "size": {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 10}]},
    }
    tool = Tool("f", None, {"properties": properties})
    answer_plan = plan(writer.structure(tool_call_parser="qwen3_coder"), tools=[tool])
    for key, text, value in [
        ("text", "12", "12"),
        ("text", "\n<a>\n</a>\n", "\n<a>\n</a>\n"),
        ("text", "", ""),
        ("maybe", "null", None),
        ("maybe", "nullable", "nullable"),
        ("maybe", "None", None),
        ("maybe", "True", "True"),
        ("text", "None", "None"),
        ("flag", "False", False),
        ("flag", "true", True),
        ("size", "12", 12),
        ("size", "5", "5"),
    ]:
        call = f"<function=f>\n<parameter={key}>\n{text}\n</parameter>\n</function>"
        call = f"<tool_call>\n{call}\n</tool_call>"
        assert writer.admits(answer_plan, call)
        assert decoded(parse_split_anyhow(answer_plan, call)) == [("f", {key: value})]


def test_xml_holds_lengths_and_compiles_them_in_time_for_a_real_vocabulary():
    writer = Writer(Path(model_folder("smollm3")), eos="<|im_end|>")
    structure = writer.structure(tool_call_parser="qwen3_coder")
    with closing(writer.grammars):
        for bounds, good, bad in [
            ({"maxLength": 100}, ["", "x" * 100], ["x" * 101]),
            ({"minLength": 50}, ["x" * 50], ["x" * 49]),
            ({"minLength": 2}, ["x\n", "x<b>"], ["x"]),
            ({"maxLength": 300}, ["a\n<b>", "x" * 298 + "<b"], ["x" * 301, "x" * 299 + "<b"]),
        ]:
            tool = Tool("f", None, {"properties": {"a": {"type": "string", **bounds}}}, strict=True)
            answer_plan = plan(structure, tools=[tool], mode="required")
            for text in good + bad:
                call = f"<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>"
                call = f"<tool_call>\n{call}\n</tool_call>"
                assert writer.admits(answer_plan, call) == (text in good), (bounds, text)


def test_llama_may_say_that_a_call_is_of_a_function(writer):
    answer_plan = plan(writer.structure(tool_call_parser="llama3"), tools=TOOLS)
    call = f'{{"type": "function", "name": "weather", "parameters": {JSON}}}'
    assert writer.admits(answer_plan, call)
    assert not writer.admits(answer_plan, call.replace("[1, 2]", "[1, 2.5]"))
    assert decoded(parse_split_anyhow(answer_plan, call)) == [("weather", ARGUMENTS)]


def test_json_that_begins_like_an_unmarked_call_is_still_the_answer(writer):
    structure = writer.structure(tool_call_parser="llama3")
    answer_plan = plan(structure, Format("json_object"), tools=TOOLS)
    for text in ('{"name": "now", "age": 1}', '{"type": "function", "name": "f"}'):
        assert parse_split_anyhow(answer_plan, text).text == text


def test_text_without_calls_is_kept_exactly(writer):
    answer_plan = plan(writer.structure(), tools=TOOLS)
    for text in ("", " ", "\n a <tool \n", "a <tool_call"):
        assert parse_split_anyhow(answer_plan, text).text == text


def test_call_ids_differ_and_suit_the_template(writer):
    parser = plan(writer.structure(tool_call_parser="mistral"), tools=TOOLS).parser(0)
    ids = [event.id for event in parser.feed(SAMPLES["mistral"]) if hasattr(event, "id")]
    assert len(set(ids)) == 2 and all(len(each) == 9 and each.isalnum() for each in ids)


CONTAINS = {"properties": {"a": {"contains": {"const": 1}}}}


@pytest.mark.parametrize(
    ("tools", "choice", "words", "param"),
    [
        ([NOW, NOW], {}, "Two tools", "tools"),
        ([Tool('a"b')], {}, "tool name", "tools"),
        ([Tool(f"t{k}") for k in range(513)], {}, "at most 512", "tools"),
        ([Tool("f", None, {"type": "string"})], {}, "No object obeys", "tools"),
        ([Tool("f", None, CONTAINS, strict=True)], {}, "`f`, at `#/properties/a`", "tools"),
        ([NOW], {"allowed": ("then",)}, "not among", "tool_choice"),
        ([], {"mode": "required"}, "allows no tool", "tool_choice"),
    ],
)
def test_bad_tools_are_refused(writer, tools, choice, words, param):
    with pytest.raises(ApiError, match=words) as refusal:
        plan(writer.structure(), tools=tools, **choice)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    ("template", "flag", "expected"),
    [
        ("<tool_call>{}</tool_call>", None, "hermes"),
        ("<tool_call>\n<function=f>\n<parameter=a>", None, "qwen3_coder"),
        ("[TOOL_CALLS] [", None, "mistral"),
        ("[TOOL_CALLS]{{ name }}[ARGS]", "mistral", "mistral_args"),
        ('Environment: ipython {"name": f, "parameters": a}', None, "llama3"),
        ("<｜tool▁calls▁begin｜> ```json", None, "deepseekv3"),
        ("<｜tool▁calls▁begin｜>", None, "deepseekv31"),
        ("[func_name1(params_name1=params_value1)]", None, "pythonic"),
        ("<longcat_tool_call>", None, "longcat"),
        ("<tool_call>", "llama3_json", "llama3"),
        ("", "qwen25", "hermes"),
        ("", "mistral", "mistral"),
        ("", "mistral_args", "mistral_args"),
        ("[TOOL_CALLS] [CALL_ID] [ARGS]", "mistral_args", "mistral_ids"),
        ("", "glm", "glm45"),
        ("", "glm47", "glm47"),
        ("<tool_call>f<arg_key>a</arg_key><arg_value>", "glm45", "glm47"),
        ("", "minimax-m2", "minimax_m2"),
        ("", "deepseek_v32", "deepseekv32"),
    ],
)
def test_the_format_comes_from_the_flag_or_the_template(template, flag, expected):
    assert call_format(flag, template).names[0] == expected


def test_unknown_formats_are_refused(writer):
    with pytest.raises(StartupError, match="--tool-call-parser other is unknown"):
        writer.structure(tool_call_parser="other")
    with pytest.raises(ApiError, match="--tool-call-parser"):
        plan(writer.structure("{{ tools }} <invoke>"), tools=TOOLS)


@each_format
def test_a_template_without_tools_is_told_of_them_in_the_format(writer, name):
    structure = writer.structure("{{ messages }} No tools here.", tool_call_parser=name)
    told = with_tools_described(Conversation((Message("user", "Rain?"),), TOOLS), structure.form)
    assert "The forecast." in told.messages[0].content and not told.tools
    past = PastCall("1", "weather", JSON), PastCall("2", "now", "")
    calls = with_calls_as_text(Message("assistant", calls=past), structure.form)
    parsed = parse(plan(structure, tools=TOOLS), [calls.content])
    assert decoded(parsed) == [("weather", ARGUMENTS), ("now", {})]
