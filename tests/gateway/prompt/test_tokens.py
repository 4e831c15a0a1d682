import asyncio
from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from tokenizers import AddedToken, Tokenizer, normalizers

from tests.harness.texts import MODELS, awkward_text, seeded, tokenizer_named
from trunkline.gateway.prompt.parts import splits_before_spaces
from trunkline.gateway.prompt.tokens import TokenCache, TooManyTokens

MARKUP = [
    *("<|im_start|>", "<|im_end|>", "<|start_of_role|>", "<|end_of_text|>"),
    *("<s>", "</s>", "[INST]", "[/INST]"),
]


class Counting:
    """A tokenizer that keeps what it was asked to tokenize."""

    def __init__(self, tokenizer):
        self._tokenizer, self.texts = tokenizer, []

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)

    def encode_batch_fast(self, texts, **options):
        self.texts += texts
        return self._tokenizer.encode_batch_fast(texts, **options)


@pytest.fixture
def cache_of():
    with ThreadPoolExecutor(2) as threads:
        yield lambda tokenizer, size=2**20: TokenCache(tokenizer, " ".join(MARKUP), size, threads)


async def encode(cache, text, limit=10**6, salt=b""):
    return array("i", b"".join(await cache.encode(cache.split(text), limit, salt))).tolist()


def assert_equals_whole(cache, tokenizer, examples, extra=()):
    with asyncio.Runner() as runner:

        @seeded(examples)
        @given(awkward_text([*MARKUP, *extra] * 2))
        def check(text):
            long = [(text * 4200)[:4200]] if len(text) % 16 == 0 else []  # takes the threads' path
            for one in (text, text, *long):
                whole = tokenizer.encode(one, add_special_tokens=False).ids
                assert runner.run(encode(cache, one)) == whole

        check()


@pytest.mark.parametrize("name", [*MODELS, "sentencepiece"])
def test_cached_ids_equal_those_of_the_whole_text(cache_of, name):
    tokenizer = tokenizer_named(name)
    cache = cache_of(tokenizer, 50_000)
    assert len(cache.split("a".join(MARKUP))) > 1
    assert splits_before_spaces(tokenizer) == (name in MODELS)
    assert_equals_whole(cache, tokenizer, 250)
    assert 0 < cache.size <= 50_000


@pytest.mark.parametrize(
    "token",
    [
        AddedToken("the<|im", normalized=False),
        AddedToken("<|im_end|>the", lstrip=True, normalized=False),
        AddedToken("the", single_word=True, normalized=False),
        AddedToken("12", rstrip=True, normalized=False),
        AddedToken("the the"),
        None,
    ],
    ids=repr,
)
def test_tokens_that_look_at_their_neighbours_keep_their_ids(cache_of, token):
    tokenizer = Tokenizer.from_str(tokenizer_named("smollm2").to_str())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens([token] if token else [])
    extra = [token.content, f" {token.content} ", "the<|im_end|>"] if token else []
    assert_equals_whole(cache_of(tokenizer), tokenizer, 60, extra * 4)


def test_a_shared_segment_is_tokenized_once_for_each_salt(cache_of):
    tokenizer = Counting(tokenizer_named("smollm2"))
    cache, system = cache_of(tokenizer), "<|im_start|>system\n" + "word " * 8000
    prompts = [f"{system}<|im_end|>question {k}" for k in range(8)]

    async def ask():
        first, *others = (asyncio.create_task(encode(cache, prompt)) for prompt in prompts)
        await asyncio.sleep(0)
        first.cancel()  # the others are waiting for the work that it started
        for prompt, ids in zip(prompts[1:], await asyncio.gather(*others), strict=True):
            assert ids == tokenizer.encode(prompt).ids
        await encode(cache, prompts[0])
        assert "".join(tokenizer.texts).count(system) == 1
        await encode(cache, prompts[0], salt=b"another tenant")
        assert "".join(tokenizer.texts).count(system) == 2
        assert max(map(len, tokenizer.texts)) < len(system) / 10  # in parts, to save memory

    asyncio.run(ask())


@pytest.mark.parametrize("words", [5, 2000], ids=["on the loop", "on a thread"])
def test_one_salt_saves_another_no_work(cache_of, words):
    tokenizer = Counting(tokenizer_named("smollm2"))
    cache = cache_of(tokenizer)
    text = "<|im_start|>" + " ".join(f"secret{k}" for k in range(words))

    async def ask():
        await encode(cache, text, salt=b"first")
        alone = list(tokenizer.texts)
        await asyncio.gather(*(encode(cache, text, salt=salt) for salt in (b"", b"second")))
        assert sorted(tokenizer.texts) == sorted(alone * 3)

    asyncio.run(ask())


@pytest.mark.parametrize("text", ["word " * 200_000, " " * 5_000_000], ids=["words", "padding"])
def test_hopeless_text_is_given_up_early(cache_of, text):
    tokenizer = Counting(tokenizer_named("smollm2"))
    with pytest.raises(TooManyTokens):
        asyncio.run(encode(cache_of(tokenizer), text, limit=8192))
    assert sum(map(len, tokenizer.texts)) < 100_000


def test_only_the_start_of_a_huge_text_is_searched_for_cuts(cache_of):
    rest = "<|im_end|>" + "<|" * 2**21 + "<|im_end|>b"
    assert cache_of(tokenizer_named("smollm2")).split("a" + rest) == ["a", rest]
