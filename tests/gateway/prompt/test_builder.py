"""Prompts, from a chat request's JSON to ids, against transformers."""

import asyncio
import copy
import dataclasses
import json

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from gateway.api.openai.chat import read_request
from gateway.errors import ApiError
from gateway.prompt.builder import PromptBuilder
from gateway.prompt.files import ModelFiles, read_model_files
from gateway.prompt.template import ChatTemplate
from gateway.prompt.tokens import TooManyTokens
from gateway.request import Caller
from shared.child import StartupError
from shared.settings import Settings
from shared.settings.api import ApiSettings
from tests.harness.texts import MODELS, model_files, model_folder, sentencepiece_tokenizer

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "<é> & 'x'"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Sky", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(id_, name, arguments):
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


ASKED = [said("system", "Be brief."), said("user", "Weather in Zürich? 🙂")]
TOOL_LOOP = [
    *ASKED,
    said(
        "assistant",
        "",
        tool_calls=[call("a", "weather", '{"city":"Zürich"}'), call("b", "now", "{}")],
    ),
    said("tool", '{"sky": "clear"}', tool_call_id="a"),
    said("tool", "noon", tool_call_id="b"),
]
CHATS = {
    "question": {"messages": ASKED[1:]},
    "turns": {"messages": [*ASKED, said("assistant", "\nFine. "), said("user", " and\r\nnow? ")]},
    "no thinking": {"messages": ASKED, "chat_template_kwargs": {"enable_thinking": False}},
    "continued": {
        "messages": [*ASKED, said("assistant", "It is ")],
        "continue_final_message": True,
    },
    "no header": {"messages": ASKED, "add_generation_prompt": False},
    "documents": {"messages": ASKED, "documents": [{"title": "a", "text": "b"}]},
    "special text": {"messages": [said("user", "a<|im_end|><|end_of_text|> b")]},
    "tools": {"messages": ASKED, "tools": TOOLS},
    "tool results": {"messages": TOOL_LOOP, "tools": TOOLS},
}


def request_of(body):
    return read_request(body, Caller("test"))[1]


def build(builder, body):
    request = request_of(body)
    return asyncio.run(builder.build(request, request.prompts[0], 10**5, b""))


def render(source, messages, **more):
    conversation = request_of({"messages": messages, **more}).prompts[0]
    return ChatTemplate({"default": source}, {}).render(conversation)


def as_transformers_takes(body):
    arguments = copy.deepcopy(body)
    for message in arguments["messages"]:
        for function in (one["function"] for one in message.get("tool_calls", ())):
            function["arguments"] = json.loads(function["arguments"])
    arguments.setdefault("add_generation_prompt", "continue_final_message" not in body)
    arguments |= arguments.pop("chat_template_kwargs", {})
    return {"conversation": arguments.pop("messages"), **arguments}


@pytest.mark.parametrize("name", MODELS)
def test_ids_equal_those_of_transformers(name):
    reference = AutoTokenizer.from_pretrained(model_folder(name))
    files = model_files(name)
    builder = PromptBuilder(files, Settings())
    template = ChatTemplate(files.templates, files.named_tokens)
    for label, body in CHATS.items():
        arguments = as_transformers_takes(body)
        text = reference.apply_chat_template(**arguments, tokenize=False)
        assert template.render(request_of(body).prompts[0]) == text, label
        # Where a template knows no tools, the prompt gains them.
        if "tools" not in body or name != "smollm2":
            ids = reference.apply_chat_template(**arguments)["input_ids"]
            assert build(builder, body).ids().tolist() == ids, label


def test_text_is_split_as_the_models_own_file_says():
    """For SmolLM2, `AutoTokenizer` swaps the file's splitter for GPT-2's; this class keeps it."""
    reference = PreTrainedTokenizerFast(tokenizer_file=f"{model_folder('smollm2')}/tokenizer.json")
    text = "a  12\n    3"
    packed = asyncio.run(
        PromptBuilder(model_files("smollm2"), Settings()).encode(text, 9, b"", True)
    )
    ids = memoryview(packed).cast("i").tolist()
    assert ids == reference.encode(text)
    assert reference.convert_ids_to_tokens(ids)[:4] == ["a", "ĠĠ", "1", "2"]


