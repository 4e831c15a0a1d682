"""Whatever valid value a model would write unconstrained, it can write constrained."""

import json
import random
import re
import time
from decimal import Decimal
from itertools import permutations, product

import pytest

from bench.schemas import within_restrictions
from tests.harness.schemas import Validator, random_instance, random_schema
from tests.harness.structure import parse, plan, spell
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Format, Tool
from trunkline.gateway.structure.grammar.work import Work
from trunkline.gateway.structure.schema.reader import read_schema
from trunkline.gateway.structure.schema.shapes import Shapes

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
AWKWARD = ['Button "Save" is broken', "C:\\data\\notes.txt", "one\ntwo\t<b>", "é日本😀\x01\x7f/"]
NOTATIONS = ["format", "hermes", "pythonic", "qwen3_coder"]


def thing(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


@pytest.fixture(scope="module")
def survives(writer):
    """Whether a value passes the masks and the check, and comes back unchanged."""
    structures = {n: writer.structure(tool_call_parser=n) for n in NOTATIONS[1:]}

    def survives(notation, schema, value, *, strict=True):
        if notation == "format":
            answer_plan = plan(structures["hermes"], Format("json_schema", schema, strict))
        else:
            answer_plan = plan(structures[notation], tools=[Tool("f", None, schema, strict)])
        text = spell(notation, value)
        if not writer.admits(answer_plan, text):
            return False
        parsed = parse(answer_plan, text)
        assert json.loads(parsed.calls[0][1] if parsed.calls else parsed.text) == value
        return parsed.violation is None

    return survives


@pytest.mark.parametrize("notation", NOTATIONS)
def test_a_length_counts_characters_whatever_they_are(survives, notation):
    for text in AWKWARD:
        for bounds, fits in [
            ({"maxLength": 255}, True),
            ({"maxLength": len(text), "minLength": len(text)}, True),
            ({"maxLength": len(text) - 1}, False),
            ({"minLength": len(text) + 1}, False),
            ({"maxLength": len(text), "pattern": r"[^q]{2}"}, True),
            ({"maxLength": 524288}, True),
        ]:
            assert survives(notation, thing(a=STRING | bounds), {"a": text}) == fits, bounds
    assert survives(notation, thing(a=STRING | {"minLength": 25}), {"a": "".join(AWKWARD)})


def test_a_length_too_long_to_count_is_checked(survives):
    assert not survives("format", thing(a=STRING | {"maxLength": 9000}), {"a": "x" * 9001})


def test_escapes_are_one_character_each(writer):
    for schema in (STRING | {"maxLength": 3}, {"pattern": "^[^<]{3}$"}, {"const": "é😀/"}):
        answer_plan = plan(writer.structure(), Format("json_schema", schema, True))
        assert writer.admits(answer_plan, json.dumps("é😀/"))
        assert not writer.admits(answer_plan, json.dumps("é😀/é"))
        assert not writer.admits(answer_plan, r'"é\ud83d/"')
    assert not writer.admits(answer_plan, r'"é😀\u003c"')


@pytest.mark.parametrize("notation", NOTATIONS)
def test_no_key_is_lost_to_order(survives, notation):
    schema = thing("path", "mode", path=STRING, offset=INTEGER, mode=STRING, limit=INTEGER)
    value = {"path": "a", "offset": 1, "mode": "r", "limit": 2}
    for keys in permutations(value):
        expected = notation != "format" or keys.index("path") < keys.index("mode")
        assert survives(notation, schema, {key: value[key] for key in keys}) == expected
    assert not survives(notation, schema, {"limit": 2, "path": "a"})


@pytest.mark.parametrize(
    "logic",
    [
        {"dependentRequired": {"b": ["d"]}},
        {"anyOf": [{"required": ["b"]}, {"required": ["d"]}]},
        {"allOf": [{"if": thing("a", a={"const": 1}), "then": thing("b", "d", d=INTEGER)}]},
    ],
    ids=["dependency", "anyOf", "if"],
)
def test_a_key_that_only_some_cases_require_has_no_place(survives, logic):
    inner = thing("a", "c", **dict.fromkeys("abcd", INTEGER)) | logic
    schema = thing(v={"anyOf": [inner, {"type": "null"}]})
    for keys in (*permutations("abcd"), "ac", "bac", "dac", "abd"):
        value = {"v": dict.fromkeys(keys, 1)}
        expected = Validator(schema).is_valid(value) and keys.index("a") < keys.index("c")
        assert survives("format", schema, value, strict=False) == expected, keys


def test_a_key_comes_once(writer):
    answer_plan = plan(writer.structure(), Format("json_schema", thing("a", a={}, b={})))
    for text in ('{"a": 1, "a": 1}', '{"b": 1, "a": 1, "b": 1}'):
        assert not writer.admits(answer_plan, text)


@pytest.mark.parametrize("notation", NOTATIONS)
@pytest.mark.parametrize("required", [2, 48, 70])
def test_more_keys_than_the_rules_have_bits(survives, notation, required):
    names = [f"k{k}" for k in range(150)]
    schema = thing(*names[:required], **dict.fromkeys(names, INTEGER))
    value = dict.fromkeys(names[: required - 1 : -1] + names[:required], 1)
    assert survives(notation, schema, value)
    del value["k1"]
    assert not survives(notation, schema, value)


@pytest.mark.parametrize("notation", NOTATIONS)
def test_a_wide_object_takes_no_key_from_its_alternative(survives, notation):
    wide, other = thing(**{f"k{k}": INTEGER for k in range(100)}), thing(k90=STRING)
    for value in ({"k90": "x"}, {"k90": 1}):
        assert survives(notation, thing(v={"anyOf": [wide, other]}), {"v": value})
        lists = [{"type": "array", "items": each} for each in (wide, other)]
        assert survives(notation, thing(v={"anyOf": lists}), {"v": [value]})


@pytest.mark.parametrize("notation", NOTATIONS)
def test_an_undeclared_key_may_resemble_a_declared_one(survives, notation):
    schema = thing("name", name=INTEGER) | {"additionalProperties": True}
    assert survives(notation, schema, {"namespace": "x", "name": 1, "nam": [2]})
    assert not survives(notation, schema, {"name": "x"})
    assert not survives(notation, thing("name", name=INTEGER), {"name": 1, "namespace": "x"})


def test_keys_obey_every_pattern_that_they_match(survives):
    patterns = {"^x": INTEGER, "y$": {"minimum": 5}}
    schema = {"patternProperties": patterns, "additionalProperties": STRING}
    for value in [{"xy": 5, "x": 1, "y": "", "z": ""}, {"xy": 4}, {"xy": ""}, {"z": 1}]:
        assert survives("format", schema, value) == Validator(schema).is_valid(value)


@pytest.mark.parametrize(
    "logic",
    [
        {"not": {"required": ["a", "b"]}},
        {"if": thing("a", "b", a={"const": 1}, b={"minimum": 2}), "then": {"required": ["c"]}},
        {"oneOf": [thing("a", a={"const": 1}), thing("b", b={"const": 2}), {"maxProperties": 0}]},
        {"oneOf": [{"required": ["a", "b"]}, {"required": ["c"]}], "additionalProperties": True},
    ],
    ids=["not", "if", "oneOf", "open"],
)
def test_a_negation_takes_away_no_valid_object(survives, logic):
    schema = thing(a=INTEGER, b=INTEGER, c=INTEGER) | logic
    for numbers in product([None, 1, 2], repeat=3):
        value = {key: n for key, n in zip("abc", numbers, strict=True) if n}
        for notation in ("format", "qwen3_coder"):
            assert survives(notation, schema, value) == Validator(schema).is_valid(value), value


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("email", "a=b/c@localhost"),
        ("date", "0476-02-29"),
        ("uri", "http://[::1]:80/a?b=%20#c"),
        ("duration", "P1Y2DT1H30S"),
        ("ipv6", "::ffff:10.0.0.1"),
    ],
)
def test_a_format_admits_its_rarer_values(survives, name, text):
    assert survives("format", thing(a=STRING | {"format": name}), {"a": text})


