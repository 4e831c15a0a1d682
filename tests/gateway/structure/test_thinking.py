"""The border between reasoning and answer."""

import json

import numpy as np
import pytest

from tests.harness.structure import Parsed, parse, plan
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Conversation, Format, Message, Reasoning, Tool
from trunkline.shared.child import StartupError

TEMPLATE = "{% if enable_thinking is false %}<think>\n\n</think>{% endif %}"
OPENED, OFF = "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"
PAIR = Format("json_schema", {"items": {"type": "boolean"}, "minItems": 2, "maxItems": 2})


@pytest.fixture(scope="module")
def structure(writer):
    return writer.structure(TEMPLATE)


@pytest.mark.parametrize(
    ("tail", "text", "thought", "answer"),
    [
        ("", "\n<think>\nHm,\n\nso.\n</think>\n\nYes </think>\n", "Hm,\n\nso.", "Yes </think>\n"),
        (OPENED, "Hm </thin k>.</think>Yes", "Hm </thin k>.", "Yes"),
        ("", " Yes <think>", "", " Yes <think>"),
        ("", "<thin", "", "<thin"),
        ("", "<think>Cut </thi", "Cut </thi", ""),
        (OFF, "<think>Yes", "", "<think>Yes"),
    ],
)
def test_any_split_parts_reasoning_from_answer_alike(structure, tail, text, thought, answer):
    answer_plan = plan(structure, tail=tail)
    for pieces in (text, *([text[:cut], text[cut:]] for cut in range(len(text)))):
        assert parse(answer_plan, pieces) == Parsed(answer, thought)


def test_plain_requests_take_the_fast_path(writer, structure):
    for answer_plan in (plan(structure, tail=OFF), plan(writer.structure("{{ messages }}"))):
        assert answer_plan.constraint is None and answer_plan.parser(0) is None
    assert plan(structure).constraint is None
    assert plan(structure, PAIR, tail=OFF).parser(0) is None


def test_the_grammar_holds_the_answer_only(writer, structure):
    def admits(text, tail=""):
        return writer.admits(plan(structure, PAIR, tail=tail), text)

    assert admits("<think>{ any</think>\n\n[true, true]") and admits("[true, true]")
    assert admits("{ any</think>\n\n[true, true]", OPENED)
    assert not admits("[true, true]", OPENED)  # that would end while thinking
    assert not admits("<think>a</think>\n\n[true, true]", OFF)
    assert not admits("<think>a</think>\n\nYes")
    assert not writer.admits(plan(structure, tools=[Tool("f")]), "<think>unclosed")


def test_a_pattern_cannot_take_the_reasoning_for_its_answer(writer, structure):
    anything = Format("regex", r"\s[^!]*|<[^!]*")
    assert not writer.admits(plan(structure, anything), "<think>a")
    assert parse(plan(structure, anything), "<think>a</think>\n\n\n b").text == "\n b"


@pytest.mark.parametrize("budget", [0, 5])
def test_a_budget_ends_the_reasoning(writer, structure, budget):
    answer_plan = plan(structure, PAIR, tail=OPENED, reasoning=Reasoning(budget=budget))
    texts = writer.write(answer_plan)
    assert len(texts) == 12 and all(len(json.loads(parse(answer_plan, t).text)) == 2 for t in texts)

    free = plan(structure, tail=OPENED, reasoning=Reasoning(budget=budget))
    writer.start([writer.job(free.constraint, writer.tokens("a" * budget))])  # as after a failover
    tokens = [writer.text([token]) for token in np.flatnonzero(writer.allowed([0])[0])]
    assert "</think>" in tokens and all("</think>".startswith(token) for token in tokens)


def test_effort_sets_the_templates_switch_and_a_budget(writer, structure):
    def kwargs(effort, structure=structure, **given):
        conversation = Conversation((Message("user", "Hi"),), template_kwargs=given)
        return structure.adapt(conversation, Reasoning(effort)).template_kwargs

    assert kwargs(None) == {}
    assert kwargs("none") == {"enable_thinking": False}
    assert kwargs("low") == {"enable_thinking": True}
    assert kwargs("low", enable_thinking=False) == {"enable_thinking": False}
    assert kwargs("low", writer.structure("{% if thinking %}")) == {"thinking": True}
    assert kwargs("low", writer.structure("{{ message.thinking }}")) == {}
    assert kwargs("low", writer.structure("{{ reasoning_effort }}")) == {"reasoning_effort": "low"}
    assert plan(structure, reasoning=Reasoning("low")).thinking.budget == 2048
    assert plan(structure, reasoning=Reasoning("high")).constraint is None
    with pytest.raises(ApiError, match="`reasoning_effort` must be"):
        kwargs("enormous")