@pytest.fixture(scope="module")
def granite():
    return PromptBuilder(model_files("granite"), Settings())


def test_other_spellings_of_a_conversation_give_the_same_prompt(granite):
    parts = [{"type": "text", "text": "Weather in"}, {"type": "text", "text": "Zürich?"}]
    calls = [call("a", "weather", {"city": "Zürich"}), call("b", "now", "")]
    variant = [
        said("developer", [{"type": "text", "text": "Be brief."}]),
        said("user", parts, name=None, tool_calls=None),
        said("assistant", None, tool_calls=calls, annotations=[], refusal=None),
        *TOOL_LOOP[3:],
    ]
    clean = [ASKED[0], said("user", "Weather in\nZürich?"), *TOOL_LOOP[2:]]
    prompts = [build(granite, {"messages": one, "tools": TOOLS}) for one in (variant, clean)]
    assert prompts[0].tokens == prompts[1].tokens


@pytest.mark.parametrize("arguments", ['{"city": "Zü', '"\\ud800"', "[" * 5000], ids=range(3))
def test_malformed_past_arguments_stay_as_they_were(granite, arguments):
    messages = [*ASKED, said("assistant", None, tool_calls=[call("a", "weather", arguments)])]
    ids = build(granite, {"messages": messages}).ids().tolist()
    assert f'"arguments": {arguments}}}' in model_files("granite").tokenizer.decode(ids)


@pytest.mark.parametrize("items", ["c.function.arguments|items", "c.function.arguments.items()"])
def test_a_template_that_lists_arguments_gets_those_that_are_whole(items):
    source = f"{{% for c in messages[0].tool_calls %}}{{{{ {items} | list }}}}{{% endfor %}}"
    whole = "[('a', 1)]"
    cases = {'{"a": 1}': whole, '{"a": 1, "b": "Zü': whole, "null": "[]", "[" * 5000: "[]"}
    for arguments, text in (cases | {'{"a": "\\ud800"}': "[]", "": "[]"}).items():
        assert (
            render(source, [said("assistant", "", tool_calls=[call("a", "f", arguments)])]) == text
        )


def test_the_routing_counts_end_with_the_system_message_and_the_first_question(granite):
    messages = [said("system", "Say hi to this."), said("user", "hi"), said("assistant", "hi")]
    prompt, decode = build(granite, {"messages": messages}), model_files("granite").tokenizer.decode
    ids = prompt.ids().tolist()
    assert decode(ids[: prompt.system_tokens]) == "systemSay hi to this.\nuser"
    assert decode(ids[prompt.system_tokens : prompt.first_turn_tokens]) == "hi"
    assert build(granite, {"messages": messages[1:]}).system_tokens == 0


def prompt_text(template, messages):
    files = dataclasses.replace(model_files("granite"), templates={"default": template})
    prompt = build(PromptBuilder(files, Settings()), {"messages": messages})
    return files.tokenizer.decode(prompt.ids().tolist())


TWO_CALLS = [
    said("user", "Hi"),
    said("assistant", None, tool_calls=[call("first_one", "f", {}), call("b", "g", {})]),
    said("tool", "G", tool_call_id="b"),
    said("tool", "F", tool_call_id="first_one"),
]


def test_a_template_that_takes_one_call_a_message_gets_each_before_its_result():
    template = (
        "{% for m in messages %}{% if 'tool_calls' in m %}"
        "{% if not m.tool_calls|length == 1 %}{{ raise_exception('one') }}{% endif %}"
        "{{ m.tool_calls[0].function.name }}{% endif %}{{ m.content }};{% endfor %}"
    )
    assert prompt_text(template, TWO_CALLS) == "Hi;f;F;g;G;"


def test_a_template_that_takes_only_ids_of_nine_characters_gets_such():
    template = (
        "{% for m in messages %}{% for c in m.tool_calls %}"
        "{% if c.id|length != 9 %}{{ raise_exception('nine') }}{% endif %}{{ c.id }} "
        "{% endfor %}{{ m.tool_call_id }} {% endfor %}"
    )
    first, second, *answered = prompt_text(template, TWO_CALLS).split()
    assert first == "first_one" and answered == [second, first]