@pytest.mark.parametrize("step", [0.01, 0.1, 0.05, 0.25, 2.5, 0.007, 3, 60, 1000])
def test_multiples_are_decimal(survives, step):
    schema = thing(a={"type": "number", "multipleOf": step, "minimum": -70})
    for text in ["19.99", "0.07", "0.3", "0", "-2.5", "0.021", "120", "3000.0", "7.5", "-120"]:
        fits = Decimal(text) % Decimal(str(step)) == 0 and Decimal(text) >= -70
        assert survives("format", schema, {"a": json.loads(text)}) == fits, text


@pytest.mark.parametrize("bounds", [{}, {"minimum": -1e300}])
def test_an_exponent_is_not_cut_short(writer, bounds):
    answer_plan = plan(writer.structure(), Format("json_schema", {"type": "number"} | bounds, True))
    for text in ("1e300", "-2.5E+290", "9.9e307", "1.0e308", "1e-308", "2e308", "99e307", "1e309"):
        assert writer.admits(answer_plan, text) == (float(text) < float("inf")), text


def test_numbers_between_bounds_in_any_spelling(writer):
    structure, rng = writer.structure(), random.Random(0)
    marks = [0, 1, -1, 0.5, 0.001, 9.99, 10, -273.15, 255, 1e-7, 65535, 2.5e20, 1e30]
    for _ in range(40):
        low, high = sorted(rng.sample(marks, 2))
        words = rng.choice(["minimum", "exclusiveMinimum"]), rng.choice(["maximum", "title"])
        schema = {"type": "number", words[0]: low, words[1]: high}
        answer_plan = plan(structure, Format("json_schema", schema, True))
        for value in (mark * scale for mark in (low, high) for scale in (1, 0.99, 1.01, 30, -1)):
            for text in (json.dumps(value), f"{value:.3e}" if value else "0.0"):
                valid = Validator(schema).is_valid(json.loads(text))
                assert writer.admits(answer_plan, text) == valid, (schema, text)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[\w-.]+$", "a-b.c", "a,b"),
        (r"^a[^]b$", "a\nb", "ab"),
        (r"^\p{L}+ [\p{Lu}\d]\P{L}$", "Zoë É!", "Zoë é!"),
        (r"\bcat\b", "a cat.", "a cats"),
        (r"a\Bb|^\b-", "cab", "-a b"),
        (r"^(?<year>\d{4})\u{1F600}\ud83d\ude00\/$", "2024😀😀/", "2024😀/"),
        (r"^[\s\S]{2}\D\W$", "\xa0\n日😀", "\xa0\n1😀"),
        (r"^(?=.*a)(?=.*b)(?=.*c).{12,}$", "abc" * 4, "ab" * 6),
        (r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[@$!])[A-Za-z\d@$!]{8,64}$", "aB1!cdef", "aB1cdefg"),
        (r"^(\w+(,|$))+$", "a,b", "a,,b"),
        (r"^a$|^b|c$", "xc", "ab"),
        (r"(?i)^[^é]É$", "aé", "Éé"),
        (r"^[]a][[:digit:]]$", "]1", "b1"),
    ],
)
def test_patterns_of_either_dialect(survives, pattern, good, bad):
    schema = thing(a=STRING | {"pattern": pattern})
    assert survives("format", schema, {"a": good}) and not survives("format", schema, {"a": bad})


