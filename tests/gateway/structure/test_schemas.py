"""A schema's grammar admits only what `jsonschema` does, and the usual values among those."""

import json
import random
import re
from datetime import date, datetime
from ipaddress import IPv4Address, IPv6Address
from uuid import UUID

import numpy as np
import pytest

from tests.harness.schemas import LEAVES, Validator, random_schema, random_value
from tests.harness.structure import parse, plan
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Format
from trunkline.gateway.structure.grammar.work import Work
from trunkline.gateway.structure.schema.checker import Checker
from trunkline.gateway.structure.schema.reader import read_schema


@pytest.fixture(scope="module")
def planned(writer):
    structure = writer.structure()
    return lambda schema, strict=True: plan(structure, Format("json_schema", schema, strict))


def test_every_answer_that_ends_is_valid_or_reported(writer, planned):
    held = reported = 0
    for seed in range(100):
        schema = random_schema(random.Random(seed))
        try:
            answer_plan = planned(schema, strict=False)
        except ApiError as error:
            assert "admits no answer" in error.message, schema
            continue
        validator = Validator(schema)
        for text in writer.write(answer_plan, seed=seed, steps=200):
            violation = parse(answer_plan, [text]).violation
            assert validator.is_valid(json.loads(text)) == (violation is None), (schema, text)
            held += answer_plan.layout.unheld is None
            reported += violation is not None
    assert held > 500 and reported > 5


def test_the_checker_agrees_with_jsonschema():
    valid = 0
    for seed in range(400):
        rng = random.Random(seed)
        source = random_schema(rng)
        schema, validator = read_schema(source, Work(10**7)), Validator(source)
        for value in [random_value(rng) for _ in range(25)]:
            admitted = Checker(Work(10**7)).admit([schema], value)
            assert admitted == validator.is_valid(value), (source, value)
            valid += admitted
    assert valid > 1000


def thing(**properties):
    return {"type": "object", "properties": properties}


