import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.api.body import MAX_DEPTH, MAX_ITEMS, MAX_KEYS, parse_json
from gateway.errors import ApiError
from tests.harness.texts import seeded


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