def test_an_address_with_a_length_and_a_set_of_strings(survives):
    address = STRING | {"format": "email", "maxLength": 254}
    schema = thing(to=address, tags={"type": "array", "items": STRING, "uniqueItems": True})
    assert survives("format", schema, {"to": "a" * 248 + "@b.org", "tags": ["a", "b"]})
    assert not survives("format", schema, {"to": "a" * 249 + "@b.org"})
    assert not survives("format", schema, {"tags": ["a", "a"]})


def test_a_refusal_names_the_field(writer):
    for inner in ({"pattern": "("}, {"type": "text"}, {"pattern": r"(a)\1"}):
        with pytest.raises(ApiError, match=re.escape("at `#/properties/user/properties/name`")):
            plan(writer.structure(), Format("json_schema", thing(user=thing(name=inner)), True))


def test_prose_may_quote_the_reasonings_tags(writer):
    structure = writer.structure("<think></think>", tool_call_parser="hermes")
    prose, call = "Write <think> and then </think>.", spell("hermes", {})
    for tail in ("", "<think>\n\n</think>"):
        answer_plan = plan(structure, tools=[Tool("f")], tail=tail)
        for text in (prose, f"{prose}\n{call}", f"{call}\n{prose}"):
            assert writer.admits(answer_plan, text) and parse(answer_plan, text).text == prose