INTEGER, STRING = {"type": "integer"}, {"type": "string"}
CAT = {**thing(kind={"const": "cat"}, lives=INTEGER), "required": ["kind"]}
DOG = {**thing(kind={"const": "dog"}, tricks=STRING), "required": ["kind"]}
NODE = thing(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]})
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)[\w'+.-]*[\w+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
HTTP_URL = {**STRING, "format": "uri", "minLength": 1, "maxLength": 2083}  # Pydantic's
CONDITIONAL = {
    **thing(kind={"enum": ["a", "b"]}, size=INTEGER),
    "required": ["kind"],
    "if": thing(kind={"const": "a"}),
    "then": {"required": ["size"]},
}


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (STRING, ["", 'a"\\\n😀', "\x01", 1]),
        ({**STRING, "minLength": 2, "maxLength": 3}, ["a", "ab", "日本語", "abcd"]),
        ({**STRING, "minLength": 1}, ["", "\n", "a\n"]),
        ({**STRING, "maxLength": 100}, ["x" * 100, "x" * 101]),
        ({**STRING, "maxLength": 300}, ["x" * 290 + '"y"', "é" * 300, "x" * 301, "x" * 300 + "\n"]),
        ({"pattern": "^[a-z]+$", "maxLength": 3}, ["abc", "abcd", "", "A"]),
        ({"format": "email", "pattern": ZOD_EMAIL}, ["a.b@c.org", ".a@c.org", "a..b@c.org"]),
        ({"format": "time", "pattern": r"^\d\d:\d\d$"}, ["12:30", "12:30:00Z"]),
        ({"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ["1.5", "-.5", "", "+", "-."]),
        ({"pattern": r"^(?=.*[A-Z])(?=.*\d).{4,}$"}, ["aB1c", "aB1", "abc1", "ABCD"]),
        ({"pattern": r"^(?!\s*$)(?!\d)(?!a$)"}, ["b", " b", " ", "\xa0", "٣", "a\n", "a\nb"]),
        (HTTP_URL, ["https://a.org/b%20c?d", "a:" + "b" * 2000, "a:" + "b" * 2082]),
        ({"pattern": "^[^<>]*$", "maxLength": 255}, ["", 'a"\n', "é" * 255, "x" * 256, "<"]),
        ({"pattern": "^https://"}, ["https://example.org", "http://a"]),
        ({"pattern": "^.{1,150}$"}, ["x" * 150, "x" * 151, 'a"b']),
        ({**STRING, "not": {"enum": ["root", "ro"]}}, ["root", "ro", "roo", "roots", ""]),
        ({**INTEGER, "minimum": -12, "exclusiveMaximum": 105}, [-13, -12, 0, 99, 104, 105, 1000]),
        ({**INTEGER, "multipleOf": 7, "minimum": 10}, [7, 14, 15, 700007]),
        ({"exclusiveMinimum": 0, "maximum": 1.5}, [0, 0.001, 1, 1.5, 1.51, 2, -1]),
        ({"type": "number", "multipleOf": 0.25}, [0.75, -2, 0.3, 10.5]),
        ({"type": "number"}, [0, -1.5e-30, 12345678901234567890, "1"]),
        ({"type": ["string", "null"], "enum": ["a", None, 1]}, ["a", None, 1]),
        ({"required": ["a"]}, [{"a": [1]}, {}, {"b": 1}, {"a": 1, "b": 2}]),
        (
            {**thing(a=INTEGER, b=STRING), "required": ["b"]},
            [{"b": ""}, {"a": 1, "b": ""}, {"a": 1}],
        ),
        ({**thing(name=INTEGER), "additionalProperties": STRING}, [{"note": ""}, {"name": ""}]),
        ({**thing(a={}, b={}, c={}), "maxProperties": 1}, [{"c": 1}, {"a": 1, "c": 1}]),
        ({"patternProperties": {"^x": INTEGER}}, [{"x1": 1}, {"x1": ""}]),
        ({"propertyNames": {"enum": ["a", "b"]}}, [{"b": 1, "a": 2}, {"c": 1}]),
        ({"oneOf": [CAT, DOG]}, [{"kind": "cat", "lives": 9}, {"kind": "dog"}, {"kind": "cow"}]),
        (
            {**thing(a={}, b={}), "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            [{"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {}],
        ),
        ({"allOf": [thing(a=INTEGER), thing(a={"minimum": 5})]}, [{"a": 5}, {"a": 4}, {"a": 5.5}]),
        (CONDITIONAL, [{"kind": "a"}, {"kind": "a", "size": 1}, {"kind": "b"}]),
        (
            {**thing(a={}, b={}), "dependentRequired": {"a": ["b"]}},
            [{"a": 1}, {"b": 1}, {"a": 1, "b": 1}],
        ),
        (NODE, [{"next": {"next": {"next": None}}}, {"next": 1}]),
        ({"prefixItems": [INTEGER, STRING], "items": False}, [[], [1], [1, ""], [1, "", 1], [""]]),
        ({"items": INTEGER, "minItems": 200, "maxItems": 201}, [[1] * n for n in range(199, 203)]),
        ({"items": {"enum": [1, 2, 3]}, "uniqueItems": True}, [[3, 1, 2], [1, 1], []]),
    ],
)
def test_a_strict_grammar_admits_exactly_the_valid_values(writer, planned, schema, values):
    for value in values:
        admitted = writer.admits(planned(schema), json.dumps(value, ensure_ascii=False))
        assert admitted == Validator(schema).is_valid(value), value


def test_an_extra_key_cannot_stand_for_a_declared_one(writer, planned):
    answer_plan = planned({**thing(a=INTEGER), "additionalProperties": STRING})
    assert not writer.admits(answer_plan, '{"a": 1, "a": ""}')
    assert not writer.admits(answer_plan, r'{"a": 1, "\u0061": ""}')


def test_a_space_is_followed_only_by_what_the_schema_allows(writer, planned):
    constraint = planned(
        {**thing(a={"type": "array", "maxItems": 0}), "required": ["a"]}
    ).constraint
    writer.start([writer.job(constraint, writer.tokens('{"a":'))])
    texts = {writer.text([token]) for token in writer.allowed([0])[0].nonzero()[0]}
    assert texts == {" ", "[", " [", "[]"}


def test_whitespace_is_bounded(writer, planned):
    schema = thing(a={"type": "array"})
    assert writer.admits(planned(schema), json.dumps({"a": [1, {"b": None}]}, indent=4))
    assert writer.admits(planned(schema), '{"a":[1,2]}')
    for text in ('{\n\n"a": []}', "{\n" + " " * 33 + '"a": []}', "{} ", '{"a": ["\n"]}'):
        assert not writer.admits(planned(schema), text)
    one_line = writer.structure(constrained_json_disable_any_whitespace=True)
    assert not writer.admits(plan(one_line, Format("json_object")), '{\n"a": 1}')


def test_a_pattern_that_is_never_ended_willingly_ends_within_its_length(writer, planned):
    schema = {"pattern": r"^[a-cé]+( \n[a-c][a-cé]+)*$", "maxLength": 150}
    rng, rows = random.Random(0), list(range(16))
    writer.start([writer.job(planned(schema).constraint)] * len(rows))
    quotes = {k for k in range(writer.size - 3) if '"' in writer.text([k])}
    written = [[] for _ in rows]
    while rows:
        for row, mask in zip(rows[:], writer.allowed(rows), strict=True):
            allowed = set(mask.nonzero()[0].tolist())
            token = rng.choice(sorted(allowed - quotes or allowed))
            if token == writer.eos:
                rows.remove(row)
            else:
                written[row].append(token)
                writer.grammars.advance(np.array([row]), np.array([token]))
    for value in (json.loads(writer.text(tokens)) for tokens in written):
        assert Validator(schema).is_valid(value) and len(value) > 100


def test_a_costly_pattern_behind_a_cheap_start_is_checked_afterwards(writer, planned):
    schema = {**STRING, "maxLength": 300, "pattern": "^a", "allOf": [{"pattern": r"\bx"}]}
    assert writer.admits(planned(schema, strict=False), '"abcdefgh x"')
    assert not writer.admits(planned(schema, strict=False), '"b x"')


def test_a_bounded_schema_ends(writer, planned):
    item = thing(n={"type": "number"}, s={**STRING, "maxLength": 4})
    assert len(writer.write(planned({"items": item, "maxItems": 2}), count=32, steps=600)) == 32


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("date", date.fromisoformat),
        ("date-time", datetime.fromisoformat),
        ("uuid", UUID),
        ("uuid4", lambda text: UUID(text).version == 4),
        ("ipv4", IPv4Address),
        ("ipv6", IPv6Address),
        ("email", re.compile(r"[^@\s]+@[^@\s]+").fullmatch),
        ("uri", re.compile(r"[\w+.-]+:\S*").fullmatch),
        ("duration", re.compile(r"P[\dYMDTHSW]+").fullmatch),
    ],
)
def test_formats(writer, planned, name, read):
    texts = writer.write(planned({**STRING, "format": name}), count=24)
    assert texts and all(read(json.loads(text)) for text in texts)


