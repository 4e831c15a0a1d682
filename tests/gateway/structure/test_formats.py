"""A template's own calls are detected, admitted and parsed; and what is particular to a format."""

import json
import random
import re
from contextlib import closing

import pytest

from bench.formats import Masks, RoundTrip
from tests.harness.schemas import Validator, random_instance, random_schema
from tests.harness.structure import parse, plan
from trunkline.gateway.errors import ApiError
from trunkline.gateway.prompt.escape import Escaper
from trunkline.gateway.prompt.history import render
from trunkline.gateway.prompt.template import ChatTemplate
from trunkline.gateway.request import Conversation, Format, Message, PastCall, Tool
from trunkline.gateway.structure.calls.formats import call_format
from trunkline.gateway.structure.calls.prompting import written_calls
from trunkline.gateway.structure.structure import Structure
from trunkline.shared.settings.structure import StructureSettings


def template(call, opening="", separator="", closing="", *, intro="", think="<think>…</think>"):
    """In `call`, `EACH … END` repeats for the arguments `k` and `v`. A `¶` is a line break."""
    call = call.replace("EACH", "{% for k, v in c.function.arguments.items() %}")
    call = call.replace("END", "{% endfor %}").replace("NAME", "{{ c.function.name }}")
    call = call.replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")
    call = call.replace("VALUE", "{{ v if v is string else v | tojson }}")
    source = (
        intro + "{{ tools | tojson }}{% for m in messages %}#{{ m.role }}{{ m.tool_call_id }}:"
        "{% if m.reasoning_content %}" + think.replace("…", "{{ m.reasoning_content }}")
    )
    source += "{% endif %}{{ m.content }}{% if m.tool_calls %}" + opening
    source += "{% for c in m.tool_calls %}" + call
    source += "{% if not loop.last %}" + separator + "{% endif %}{% endfor %}" + closing
    source += "{% endif %}{{ eos_token }}{% endfor %}#assistant:"
    return source.replace("¶", "{{ '\\n' }}")


def dsml(section):
    call = (
        '<§invoke name="NAME">¶EACH<§parameter name="{{ k }}" '
        'string="{{ (v is string) | tojson }}">VALUE</§parameter>¶END</§invoke>¶'
    )
    source = template(call, f"¶¶<§{section}>¶", "", f"</§{section}>")
    return source.replace("§", "{{ '｜DSML｜' }}")  # so that only a rendering shows the format