def test_the_flag_overrides_the_template(writer):
    answer_plan = plan(writer.structure(TEMPLATE, reasoning_parser="mistral"))
    assert parse(answer_plan, "[THINK]Hm[/THINK]Yes") == Parsed("Yes", "Hm")
    assert set(map(writer.tokenizer.id_to_token, answer_plan.keep_special)) == {
        "[THINK]",
        "[/THINK]",
    }
    assert plan(writer.structure(TEMPLATE, reasoning_parser="none")).parser(0) is None
    with pytest.raises(StartupError, match="--reasoning-parser other is unknown"):
        writer.structure(reasoning_parser="other")


@pytest.mark.parametrize(("tail", "opening"), [(OPENED, ""), ("", "<think>")])
def test_a_resumed_answer_has_the_masks_of_an_unbroken_one(writer, structure, tail, opening):
    answer_plan = plan(structure, PAIR, tail=tail, reasoning=Reasoning(budget=3))
    tokens, masks = writer.tokens(opening + "abc</think>\n\n[true,"), []
    writer.start([writer.job(answer_plan.constraint)])
    for token in tokens:
        masks.append(writer.allowed([0])[0])
        writer.grammars.advance(np.array([0]), np.array([token]))
    writer.start([writer.job(answer_plan.constraint, tokens[:cut]) for cut in range(len(tokens))])
    assert (writer.allowed(range(len(tokens))) == masks).all()


GRANITE = "Think in <think></think> and answer in <response></response>."
GRANITE_32 = "Begin with 'Here is my thought process:', then write 'Here is my response:'."
GEMMA = "<|channel>thought\n<channel|>"


@pytest.mark.parametrize(
    ("template", "flag", "text", "answer"),
    [
        (GEMMA, "gemma4", "<|channel>thought\nHm.\n<channel|>Yes", "Yes"),
        (GRANITE, "granite", "<think>Hm.</think> <response>\nA < b </response>\n", "A < b"),
        (GRANITE, "granite", "<think>Hm.</think><response>a</response> </r", "a</response> </r"),
        (GRANITE, "granite", "<think>Hm.</think>End with </response>", "End with </response>"),
        (
            GRANITE_32,
            "granite",
            "Here is my thought process:\nHm.\nHere is my response: Yes",
            "Yes",
        ),
        ("</think>", "minimax-append-think", "<think>Hm.</think>Yes", "Yes"),
        ("</think>", "minimax_m2_append_think", "<think>Hm.</think>Yes", "Yes"),
        ("</think> <response>", "nemotron_v3", "<think>Hm.</think><response>", "<response>"),
    ],
)
def test_other_models_tags(writer, template, flag, text, answer):
    for name, tools in ((None, ()), (flag, [Tool("f")])):
        answer_plan = plan(writer.structure(template, reasoning_parser=name), tools=tools)
        assert not tools or writer.admits(answer_plan, text)
        for pieces in (text, *([text[:cut], text[cut:]] for cut in range(len(text)))):
            assert parse(answer_plan, pieces) == Parsed(answer, "Hm.")


def test_a_model_without_a_switch_gets_its_budget_and_leaks_no_tag(writer):
    structure = writer.structure("{% if thinking_budget == 0 %}{% endif %}</seed:think>")
    conversation = Conversation((Message("user", "Hi"),))
    for effort, given in [("none", {"thinking_budget": 0}), ("high", {})]:
        assert structure.adapt(conversation, Reasoning(effort)).template_kwargs == given
    answer_plan = plan(structure, reasoning=Reasoning("none"))
    assert answer_plan.constraint.budget.tokens == 0 and writer.admits(answer_plan, "Yes")
    assert parse(answer_plan, "<seed:think></seed:think>Yes") == Parsed("Yes")
