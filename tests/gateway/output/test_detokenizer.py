import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.harness.texts import MODELS, awkward_text, seeded, tokenizer_named
from trunkline.gateway.output.detokenizer import detokenizer
from trunkline.gateway.output.token_decoder import TokenDecoder


def pieces(decoder, ids, context=()):
    stream = detokenizer(decoder, list(context))
    return [*map(stream.step, ids), stream.finish()]


@pytest.mark.parametrize("name", MODELS)
def test_the_byte_table_equals_the_tokenizer_on_any_ids(name):
    tokenizer = tokenizer_named(name)
    decoder, size = TokenDecoder(tokenizer), tokenizer.get_vocab_size()
    assert decoder.byte_level
    every_id = list(range(size + 10))  # a model's vocabulary is often padded
    assert "".join(pieces(decoder, every_id)) == decoder.decode(every_id)

    @seeded(200)
    @given(st.lists(st.integers(90, 280) | st.integers(0, size + 10), max_size=20))
    def check(ids):
        assert "".join(pieces(decoder, ids)) == tokenizer.decode(ids, skip_special_tokens=False)

    check()


@pytest.mark.parametrize("name", ["granite", "sentencepiece"])
def test_an_answer_continues_its_prompt_with_whole_characters(name):
    tokenizer = tokenizer_named(name)
    decoder = TokenDecoder(tokenizer)
    context = tokenizer.encode("the", add_special_tokens=False).ids

    @seeded(200)
    @given(awkward_text())
    @example("\ufffd\ufffd\u0800")
    def check(text):
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert "".join(pieces(decoder, ids)) == tokenizer.decode(ids)
        assert "the" + "".join(pieces(decoder, ids, context)) == tokenizer.decode(context + ids)

    check()


def test_a_bad_fallback_byte_spoils_no_other_character():
    tokenizer = tokenizer_named("sentencepiece")
    ids = [tokenizer.token_to_id(t) for t in ("<0xC3>", "<0xBC>", "<0xFF>", "▁the", "<0xE6>")]
    decoder = TokenDecoder(tokenizer)
    assert pieces(decoder, [*ids, 9999]) == ["", "ü", "", "\ufffd the", "", "", "\ufffd"]
    assert b"".join(map(decoder.data, ids)) == b"\xc3\xbc\xff the\xe6"
