"""Regular expressions, choices, EBNF and structural tags."""

import json
import re

import pytest

from tests.harness.structure import plan
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Format


@pytest.fixture(scope="module")
def planned(writer):
    structure = writer.structure()
    return lambda kind, value: plan(structure, Format(kind, value, field=kind))


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(yes|no)\.$",
        r"\d{3}-\w+(\s\S)?",
        r"[^\W\d]\D\\\"\n",
        r"(?i)[a-c]x(?s:.)",
        "[é-ü😀-😎]{2}.{3}",
        "(a|b)*a(a|b){10}",  # too many states for an automaton
        r"[^\]]{1,500}\]",
    ],
)
def test_a_pattern_holds(writer, planned, pattern):
    texts = writer.write(planned("regex", pattern), count=32)
    assert texts and all(re.fullmatch(pattern, text) for text in texts)


def test_a_choice_gives_each_of_its_texts_and_no_other(writer, planned):
    choices = ["a", "ab", 'é "x"\n', "a|b.*"]
    assert set(writer.write(planned("choice", choices[2:]), count=32)) == set(choices[2:])
    assert all(writer.admits(planned("choice", choices), text) for text in choices)
    assert not writer.admits(planned("choice", choices), "b")


def test_ebnf(writer, planned):
    texts = writer.write(planned("ebnf", 'root ::= "(" root ")" | [0-9]'))
    assert texts and all(
        re.fullmatch(r"\(*\d\)*", t) and t.count("(") == t.count(")") for t in texts
    )


def test_a_structural_tag_holds_its_schema_in_either_spelling(writer, planned):
    schema = {"type": "string", "pattern": "^a+$", "maxLength": 2}
    content = {"type": "json_schema", "json_schema": schema}
    tag = {"type": "tag", "begin": "<f=a>", "content": content, "end": "</f>"}
    for value in (
        {"structures": [{"begin": "<f=a>", "schema": schema, "end": "</f>"}], "triggers": ["<f="]},
        {"format": {"type": "triggered_tags", "triggers": ["<f="], "tags": [tag]}},
    ):
        answer_plan = planned("structural_tag", value)
        assert writer.admits(answer_plan, 'Say <f=a>"aa"</f> so')
        assert not writer.admits(answer_plan, 'Say <f=a>"aaa"</f>')


def test_json_object_is_any_object_and_stop_strings_cannot_cut_it(writer, planned):
    answer_plan = planned("json_object", None)
    texts = writer.write(answer_plan, count=32)
    assert texts and all(isinstance(json.loads(text), dict) for text in texts)
    assert not answer_plan.stops_apply and planned("regex", "a").stops_apply


@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        ("regex", "(?<=a)b", "look-behind"),
        ("regex", "[" * 16000, "not closed"),
        ("regex", "[a", "no regular expression"),
        ("regex", "(" * 5000 + ")" * 5000, "nested too deeply"),
        ("regex", "a" * 20000, "16,384"),
        ("regex", 1, "must be a string"),
        ("choice", [], "at least one string"),
        ("structural_tag", {"structures": [{}]}, "needs a `format`"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_format_is_refused(planned, kind, value, words):
    with pytest.raises(ApiError, match=words) as refusal:
        planned(kind, value)
    assert refusal.value.param == kind
