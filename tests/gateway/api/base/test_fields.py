"""Each server's name for a thing gives the same internal request."""

import json

import pytest

from trunkline.gateway.api.openai.chat import read_request
from trunkline.gateway.request import Caller, Reasoning, ToolChoice

SCHEMA = {"type": "integer"}
TAG = {"type": "structural_tag", "format": {"type": "const_string", "value": "a"}}
F = {"type": "function", "function": {"name": "f"}}


def request_of(**fields):
    return read_request(
        {"messages": [{"role": "user", "content": "Hi"}], **fields}, Caller("test")
    )[1]


@pytest.mark.parametrize(
    ("kind", "value", "names", "nested", "response_format"),
    [
        (
            "json_schema",
            SCHEMA,
            ["json_schema", "guided_json"],
            "json",
            {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
        ),
        ("structural_tag", TAG, ["structural_tag"], "structural_tag", TAG),
        ("regex", "a+", ["regex", "guided_regex"], "regex", None),
        ("ebnf", 'root ::= "a"', ["ebnf", "guided_grammar"], "grammar", None),
        ("choice", ["a", "b"], ["guided_choice"], "choice", None),
    ],
)
def test_formats(kind, value, names, nested, response_format):
    bodies = [{name: value} for name in names] + [{"structured_outputs": {nested: value}}]
    if response_format:
        bodies += [{"response_format": response_format}, {names[0]: json.dumps(value)}]
    for body in bodies:
        shape = request_of(**body).format
        assert (shape.kind, shape.value) == (kind, value)
        assert shape.field.startswith(*body)


@pytest.mark.parametrize(
    ("fields", "choice"),
    [
        ({}, ToolChoice()),
        (
            {"tool_choice": "required", "parallel_tool_calls": False},
            ToolChoice("required", None, False),
        ),
        ({"tool_choice": F}, ToolChoice("required", ("f",), False)),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "auto", "tools": [F]},
                }
            },
            ToolChoice("auto", ("f",)),
        ),
    ],
)
def test_tool_choices(fields, choice):
    assert request_of(tools=[F], **fields).prompts[0].tool_choice == choice


def test_reasoning():
    for fields in (
        {"reasoning_effort": "none", "thinking_budget": 0},
        {"reasoning": {"effort": "none"}, "thinking_token_budget": 0},
        {"reasoning": {"enabled": False, "max_tokens": 0}},
    ):
        assert request_of(**fields).reasoning == Reasoning("none", 0)
