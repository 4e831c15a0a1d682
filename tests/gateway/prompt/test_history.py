"""Small templates, each with a habit of a published one, get every message of a history."""

import json

import pytest

from bench.histories import SHAPES, messages_of, outcomes, random_shapes
from trunkline.gateway.api.openai.chat import read_request
from trunkline.gateway.prompt.history import render
from trunkline.gateway.prompt.template import ChatTemplate
from trunkline.gateway.request import Caller
from trunkline.gateway.structure.calls.formats import HERMES

CALLS = (
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments|tojson }}{% endfor %}"
)
BODY = "{{ m.content }}" + CALLS
TOOLS = "{{ tools|tojson if tools }}"
REFUSE = "{{ raise_exception('no') }}"


def each(body=BODY, refusing="false", head=TOOLS):
    check = f"{{% if {refusing} %}}{REFUSE}{{% endif %}}"
    return f"{head}{{% for m in messages %}}{check}[{{{{ m.role }}}}]{body}{{% endfor %}}"


def alternating(counted):
    return (
        "{% set ns = namespace(user=true) %}{% for m in messages %}"
        f"{{% if not (loop.first and m.role == 'system') and {counted} %}}"
        f"{{% if m.role == 'system' or (m.role == 'user') != ns.user %}}{REFUSE}{{% endif %}}"
        "{% set ns.user = not ns.user %}{% endif %}{% endfor %}"
    )


ALTERNATES = alternating("m.role != 'tool' and not m.tool_calls")
SYSTEMS = "messages|selectattr('role', 'eq', 'system')|map(attribute='content')|list"
UNLESS_SYSTEM = "{% if m.role != 'system' %}" + BODY + "{% endif %}"
TEMPLATES = {
    "takes all": each(),
    "alternates": ALTERNATES + each(),
    "alternates, with no tools": alternating("true") + each("{{ m.content }}", head=""),
    "no system": each(refusing="m.role == 'system'"),
    "system first": each(refusing="m.role == 'system' and not loop.first"),
    "last system wins": each(UNLESS_SYSTEM, head=f"{TOOLS}{{{{ ({SYSTEMS})[-1] }}}}"),
    "gathers systems": each(UNLESS_SYSTEM, head=f"{TOOLS}{{{{ {SYSTEMS} }}}}"),
    "system in the last question": ALTERNATES
    + each(UNLESS_SYSTEM)
    + f"{{{{ {SYSTEMS} if messages[-1].role == 'user' }}}}",
    "tools in a question": each(f"{{% if m.role == 'user' %}}{TOOLS}{{% endif %}}{BODY}", head=""),
    "no calls": each("{{ m.content }}"),
    "no results": each("{% if m.role != 'tool' %}" + BODY + "{% endif %}"),
    "calls or text": each("{{ m.content if not m.tool_calls }}" + CALLS),
    "text after results": each(
        CALLS + "{{ m.content if not m.tool_calls or loop.last or loop.nextitem.role != 'tool' }}"
        "{{ loop.previtem.content if m.role == 'tool' and not loop.first "
        "and loop.previtem.tool_calls }}"
    ),
    "one call": each(refusing="m.tool_calls|length > 1"),
    "no silence": each(refusing="not m.content and not m.tool_calls"),
    "short ids": each(
        "{% for c in m.tool_calls %}"
        f"{{% if c.id|length != 9 %}}{REFUSE}{{% endif %}}{{{{ c.id }}}} {{% endfor %}}"
        "{{ m.tool_call_id }} " + BODY
    ),
    "calls beside null": each(
        "{% if m.content is none %}" + CALLS + "{% else %}{{ m.content }}{% endif %}"
    ),
}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def called(*ids, arguments="{}"):
    calls = [{"id": id_, "function": {"name": id_[0], "arguments": arguments}} for id_ in ids]
    return said("assistant", None, tool_calls=calls)


def prompt(source, messages, **more):
    source = TEMPLATES.get(source, source)
    [conversation] = read_request({"messages": messages, **more}, Caller("test"))[1].prompts
    return render(conversation, ChatTemplate({"default": source}, {}), HERMES)


TWO_CALLS = [
    said("user", "Hi"),
    called("first_one", "g"),
    said("tool", "G", tool_call_id="g"),
    said("tool", "F", tool_call_id="first_one"),
]


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_is_lost_and_what_transformers_renders_whole_is_the_same(name):
    results = set(outcomes(TEMPLATES[name], [*SHAPES, *random_shapes(40)]))
    assert not {result for result in results if result[1] not in ("same", "folded")}
    folds = any(outcome == "folded" for _, outcome in results)
    assert folds == (name not in ("takes all", "gathers systems", "short ids"))


