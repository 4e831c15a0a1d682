"""No request body gets a 5xx, ends a process or disturbs another request."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness.texts import seeded
from tests.harness.tokenizer import read_tokenizer
from trunkline.protocol.openai import ChatBody, CompletionBody

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
BASE = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    TEXT: {"prompt": "Hi", "max_tokens": 2},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
TOOL = {"type": "function", "function": {"name": "f"}}
REFUSED = [
    *(
        (CHAT, {name: value}, name)
        for name, values in {
            "n": [0, 129, 1.5],
            "max_tokens": [0, -1, 9000, "many"],
            "max_completion_tokens": [0],
            "min_tokens": [-1, 3],
            "temperature": [-1, 1e300, "nan", []],
            "top_p": [-0.1, 1.1],
            "top_k": [-2, 2**70],
            "min_p": [2],
            "presence_penalty": [3],
            "frequency_penalty": [-3],
            "repetition_penalty": [0, 1e-40],
            "logit_bias": [
                {"-1": 1},
                {"1": 101},
                {"a": 1},
                dict.fromkeys(range(1025), 1),
            ],
            "stop": [[""], ["a"] * 65, "a" * 1025, 5],
            "stop_token_ids": [[-1], [2**40], list(range(65))],
            "top_logprobs": [1, 21],
            "priority": [2**40],
            "timeout": [0],
            "cache_salt": ["a" * 1025],
            "messages": [[], None, "Hi", [{"role": "user", "content": "a"}] * 16385],
            "chat_template_kwargs": [{"messages": []}],
            "tools": [[{"type": "function"}]],
            "tool_choice": ["sometimes", {}],
            "guided_json": ["{"],
            "best_of": [2],
            "functions": [[{"name": "f"}]],
            "lora_path": [1],
            "use_beam_search": [True],
        }.items()
        for value in values
    ),
    (CHAT, {"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"content": "Hi"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content"),
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
    (CHAT, {"regex": "a", "guided_choice": ["a"]}, "regex"),
    *((TEXT, {"prompt": p}, "prompt") for p in ("", [], [[]], [-1], ["a"] * 1025)),
    (TEXT, {"prompt": ["a", 1]}, "prompt[1]"),
    (TEXT, {"logprobs": 21}, "logprobs"),
    (TEXT, {"suffix": "a"}, "suffix"),
]


@pytest.fixture
def post(tiny_server):
    pids = tiny_server.processes()
    with httpx.Client(base_url=tiny_server.url, timeout=120) as client:
        yield lambda path, fields: client.post(path, content=json.dumps(BASE[path] | fields))
    assert tiny_server.processes() == pids


def test_a_bad_value_is_a_400_that_names_its_field(post, tiny_model):
    size = read_tokenizer(tiny_model).get_vocab_size()
    beyond = [(CHAT, {"logit_bias": {size: 1}}, "logit_bias"), (TEXT, {"prompt": [size]}, "prompt")]
    for path, fields, name in REFUSED + beyond:
        response = post(path, fields | {"stream": True})
        assert response.status_code == 400, str(fields)[:100]
        error = response.json()["error"]
        assert error["param"].removesuffix("[...]") == name and name in error["message"], error


def test_extreme_values_that_have_a_meaning_get_it(post):
    def text(**fields):
        return post(TEXT, {"seed": 0} | fields).raise_for_status().json()["choices"][0]["text"]

    greedy = text(temperature=0)
    for fields in (
        {"temperature": 1e-40},
        {"top_k": 1},
        {"top_p": 0},
        {"top_p": 1e-300},
        {"min_p": 1},
    ):
        assert text(**fields) == greedy, fields
    assert text(top_k=2**62) == text(top_k=-1) == text() != greedy
    assert text(seed=-5) == text(seed=-5) != text()
    assert text(prompt="a\ud83d") == text(prompt="a\ufffd")


@pytest.mark.parametrize("words", [8192, 3_000_000])
def test_a_long_prompt_is_a_real_400_even_when_streamed(post, words):
    messages = [{"role": "user", "content": "word " * words}]
    response = post(CHAT, {"messages": messages, "stream": True})
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert "maximum context length is 8192 tokens" in error["message"]


NUMBERS = st.sampled_from([0, 1, 2, -1, 20, 0.5, 1e-40, 1e308, 2**31, 2**63, -(2**63), 2**70])
STRINGS = st.sampled_from(
    ["", "a", "1", "nan", "\0", "\ud800", "{}", "(", "<|end_of_text|>", "none"]
)
JUNK = st.recursive(
    NUMBERS | STRINGS | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(STRINGS, inner, max_size=2),
    max_leaves=4,
)


def nearly(kind):
    """Values of a field's declared type, which get past parsing and reach the deeper checks."""
    types = msgspec.inspect
    match kind:
        case types.UnionType():
            return st.one_of([nearly(one) for one in kind.types if one != types.NoneType()])
        case types.StructType():
            required = {f.name: nearly(f.type) for f in kind.fields if f.required}
            optional = {f.name: nearly(f.type) for f in kind.fields if not f.required}
            return st.fixed_dictionaries(required, optional=optional)
        case types.ListType():
            return st.lists(nearly(kind.item_type), max_size=3)
        case types.DictType():
            keys = STRINGS | st.sampled_from(["type", "enum", "properties", "enable_thinking"])
            return st.dictionaries(keys, nearly(kind.value_type), max_size=2)
        case types.LiteralType():
            return st.sampled_from(kind.values)
    simple = {types.BoolType: st.booleans(), types.StrType: STRINGS, types.AnyType: JUNK}
    return simple.get(type(kind), NUMBERS)


@pytest.mark.parametrize(("path", "shape"), [(CHAT, ChatBody), (TEXT, CompletionBody)])
def test_no_generated_body_is_a_fault_or_disturbs_a_neighbour(post, path, shape):
    fields = [
        st.tuples(st.just(field.name), values)
        for field in msgspec.inspect.type_info(shape).fields
        for values in (nearly(field.type), nearly(field.type) | JUNK)
    ]
    statuses = []

    @seeded(200)
    @given(st.lists(st.one_of(fields), min_size=1, max_size=3).map(dict), st.booleans())
    def check(body, with_tool):
        if body.get("max_tokens", 2) is None:
            del body["max_tokens"]  # the answer would fill the context
        response = post(path, ({"tools": [TOOL]} if with_tool else {}) | body)
        statuses.append(response.status_code)
        assert response.status_code < 500 and "server_error" not in response.text, response.text

    def neighbour():
        steady = {"max_tokens": 100, "seed": 1, "ignore_eos": True}
        return post(TEXT, steady).json()["choices"]

    with ThreadPoolExecutor(1) as thread:
        beside = thread.submit(neighbour)
        check()
    assert beside.result() == neighbour()
    assert statuses.count(200) > 15 < statuses.count(400)
