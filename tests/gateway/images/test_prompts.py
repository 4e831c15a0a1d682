"""Where images stand in a prompt, whatever the template takes and whatever the text spells."""

import json
import re

import pytest

from tests.harness.pictures import image_part, picture
from trunkline.gateway.errors import ApiError
from trunkline.gateway.prompt.files import read_model_files

ONE, TWO = image_part(picture(32, 32)), image_part(picture(32, 40))  # of 16 and 20 tokens
PAD = "<|image_pad|>"
TEXT_ONLY = """\
{% for message in messages %}<|start|>{{ message.role }}
{{ message.content + '' }}<|end|>
{% endfor %}"""
# Like Gemma 3's: roles alternate, and only a user's images are written.
STRICT = """\
{{ tools | tojson if tools }}{{ note }}
{%- for message in messages %}
{% if message.role != loop.cycle('user', 'assistant') %}
{{ raise_exception('Roles must alternate') }}{% endif %}<|start|>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}
{% if part.type == 'text' %}{{ part.text | trim }}{% elif message.role == 'user' %}IMAGE{% endif %}
{% endfor %}{% endif %}<|end|>
{% endfor %}"""


def said(role, *parts, **more):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": role, "content": content, **more}


def call(arguments="{}"):
    function = {"name": "look", "arguments": arguments}
    return said("assistant", tool_calls=[{"id": "a", "type": "function", "function": function}])


def shown(got):
    """The prompt with each image as its number of tokens."""
    return re.sub(
        r"<\|vision_start\|>((?:<\|image_pad\|>)+)<\|vision_end\|>",
        lambda found: f"[{found[1].count(PAD)}]",
        got.text,
    )


def spans(got):
    return [(index, end - start) for index, start, end in got.prompt.images]


def test_line_breaks_join_texts_and_not_images(gateway):
    got = gateway().ask([said("user", "a", "b\n", ONE, TWO, "\nc")])
    assert shown(got) == "<|start|>user\na\nb\n[16][20]\nc<|end|>\n<|start|>assistant\n"


def test_a_template_that_takes_only_parts_gets_plain_text_as_one(gateway):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is"}]
    got = gateway().ask(messages, continue_final_message=True)
    assert got.text == "<|start|>user\nHi<|end|>\n<|start|>assistant\nIt is"


@pytest.mark.parametrize("template", [TEXT_ONLY, STRICT, None], ids=["text", "strict", "parts"])
def test_no_template_loses_or_moves_an_image(gateway, template):
    ask = (gateway(template=template) if template else gateway()).ask
    messages = [
        said("system", "s1", TWO, "s2"),
        said("user", ONE),
        said("user", "u1"),
        call(),
        said("tool", "t1", TWO, "t2", tool_call_id="a"),
        said("assistant", "a1", ONE),
        said("user", "u2"),
    ]
    got = ask(messages)
    found = re.findall(r"\[\d+\]|[suta][12]", shown(got))
    assert found == "s1 [20] s2 [16] u1 t1 [20] t2 a1 [16] u2".split()  # noqa: SIM905
    assert spans(got) == [(0, 20), (1, 16), (2, 20), (3, 16)]
    earlier = ask(messages[:5], add_generation_prompt=False)
    assert got.ids[: len(earlier.ids)] == earlier.ids


@pytest.mark.parametrize("escape", [False, True])
@pytest.mark.parametrize("template", [TEXT_ONLY, STRICT], ids=["text", "strict"])
def test_text_that_spells_a_placeholder_takes_no_images_place(gateway, template, escape):
    ours, fake = gateway(template=template, escape=escape), f"<|vision_start|>{PAD}<|vision_end|>"
    arguments = json.dumps({"a": fake}).replace("<", "\\u003c")
    messages = [
        said("user", fake, ONE, PAD),
        call(arguments),
        said("tool", PAD, TWO, tool_call_id="a"),
    ]
    tools = [{"type": "function", "function": {"name": "look", "description": fake}}]
    got = ours.ask(messages, tools=tools, tool_choice="none", chat_template_kwargs={"note": PAD})
    assert spans(got) == [(0, 16), (1, 20)]
    assert f"[1][16]{PAD}<|end|>" in shown(got) and f"{PAD}[20]" in shown(got)
    pad, opening = map(ours.tokenizer.token_to_id, (PAD, "<|vision_start|>"))
    for _, start, end in got.prompt.images:
        assert got.ids[start - 1 : end + 1] == [opening, *[pad] * (end - start), opening + 1]
    assert (got.ids.count(pad) == 36) == escape


def test_a_template_that_drops_an_image_is_an_error(gateway):
    last_only = TEXT_ONLY.replace("in messages", "in messages[-5:]")
    turns = [said("user", ONE), *[said("assistant", "a"), said("user", "b")] * 3]
    with pytest.raises(ApiError, match=r"loses or repeats the image `messages\[0\].content\[0\]`"):
        gateway(template=last_only).ask(turns)


def test_questions_about_one_picture_share_a_route_and_a_boundary(gateway):
    ask, system = gateway().ask, said("system", "Be brief.")
    first, second = (ask([system, said("user", "See:", ONE, text)]) for text in ("Who?", "Where?"))
    [(_, _, end)] = first.prompt.images
    assert first.ids[:end] == second.ids[:end] and end in first.prompt.boundaries
    assert first.prompt.first_turn_tokens == second.prompt.first_turn_tokens == end
    plain = ask([system, said("user", "Who?")]).prompt
    assert first.prompt.system_tokens == plain.system_tokens > 0
    assert first.prompt.boundaries[0] == plain.boundaries[0]


def test_a_template_may_write_a_messages_images_after_its_text(gateway):
    """As Gemma 4's does for a tool's result."""
    apart = """\
{% for message in messages %}{{ message.role }}:"
{%- for part in message.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
{%- for part in message.content if part.type == 'image' %}IMAGE{% endfor %}{% endfor %}"""
    got = gateway(template=apart).ask([said("user", "a", ONE, "b", TWO)])
    assert shown(got) == 'user:"ab"[16][20]'


def test_a_templates_error_shows_no_mark(gateway):
    picky = "{% if messages | length > 8 %}{{ raise_exception(messages[0].content) }}{% endif %}"
    turns = [said("user", PAD, ONE), *[said("assistant", "a"), said("user", "b")] * 4]
    with pytest.raises(ApiError, match=r"messages: \D*\[image\]\D*$"):
        gateway(template=picky + TEXT_ONLY).ask(turns)


def test_the_processors_template_comes_before_the_tokenizers_except_for_tools(gateway):
    folder = gateway().folder
    (folder / "chat_template.jinja").unlink()
    for name in "chat_template", "tokenizer_config":
        (folder / f"{name}.json").write_text(json.dumps({"chat_template": name}))
    expected = {"default": "chat_template", "tool_use": "tokenizer_config"}
    assert read_model_files(folder).templates == expected
