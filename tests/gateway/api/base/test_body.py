import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.harness.texts import seeded
from trunkline.gateway.api.base.body import MAX_DEPTH, MAX_ITEMS, MAX_KEYS, convert, parse_json
from trunkline.gateway.errors import ApiError
from trunkline.protocol.anthropic import MessagesBody
from trunkline.protocol.openai import ChatBody
from trunkline.protocol.responses import ResponsesBody


@seeded(100)
@given(st.text('[]{}":,\\a', max_size=12), st.integers(MAX_DEPTH - 2, MAX_DEPTH + 2))
def test_depth_counts_only_what_is_outside_strings(text, depth):
    value = {text: text * 200}
    for _ in range(depth - 1):
        value = {text: value, "": text} if text else {"a": value}
    if depth > MAX_DEPTH:
        with pytest.raises(ApiError, match="nested"):
            parse_json(json.dumps(value).encode())
    else:
        assert parse_json(json.dumps(value).encode()) == value


def test_values_are_counted_before_they_are_built():
    assert len(parse_json(b'{"a":"%b"}' % (b"," * 2 * MAX_ITEMS))["a"]) == 2 * MAX_ITEMS
    for item in (b"0,", b"[],", b'",",'):
        with pytest.raises(ApiError, match="values") as error:
            parse_json(b'{"a":[%b0]}' % (item * MAX_ITEMS))
        assert error.value.status == 413
    with pytest.raises(ApiError, match="keys"):
        parse_json(b'{%b"":0}' % (b'"a":0,' * MAX_KEYS))


@pytest.mark.parametrize(
    ("escaped", "text"),
    [
        (rb"a\ud83d", "a\ufffd"),
        (rb"\ude42\ud83d\ude42", "\ufffd🙂"),
        (rb"\ud83d\u0041\\ud83d", "\ufffdA\\ud83d"),
        (rb"\uD83D\uD83D\uDE42\\\ud83d", "\ufffd🙂\\\ufffd"),
    ],
)
def test_half_a_surrogate_pair_becomes_the_replacement_character(escaped, text):
    assert parse_json(b'{"a":"%b"}' % escaped) == {"a": text}


@pytest.mark.parametrize("body", [b"{", b"[]", b"null", b'{"a":NaN}', b'{"a":"\xff"}', b"a=b"])
def test_anything_but_a_json_object_is_a_400(body):
    with pytest.raises(ApiError, match="JSON") as error:
        parse_json(body)
    assert error.value.status == 400


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_any_unicode_encoding_reads_the_same(encoding):
    assert parse_json('{\r\n"a": "café 🙂"}\r\n\r\n'.encode(encoding)) == {"a": "café 🙂"}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('{"a": "café"}'.encode("cp1252"), "not UTF-8 text at byte 10"),
        (gzip.compress(b"{}", mtime=0), "uncompressed"),
        ("{}".encode("utf-16") + b"\n", "not UTF-16-LE text"),
        ("{“a”: 1}".encode(), "near '{“a”: 1}'"),
        (b"```json\n{}\n```", "near '```json"),
        (("[" * 200).encode("utf-16"), "nested"),
    ],
)
def test_a_body_that_cannot_be_read_names_the_cause(body, cause):
    with pytest.raises(ApiError) as error:
        parse_json(body)
    assert cause in error.value.message


@pytest.mark.parametrize(
    ("shape", "body", "right", "other"),
    [
        (ChatBody, '{"messages": [], "max_tokens": 1}', "max_tokens", "maxTokens"),
        (ChatBody, '{"messages": [{"role": "user", "content": "a"}]}', "content", "Content"),
        (ResponsesBody, '{"text": {"format": {"type": "text"}}}', "format", "FORMAT"),
        (MessagesBody, '{"messages": [], "stop_sequences": ["a"]}', "p_s", "p-s"),
    ],
)
def test_a_field_in_another_spelling_gives_the_same_request(shape, body, right, other):
    clean, odd = (parse_json(text.encode()) for text in (body, body.replace(right, other)))
    assert odd != clean
    assert convert(odd, shape) == convert(clean, shape)


def test_other_spellings_may_stand_beside_the_field_and_in_the_users_own_objects():
    tool = {"function": {"name": "f", "parameters": {"properties": {"Name": {}}}}}
    body = {"messages": [], "tools": [tool], "top_p": 0.5, "topP": 1, "topK": None, "Odd": 1}
    assert convert(body, ChatBody).top_p == 0.5
