"""Prompts have the stated lengths, and share no prefix but the intended ones."""

import random

import pytest

from tests.harness.texts import MODELS, tokenizer_named
from trunkline.bench.text import prose
from trunkline.bench.workloads import STANDARD, Requests
from trunkline.shared.pages import PAGE_SIZE


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("tokens", "count"), [(20, 500), (1024, 20), (100_000, 1)])
def test_a_passage_has_about_the_tokens_asked_for(name, tokens, count):
    rng, tokenizer = random.Random(0), tokenizer_named(name)
    texts = [prose(rng, tokens) for _ in range(count)]
    found = sum(map(len, tokenizer.encode_batch_fast(texts, add_special_tokens=False)))
    assert found / count == pytest.approx(tokens, rel=0.06)


def test_questions_differ_within_their_first_page_and_repeat_with_their_seed():
    def questions(count):
        requests = Requests(STANDARD["qps"], "model", "seed")
        return [requests.next()["messages"][-1]["content"] for _ in range(count)]

    texts = questions(STANDARD["qps"].requests)
    encodings = tokenizer_named("smollm2").encode_batch_fast(texts)
    assert len({tuple(each.ids[: PAGE_SIZE // 2]) for each in encodings}) == len(texts)
    assert questions(10) == texts[:10]