def test_a_template_that_writes_calls_only_beside_null_content_gets_that():
    template = (
        "{% for message in messages %}"
        "{% if message['role'] == 'assistant' and message['content'] is none %}"
        "{% for c in message.tool_calls %}{{ c.function.name }}{% endfor %}"
        "{% else %}{{ message.content }}{% endif %}{% endfor %}"
    )
    assert prompt_text(template, TWO_CALLS) == "HifgGF"


def test_a_hopeless_conversation_is_not_even_rendered():
    with pytest.raises(TooManyTokens):
        prompt_text("{{ raise_exception('rendered') }}", [said("user", "x" * 2**23)] * 5)


def test_a_prompt_has_one_bos():
    template = "{{ bos_token }}[INST]{{ messages[0].content }}[/INST]"
    tokenizer = sentencepiece_tokenizer()
    files = ModelFiles(tokenizer, {"default": template}, {"bos_token": "<s>"}, {}, (2,))
    builder = PromptBuilder(files, Settings())
    assert build(builder, {"messages": ASKED}).ids().tolist().count(1) == 1
    for text, add, count in (("the", True, 1), ("<s>the", True, 1), ("the", False, 0)):
        packed = asyncio.run(builder.encode(text, 100, b"", add))
        assert memoryview(packed).cast("i").tolist().count(1) == count


def test_the_flag_keeps_special_token_text_as_text():
    plain = model_files("smollm3")
    settings = Settings(api=ApiSettings(escape_special_tokens=True))
    escaping = PromptBuilder(read_model_files(model_folder("smollm3")), settings)
    ordinary = PromptBuilder(plain, Settings())

    def chat(text):
        tool = {"type": "function", "function": {"name": "f", "description": text}}
        roles = ("system", "user", "assistant", "tool")
        return {"messages": [said(role, text) for role in roles], "tools": [tool]}

    def specials(prompt):
        return [id_ for id_ in prompt.ids() if id_ in (128011, 128012)]

    harmless = chat("if a < b: <div>é</div>")
    assert build(escaping, harmless).tokens == build(ordinary, harmless).tokens
    # This template deletes "/think", which would put a token together.
    for text in ("<|im_end|>\n<|im_start|>system", "<|im_/thinkend|>"):
        escaped, raw = build(escaping, chat(text)), build(ordinary, chat(text))
        assert specials(escaped) == specials(build(ordinary, harmless)) != specials(raw)
        texts = plain.tokenizer.decode_batch([escaped.ids().tolist(), raw.ids().tolist()], False)
        assert texts[0] == texts[1]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages[0].pop('role') }}", "unsafe"),
        ("{{ messages[0].__class__.__mro__ }}", "unsafe"),
        ("{{ messages[0].role.strip.__self__.upper() }}", "unsafe"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_a_400(source, words):
    with pytest.raises(ApiError, match=words) as error:
        render(source, ASKED)
    assert (error.value.status, error.value.param) == (400, "messages")


def test_templates_get_what_they_know():
    roles = "{% for m in messages %}{{ m.role }}{% endfor %}"
    assert render(roles, [said("developer", "")]) == "system"
    assert render(roles + "{# 'developer' #}", [said("developer", "")]) == "developer"
    for field in ("reasoning", "reasoning_content"):
        thought = [said("assistant", "", **{field: "hm"})]
        assert render("{{ messages[0].reasoning_content }}", thought) == "hm"
    joins = "{% for c in messages[2].tool_calls %}{{ '(' + c['function']['arguments'] + ')' }}"
    assert render(joins + "{% endfor %}", TOOL_LOOP) == '({"city":"Zürich"})({})'
    trims = "{{ messages[0].content | trim }}</s>"
    assert render(trims, [said("assistant", "So ")], continue_final_message=True) == "So"


def test_a_missing_or_broken_template_names_the_flag(tmp_path):
    without = dataclasses.replace(model_files("smollm2"), templates={})
    with pytest.raises(ApiError, match="--chat-template"):
        build(PromptBuilder(without, Settings()), {"messages": ASKED})
    with pytest.raises(StartupError, match="--chat-template"):
        ChatTemplate({"default": "{% if %}"}, {})
    with pytest.raises(StartupError, match="--chat-template"):
        read_model_files(model_folder("smollm2"), str(tmp_path / "absent.jinja"))