GLM = "¶<tool_call>NAME¶EACH<arg_key>{{ k }}</arg_key>¶<arg_value>VALUE</arg_value>¶END</tool_call>"
GEMMA_VALUE = (
    '{% macro put(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k in v %}{{ k }}:{{ put(v[k]) }}{{ "," if not loop.last }}{% endfor %}}'
    '{% elif v is sequence %}[{% for x in v %}{{ put(x) }}{{ "," if not loop.last }}{% endfor %}]'
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
LISTED = '{"name": "NAME", "arguments": ARGUMENTS}'
TEMPLATES = {
    "glm45": template(GLM),
    "glm47": template(GLM.replace("¶", "")),
    "seed_oss": template(
        "¶<seed:tool_call>¶<function=NAME>¶EACH<parameter={{ k }}>{{ v }}</parameter>¶END"
        "</function>¶</seed:tool_call>",
        intro="{% for t in tools or [] %}{{ t.function.parameters.properties.keys() }}{% endfor %}",
        think="<seed:think>…</seed:think>",
    ),
    "minimax_m2": template(
        '<invoke name="NAME">¶EACH<parameter name="{{ k }}">VALUE</parameter>¶END</invoke>¶',
        "¶<minimax:tool_call>¶",
        closing="</minimax:tool_call>",
    ),
    "deepseekv32": dsml("function_calls"),
    "deepseekv4": dsml("tool_calls"),
    "gemma4": template(
        "<|tool_call>call:NAME{{ put(c.function.arguments) }}<tool_call|>",
        intro=GEMMA_VALUE + "<|tool_response>",
        think="<|channel>thought¶…¶<channel|>",
    ),
    "kimi_k2": template(
        "<|tool_call_begin|>{{ c.id }}{{ '' if c.id.startswith('functions') else c.function.name }}"
        "<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
    ),
    "nemotron_json": template(LISTED, "<TOOLCALL>[", ", ", "]</TOOLCALL>"),
    "granite": template(LISTED, "<|tool_call|>[", ", ", "]", intro="<|start_of_role|>"),
    "lfm2": template(
        "NAME(EACH{{ k }}={{ '%r' % (v,) }}{{ ', ' if not loop.last }}END)",
        "<|tool_call_start|>[",
        ", ",
        "]<|tool_call_end|>",
        intro="<|im_start|>List of tools: ",
    ),
    "mistral": template(LISTED[:-1] + ', "id": "{{ c.id }}"}', "[TOOL_CALLS][", ", ", "]"),
    "mistral_ids": template("[TOOL_CALLS]NAME[CALL_ID]{{ c.id }}[ARGS]ARGUMENTS"),
}


@pytest.fixture(scope="module")
def masks():
    with closing(Masks(TEMPLATES.values())) as masks:
        yield masks


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_templates_calls_make_the_round_trip(masks, name):
    trip = RoundTrip(TEMPLATES[name], masks)
    assert trip.form.names[0] == name and trip.can.calls and trip.lists_tools
    assert list(trip.faults()) == []
    assert {"several calls", "text before", "reasoning before", "a grammar"} <= trip.seen


def test_the_round_trip_would_notice_another_spelling(masks):
    faults = RoundTrip(TEMPLATES["glm47"].replace("</arg_value>", "</arg_value> "), masks).faults()
    assert "is masked" in next(faults)


def call_of(name, arguments, tool="f"):
    return written_calls(call_format(name, ""), [PastCall("", tool, json.dumps(arguments))])


@pytest.mark.parametrize("name", ["gemma4", "deepseekv4", "lfm2"])
def test_generated_values_come_back_or_are_masked_as_in_json(writer, name):
    """These formats tell a string from any other value, whatever the schema."""
    structures, walked = [writer.structure(tool_call_parser=n) for n in (name, "hermes")], 0
    for seed in range(25):
        rng = random.Random(seed)
        schema = random_schema(rng, "object")
        try:
            own, reference = (plan(each, tools=[Tool("f", None, schema)]) for each in structures)
        except ApiError:
            continue
        for value in (random_instance(rng, schema, schema) for _ in range(4)):
            if not (isinstance(value, dict) and all(map(str.isidentifier, value))):
                continue
            if writer.admits(own, text := call_of(name, value)):
                parsed = parse(own, text)
                assert json.loads(parsed.calls[0][1]) == value
                assert Validator(schema).is_valid(value) == (parsed.violation is None)
                walked += 1
            else:
                assert not writer.admits(reference, call_of("hermes", value)), (schema, value)
    assert walked > 20


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("glm47", "None", "None"),
        ("glm47", "null", None),
        ("glm47", "['a']", "['a']"),
        ("seed_oss", "None", None),
        ("seed_oss", '[\'a"\', True, "\\x01"]', ['a"', True, "\x01"]),
        ("seed_oss", '["a", null]', ["a", None]),
        ("seed_oss", "[1], [2]", "[1], [2]"),
        ("seed_oss", "['open", "['open"),
    ],
)
def test_a_value_of_any_type_is_read_as_the_template_would_have_written_it(
    writer, name, text, value
):
    tools = [Tool("f", None, {"properties": {"a": {}}})]
    answer_plan = plan(writer.structure(tool_call_parser=name), tools=tools)
    call = call_of(name, {"a": text})
    assert writer.admits(answer_plan, call)
    assert json.loads(parse(answer_plan, call).calls[0][1]) == {"a": value}