@pytest.mark.parametrize("bounds", [{}, {"maxLength": 99}, {"pattern": "parameter"}])
def test_a_bare_value_may_hold_its_closing_tag(survives, bounds):
    schema = thing("a", "b", a=STRING | bounds, b=STRING | bounds)
    for text in ("a </parameter> b", "a\n</parameter>\nb", "<parameter=a>\n1\n</parameter>"):
        assert survives("qwen3_coder", schema, {"a": text, "b": text})


def test_a_long_limit_makes_no_larger_grammar_than_a_short_one(writer):
    def size(*limits):
        schemas = (thing(a=STRING | {"maxLength": limit}) for limit in limits)
        tools = [Tool(f"t{k}", None, schema, True) for k, schema in enumerate(schemas)]
        return len(plan(writer.structure(), tools=tools).constraint.lark[0])

    assert size(255, 1000, 524288, *range(10, 19)) < size(*range(10, 22)) + 10 < 4000


def test_unlike_limits_side_by_side_cost_no_seconds(writer):
    def limited(*limits):
        return thing(**{f"a{limit}": STRING | {"maxLength": limit} for limit in limits})

    structure, value = writer.structure(tool_call_parser="hermes"), {"a255": "x", "a1000": "y"}
    assert writer.admits(plan(structure, Format("regex", "a")), "a")  # loads the vocabulary
    others = [Tool(f"t{k}", None, limited(k + 1), True) for k in range(11)]
    tools = [Tool("f", None, limited(255, 1000, 524288), True), *others]
    started = time.process_time()
    as_format = plan(structure, Format("json_schema", limited(255, 1000), True))
    assert writer.admits(as_format, json.dumps(value))
    assert writer.admits(plan(structure, tools=tools), spell("hermes", value | {"a524288": "z"}))
    assert time.process_time() - started < 1


def test_a_long_chain_of_references_is_no_cycle(survives):
    def chain(length):
        links = {f"d{k}": {"$ref": f"#/$defs/d{k + 1}"} for k in range(length)}
        return thing(a={"$ref": "#/$defs/d0"}) | {"$defs": links | {f"d{length}": {"enum": [1]}}}

    assert survives("format", chain(190), {"a": 1}) and not survives("format", chain(190), {"a": 2})
    with pytest.raises(ApiError, match="chain of more than 200"):
        survives("format", chain(300), {"a": 1})


@pytest.mark.parametrize(
    ("reference", "named"),
    [
        ("#count", {"$anchor": "count"}),
        ("#count", {"$id": "#count"}),
        ("Count", {"$id": "Count"}),  # as TypeBox writes it
        ("https://example.org/a/count", {"$id": "count"}),
        ("root#/$defs/count", {}),
    ],
)
def test_a_reference_may_go_by_name(survives, reference, named):
    schema = thing(a={"$ref": reference}) | {"$defs": {"count": INTEGER | named}}
    schema["$id"] = "https://example.org/a/root"
    assert survives("format", schema, {"a": 1}) and not survives("format", schema, {"a": "1"})


def test_a_pointer_starts_at_the_nearest_id(survives):
    defined = {"b": {"$ref": "#/$defs/c"}, "c": INTEGER}
    schema = thing(a={"$ref": "inner#/$defs/b"})
    schema["$defs"] = {"c": STRING, "inner": {"$id": "inner", "$defs": defined}}
    assert survives("format", schema, {"a": 1}) and not survives("format", schema, {"a": "1"})


def test_generated_valid_instances_pass_the_masks(survives):
    walked = 0
    for seed in range(150):
        rng = random.Random(seed)
        schema = random_schema(rng, "object")
        validator = Validator(schema)
        texts = (json.dumps(random_instance(rng, schema, schema)) for _ in range(20))
        values = (json.loads(re.sub(r"\.0\b", "", text)) for text in texts)  # 1.0 is written as 1
        for value in [v for v in values if isinstance(v, dict) and validator.is_valid(v)][:4]:
            if not survives("format", schema, value, strict=False):
                source = read_schema(schema, Work(10**7))
                value = within_restrictions(value, (source,), Shapes(Work(10**7)))
                assert not validator.is_valid(value) or survives(
                    "format", schema, value, strict=False
                ), (seed, schema, value)
            walked += 1
    assert walked > 200