@pytest.mark.parametrize("name", ["alternates", "system first", "last system wins", "no system"])
def test_a_growing_history_keeps_its_prefix(name):
    history = list(messages_of("suscsaucutsau"))
    ends = [k for k, message in enumerate(history) if message["role"] == "assistant"]
    whole = prompt(name, history)
    assert all(whole.startswith(prompt(name, history[:end])) for end in ends)


def test_folded_text_stays_where_it_was_said():
    history = [
        *(said("system", "A"), said("developer", "B"), said("user", "C"), said("user", "D")),
        *(called("f"), said("tool", "E", tool_call_id="f"), said("system", "F")),
    ]
    assert prompt("alternates", history) == (
        "[system]A\n\nB[user]C\n\nD[assistant]f{}[tool]E[assistant]...[user]<system>\nF\n</system>"
    )


def test_text_beside_a_call_never_follows_its_result():
    history = [said("user", "A"), called("f") | {"content": "B"}]
    assert prompt("text after results", history) == "[user]A[assistant]f{}B"
    assert prompt("text after results", [*history, said("tool", "C", tool_call_id="f")]) == (
        "[user]A[assistant]f{}[tool]<assistant>\nB\n</assistant>\nC"
    )


def test_only_a_template_that_adds_a_default_to_text_gets_it_as_text():
    properties = {
        "a": {"enum": [1, 2], "default": 1},
        "b": {"oneOf": [{"type": "null"}], "default": None},
        "c": {"enum": ["x"], "default": "x"},
        "d": {"default": [2]},
    }
    tools = [{"function": {"name": "f", "parameters": {"properties": properties}}}]
    head = (
        "{% for t in tools or [] %}{{ t.function.name }}"
        "{% for p in t.function.parameters.properties.values() if p.default is defined %}"
        "{{ ' ' + (p.default if p.enum or p.oneOf else p.default|tojson) }}{% endfor %}{% endfor %}"
    )
    assert prompt(each(head=head), [said("user", "A")], tools=tools) == "f 1 null x [2][user]A"
    assert json.dumps(properties) in prompt(each(), [said("user", "A")], tools=tools)


def test_a_folded_history_can_be_continued():
    history = [said("user", "A"), said("assistant", "B"), said("assistant", "C ")]
    assert prompt("alternates", history, continue_final_message=True) == "[user]A[assistant]B\n\nC "


def test_a_template_that_takes_one_call_a_message_gets_each_before_its_result():
    assert prompt("one call", TWO_CALLS) == "[user]Hi[assistant]f{}[tool]F[assistant]g{}[tool]G"


def test_a_template_that_takes_only_ids_of_nine_characters_gets_such():
    first, second = prompt("short ids", TWO_CALLS).partition("[assistant]")[2].split()[:2]
    assert first == "first_one" and len(second) == 9
    assert prompt("short ids", TWO_CALLS).endswith(f"[tool]{second} G[tool]{first} F")


def test_results_that_a_template_drops_become_one_turn_of_the_user():
    results = "<tool_response>\nG\n</tool_response>\n<tool_response>\nF\n</tool_response>"
    assert prompt("no results", TWO_CALLS).endswith(f"</tool_call>[user]{results}")


def test_only_a_template_that_knows_the_developer_gets_that_role():
    history = [said("developer", "A"), said("user", "B")]
    assert prompt(each(), history) == prompt(each() + "{# 'developer' #}", history)
    assert prompt(each(), history) == "[system]A[user]B"
    knowing = each("{{ '!' if m.role == 'developer' }}" + BODY)
    assert prompt(knowing, history) == "[developer]!A[user]B"


@pytest.mark.parametrize("written", ["'' + c.function.arguments", "c.function.arguments"])
def test_a_template_that_writes_arguments_as_they_are_gets_json_text(written):
    source = each(BODY.replace("c.function.arguments|tojson", written))
    assert prompt(source, [called("f", arguments='{"a":true}')]) == '[assistant]f{"a":true}'


@pytest.mark.parametrize("items", ["c.function.arguments|items", "c.function.arguments.items()"])
def test_a_template_that_lists_arguments_gets_those_that_are_whole(items):
    source = each(BODY.replace("c.function.arguments|tojson", f"{items}|list"))
    whole = "[('a', 1)]"
    cases = {'{"a": 1}': whole, '{"a": 1, "b": "Zü': whole, "null": "[]", "[" * 5000: "[]"}
    for arguments, text in (cases | {'{"a": "\\ud800"}': "[]", "": "[]"}).items():
        assert prompt(source, [called("f", arguments=arguments)]) == f"[assistant]f{text}"