@pytest.mark.parametrize(
    ("keyword", "schema", "good", "bad"),
    [
        ("contains", {"contains": STRING}, [1, ""], [1]),
        ("oneOf", {"oneOf": [{**INTEGER, "minimum": 2}, {**INTEGER, "maximum": 5}]}, 1, 3),
        ("not", {**INTEGER, "not": {"const": 3}}, 1, 3),
        ("multipleOf", {"multipleOf": 1.01}, 2.02, 2.03),
        ("pattern", {"pattern": r"^(a|b)\1$"}, "aa", "ab"),
        ("pattern", {"pattern": r"(?<!x)a"}, "ya", "xa"),
        ("minProperties", {"minProperties": 2}, {"a": 1, "b": 1}, {"a": 1}),
    ],
)
def test_what_no_grammar_holds_is_refused_or_checked(writer, planned, keyword, schema, good, bad):
    with pytest.raises(ApiError, match=f"`{keyword}`") as refusal:
        planned(schema)
    assert refusal.value.param == "response_format"
    lenient = planned(schema, strict=False)
    assert writer.admits(lenient, json.dumps(good))
    assert parse(lenient, json.dumps(good)).violation is None
    assert keyword in parse(lenient, json.dumps(bad)).violation
    assert parse(lenient, json.dumps(bad), cut_off=True).violation is None


