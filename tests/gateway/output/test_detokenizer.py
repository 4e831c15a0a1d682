import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.output.detokenizer import detokenizer
from gateway.output.vocabulary import Vocabulary
from tests.harness.texts import MODELS, awkward_text, seeded, tokenizer_named


def pieces(vocabulary, ids, context=()):
    stream = detokenizer(vocabulary, list(context))
    return [*map(stream.step, ids), stream.finish()]


@pytest.mark.parametrize("name", MODELS)
def test_the_byte_table_equals_the_tokenizer_on_any_ids(name):
    tokenizer = tokenizer_named(name)
    vocabulary, size = Vocabulary(tokenizer), tokenizer.get_vocab_size()
    assert vocabulary.byte_level
    every_id = list(range(size + 10))  # a model's vocabulary is often padded
    assert "".join(pieces(vocabulary, every_id)) == vocabulary.decode(every_id)

    @seeded(200)
    @given(st.lists(st.integers(90, 280) | st.integers(0, size + 10), max_size=20))
    def check(ids):
        assert "".join(pieces(vocabulary, ids)) == tokenizer.decode(ids, skip_special_tokens=False)

    check()


@pytest.mark.parametrize("name", ["granite", "sentencepiece"])
def test_an_answer_continues_its_prompt_with_whole_characters(name):
    tokenizer = tokenizer_named(name)
    vocabulary = Vocabulary(tokenizer)
    context = tokenizer.encode("the", add_special_tokens=False).ids

    @seeded(200)
    @given(awkward_text())
    def check(text):
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert "".join(pieces(vocabulary, ids)) == tokenizer.decode(ids)
        assert "the" + "".join(pieces(vocabulary, ids, context)) == tokenizer.decode(context + ids)

    check()


def test_a_bad_fallback_byte_spoils_no_other_character():
    tokenizer = tokenizer_named("sentencepiece")
    ids = [tokenizer.token_to_id(t) for t in ("<0xC3>", "<0xBC>", "<0xFF>", "▁the", "<0xE6>")]
    vocabulary = Vocabulary(tokenizer)
    assert pieces(vocabulary, [*ids, 9999]) == ["", "ü", "", "\ufffd the", "", "", "\ufffd"]
    assert b"".join(map(vocabulary.data, ids)) == b"\xc3\xbc\xff the\xe6"
