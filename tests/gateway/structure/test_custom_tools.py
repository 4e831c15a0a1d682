"""A custom tool's grammar holds the whole of its input, however the format spells a string."""

import json
import re

import pytest

from tests.harness.structure import parse, plan, spell
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import InputGrammar, Tool

PARAMETERS = {"properties": {"input": {"type": "string"}}, "required": ["input"]}
EDITS = r"""
// Each line of text ends at a line break, which JSON writes as it writes a quotation mark.
start: "BEGIN" LF edit+ "END" LF?
edit: "file " name LF line*
    | "drop " name LF -> removal
name: /(.+)/
line: ("+" | "-") /(.*)/ LF
%import common.LF
"""
NESTED = r"""
?start: item
item: "(" [item ("," item)~0..2] ")" | ESCAPED_STRING | NOTE "\n" | "nil"i | "0".."7"{1,3}
NOTE: "#" /[^\n]+/
%import common (ESCAPED_STRING, WS_INLINE)
%ignore WS_INLINE
"""


def planned(writer, notation, syntax, definition):
    tool = Tool("f", None, PARAMETERS, grammar=InputGrammar(syntax, definition))
    structure = writer.structure(tool_call_parser=notation)
    return plan(structure, tools=[tool], mode="required", parallel=False)


@pytest.mark.parametrize("notation", ["hermes", "pythonic", "qwen3_coder"])
@pytest.mark.parametrize(
    ("syntax", "definition", "good", "bad"),
    [
        ("regex", r'^\w+ "\\\d"\n?$', ['José "\\1"\n', 'a "\\2"'], ['a "1"', 'a "\\1" ']),
        (
            "lark",
            EDITS,
            ['BEGIN\nfile "a\\b"\n+x = "é"\t\\\n-\ndrop c\nEND\n', "BEGIN\ndrop c\nEND"],
            ["BEGIN\nEND", "BEGIN\ndrop c\n+x\nEND", "BEGIN\ndrop c\nEND\n\n"],
        ),
        (
            "lark",
            NESTED,
            ['( NIL,\t("a\\"\\\\", #b "c"\n, 17) ) ', "#a\\\n", "()"],
            ["(nil", "(8)", "(1,2,3,4)", '"a"b"', "#a"],
        ),
    ],
    ids=["regex", "regular", "recursive"],
)
def test_the_input_is_a_text_of_the_grammar(writer, notation, syntax, definition, good, bad):
    answer_plan = planned(writer, notation, syntax, definition)
    for text in good + bad:
        call = spell(notation, {"input": text})
        assert writer.admits(answer_plan, call) == (text in good), text
        assert json.loads(parse(answer_plan, call).calls[0][1]) == {"input": text}


@pytest.mark.parametrize("notation", ["hermes", "qwen3_coder"])
def test_random_inputs_obey_it(writer, notation):
    answer_plan = planned(writer, notation, "lark", 'start: "<" start "\\n" | /["\\\\a]+/')
    texts = writer.write(answer_plan, count=24)
    assert texts
    for text in texts:
        given = json.loads(parse(answer_plan, [text]).calls[0][1])["input"]
        assert re.fullmatch(r'<*["\\a]+\n*', given) and given.count("<") == given.count("\n")


@pytest.mark.parametrize(
    ("definition", "words"),
    [
        ("", "does not define `start`"),
        ('start: "a" other', "does not define `other`"),
        ('start: ("a"', "its end where ')' should be"),
        ('start: "a', "where a string should be"),
        ('start: A\nA: "a" A', "a terminal that holds `A`"),
        ("start: /(/", "no regular expression"),
        ("start: /(?=a)a/", "look-ahead"),
        ("%import common.BANANA", "`BANANA`"),
        ("start: start", "No object obeys"),
        ("start: " + "(" * 5000, "nested too deeply"),
        (
            "start: A0\n" + "".join(f"A{k}: A{k + 1} A{k + 1}\n" for k in range(40)) + 'A40: "a"',
            "complex",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_grammar_is_refused_with_its_cause(writer, definition, words):
    with pytest.raises(ApiError, match=re.escape(words)) as refusal:
        planned(writer, "hermes", "lark", definition)
    assert refusal.value.param == "tools" and "`f`" in refusal.value.message
