"""A structural tag with schemas, written as rules, means what it means to xgrammar."""

import json

import pytest

from tests.harness.structure import plan
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Format, Tool
from trunkline.gateway.structure.structure import AnswerPlan
from trunkline.protocol.constraints import Constraint

FLAG = {"type": "json_schema", "json_schema": {"type": "boolean"}}
TEXT = {"type": "any_text"}


def part(kind, **fields):
    return {"type": kind, **fields}


def tag(name, content=FLAG, end="</f>"):
    return part("tag", begin=f"<f={name}>", content=content, end=end)


def triggered(**options):
    return part("triggered_tags", triggers=["<f="], tags=[tag("a"), tag("b", TEXT)], **options)


def sequence(*parts):
    return part("sequence", elements=list(parts))


def planned(writer, element):
    return plan(writer.structure(), Format("structural_tag", {"format": element}))


@pytest.mark.parametrize(
    "element",
    [
        triggered(),
        triggered(at_least_one=True, excludes=["abc"]),
        triggered(stop_after_first=True),
        triggered(at_least_one=True, stop_after_first=True),
        sequence(tag("t", TEXT, ["</t>", "!"]), triggered()),
        tag("outer", triggered(), "</o>"),
        part("tags_with_separator", tags=[tag("a"), tag("b")], separator=", "),
        part("tags_with_separator", tags=[tag("a")], separator="", at_least_one=True),
        sequence(part("regex", pattern="[a-c;]+"), part("const_string", value=";"), FLAG, TEXT),
        sequence(part("plus", content=tag("a")), part("optional", content=FLAG)),
        part("or", elements=[FLAG, part("star", content=tag("a"))]),
    ],
    ids=lambda element: element["type"],
)
def test_each_admits_what_the_other_writes(writer, element):
    ours = planned(writer, element)
    theirs = AnswerPlan(Constraint(json.dumps({"type": "structural_tag", "format": element})))
    assert ours.constraint.lark and not ours.constraint.grammar
    call = "<f=a>true</f>"
    texts = [call, f"x{call}y", call * 2, f"{call}abc", "<f=a>1</f>", "<f=c>", f"{call}, {call}"]
    texts += [f"<f=outer>{call}</o>", f"<f=t>a!{call}", "<f=b>x</f>", "<f=b>x"]
    for text in (*texts, *writer.write(ours, 6, steps=40), *writer.write(theirs, 6, steps=40)):
        assert writer.admits(ours, text) == writer.admits(theirs, text), text


def test_beside_ebnf_a_schema_is_plain_or_refused(writer):
    digit = part("grammar", grammar="root ::= [0-9]")
    answer_plan = planned(writer, sequence(digit, FLAG))
    assert writer.admits(answer_plan, "1true") and not writer.admits(answer_plan, "11")
    with pytest.raises(ApiError, match="`multipleOf`"):
        planned(writer, sequence(digit, part("json_schema", json_schema={"multipleOf": 0.5})))


@pytest.mark.parametrize(
    "element",
    [
        sequence(FLAG, 1),
        sequence(part("const_string"), FLAG),
        tag("a", end=None),
        triggered() | {"triggers": [""]},
        triggered() | {"triggers": ["<g="]},
        part("json_schema", json_schema={"type": "array", "uniqueItems": True}),
    ],
)
def test_a_bad_tag_is_refused(writer, element):
    with pytest.raises(ApiError, match="`response_format`"):
        planned(writer, element)


def test_tools_beside_a_clients_grammar(writer):
    asked = Format("ebnf", 'root ::= "<tool_" [0-9]')
    answer_plan = plan(writer.structure(), asked, tools=[Tool("f")])
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    assert [writer.admits(answer_plan, text) for text in (call, "<tool_1", "a")] == [1, 1, 0]
