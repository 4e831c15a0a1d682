"""A custom tool's input comes out of its arguments whole, however they are spelled and cut."""

import json

from hypothesis import given
from hypothesis import strategies as st

from tests.harness.texts import awkward_text, seeded
from trunkline.gateway.api.base.tools import InputReader


@seeded(200)
@given(awkward_text(['"', "\\", "\\u", '"}']), st.booleans(), st.randoms(use_true_random=False))
def test_any_split_gives_the_text(text, escaped, random):
    rest = json.dumps({"input": text}, ensure_ascii=escaped, indent=random.choice([None, 1]))
    reader, read = InputReader(), ""
    while rest:
        size = random.randint(1, 7)
        read, rest = read + reader.feed(rest[:size]), rest[size:]
        assert text.startswith(read)
    assert read == text


def test_half_a_surrogate_pair_is_replaced():
    assert InputReader().feed('{"input": "\\ud83da\\ud83d"}') == "\ufffda\ufffd"