def test_a_check_that_would_take_for_ever_is_given_up(planned):
    lenient = planned({"pattern": r"(?<!x)^(a|aa)+$"}, strict=False)
    assert "too long" in parse(lenient, [json.dumps("a" * 80 + "b")]).violation


def nested(levels):
    schema = INTEGER
    for _ in range(levels):
        schema = {"oneOf": [schema, STRING]}
    return schema


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"enum": []}, "admits no answer"),
        (False, "admits no answer"),
        ({**INTEGER, "minimum": 3, "maximum": 2}, "admits no answer"),
        ({**thing(a={"$ref": "#"}), "required": ["a"]}, "admits no answer"),
        ({"pattern": "^a$", "minLength": 2}, "admits no answer"),
        ({"$ref": "#"}, "leads to itself"),
        ({"$ref": "#/$defs/none"}, "points at nothing"),
        ({"$ref": "other.json"}, "nothing inside the schema"),
        ({"$id": "//[", "$ref": "#none"}, "nothing inside the schema"),
        ({"type": "banana"}, "unknown `type`"),
        ({"properties": []}, "`properties`"),
        ({"minLength": -1}, "`minLength`"),
        ({"multipleOf": 0}, "`multipleOf`"),
        ({"pattern": "("}, "no regular expression"),
        ({"pattern": "(?<=a)((a{999}){999}){999}"}, "too large"),
        ("text", "not a schema"),
        (nested(40), "more than 32 deep"),
        ({"allOf": [{"anyOf": [{"minimum": k}, {"maximum": k}]} for k in range(30)]}, "complex"),
        ({"description": "x" * 2**20}, "bytes at most"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(planned, schema, words):
    with pytest.raises(ApiError, match=re.escape(words)) as refusal:
        planned(schema, strict=False)
    assert (refusal.value.status, refusal.value.param) == (400, "response_format")


def test_a_garbled_schema_is_planned_or_refused(planned):
    junk = [*LEAVES, [], {}, [[]], [None], {"a": []}, 1.7976931348623157e308, -(10**308), 5e-324]
    junk += ["[", r"\ud800", r"[\ud800-\udfff]", "a{99999999999}", "(?x) a", "#", "#/$defs", "()*"]
    keywords = ["$ref", "$id", "const", "format", "type", "pattern", "exclusiveMinimum", "if"]
    keywords += ["maximum", "multipleOf", "dependencies", "patternProperties", "minContains"]
    outcomes = set()
    for seed in range(400):
        rng = random.Random(seed)
        schema = random_schema(rng)
        schema[rng.choice([*schema, *keywords])] = rng.choice(junk)
        try:
            outcomes.add(bool(planned(schema, strict=False).constraint))
        except ApiError as error:
            outcomes.add(error.status)
    assert outcomes == {True, 400}


def test_older_drafts_and_python_type_names_are_read(writer, planned):
    size = {"type": "float", "minimum": 0, "exclusiveMinimum": True, "required": True}
    schema = {
        "type": "list",
        "items": [{"$ref": "#/definitions/a~1b"}],
        "definitions": {"a/b": size},
    }
    assert writer.admits(planned(schema), "[0.5]")
    assert not writer.admits(planned(schema), "[0]")


def test_a_repeated_schema_is_planned_once(planned):
    assert planned(thing(again=INTEGER)) is planned(thing(again=INTEGER))