@pytest.mark.parametrize("name", ["gemma4", "glm47", "kimi_k2"])
def test_names_and_keys_may_resemble_markup_and_each_other(writer, name):
    arguments = {"xml:lang": "en", "$filter(a)": 1, "x": {"http://a/b": 1, "": 2, "k,": 3}}
    kinds = {"xml:lang": "string", "$filter(a)": "integer", "x": "object"}
    schema = {"properties": {key: {"type": kind} for key, kind in kinds.items()}}
    tools = [Tool(tool, None, schema) for tool in ("a", "a:1", "a b", "ab")]
    answer_plan = plan(writer.structure(tool_call_parser=name), tools=tools)
    for tool in tools:
        call = call_of(name, arguments, tool.name)
        assert writer.admits(answer_plan, call)
        [(called, text)] = parse(answer_plan, call).calls
        assert (called, json.loads(text)) == (tool.name, arguments)


def test_a_line_break_after_a_required_call_does_not_force_another(writer):
    structure = writer.structure(tool_call_parser="qwen3_coder")
    answer_plan, call = (
        plan(structure, tools=[Tool("f")], mode="required"),
        call_of("qwen3_xml", {}),
    )
    for text in (f"\n{call}\n", f"{call}\n{call}\n"):
        assert writer.admits(answer_plan, text) and parse(answer_plan, text).text == ""
    assert not writer.admits(answer_plan, "\n" * 4 + call)


def test_granite_may_spell_its_marker_as_text(writer):
    structure = writer.structure(tool_call_parser="granite")
    call = '<tool_call>[{"name": "f", "arguments": {}}]'
    for asked in (None, Format("json_object")):
        answer_plan = plan(structure, asked, tools=[Tool("f")])
        assert writer.admits(answer_plan, call) and parse(answer_plan, call).calls == [["f", "{}"]]


def test_kimi_sees_past_calls_under_its_own_ids_and_a_result_for_each_in_their_order():
    def turn(*calls):
        return Message("assistant", calls=tuple(PastCall(id_, name, "{}") for id_, name in calls))

    def result(id_, text):
        return Message("tool", text, call_id=id_)

    messages = (
        *(Message("user", "Go"), turn(("a", "f"), ("b", "g"), ("c", "h"))),
        *(result("c", "H"), result("a", "F"), turn(("a", "g")), result("a", "G")),
    )
    chat = ChatTemplate({"default": TEMPLATES["kimi_k2"]}, {})
    text = render(Conversation(messages), chat, call_format("kimi_k2", ""))
    assert re.findall(r"functions\.(\w:\d)<", text) == ["f:0", "g:1", "h:2", "g:3"]
    results = re.findall(r"#toolfunctions\.([^#]+)", text)
    assert results == ["f:0:F", "g:1:...", "h:2:H", "g:3:G"]


def test_a_template_may_change_its_own_lists_and_no_others():
    queue = "{% set ns = namespace(ids=given) %}{{ ns.ids.append(2) or ns.ids.pop(0) }}{{ ns.ids }}"
    given = {"given": [1]}
    conversation = Conversation((Message("user", "Go"),), template_kwargs=given)
    assert ChatTemplate({"default": queue}, {}).render(conversation) == "1[2]"
    with pytest.raises(ApiError, match="unsafe"):
        ChatTemplate({"default": "{{ given.append(2) }}"}, {}).render(conversation)
    assert given == {"given": [1]}


def test_only_the_formats_own_markup_becomes_special_tokens(masks):
    tokenizer = type(masks.tokenizer).from_str(masks.tokenizer.to_str())
    structure = Structure(StructureSettings(), TEMPLATES["gemma4"], tokenizer)
    assert structure.stop_ids == (tokenizer.token_to_id("<|tool_response>"),)
    escaper, spelled = Escaper(tokenizer), '<|"|>}<tool_call|>'
    call = PastCall("1", "f", json.dumps({"a": spelled}))
    messages = Message("user", spelled), Message("assistant", calls=(call,))
    # By the template, and by the server where the template writes no calls.
    for source in (TEMPLATES["gemma4"], "{% for m in messages %}{{ m.content }}{% endfor %}"):
        chat = ChatTemplate({"default": source}, {})
        text = render(escaper.escape(Conversation(messages)), chat, structure.form)
        tokens = tokenizer.encode(text).tokens
        assert (tokens.count('<|"|>'), tokens.count("<tool_call|>")) == (2, 1)
