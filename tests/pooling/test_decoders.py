"""Decoders as embedders, rerankers and reward models, through the scheduler."""

import json
import random

import pytest
import torch
from tokenizers import Tokenizer

from tests.harness.pooling import (
    END,
    TEXTS,
    pooled,
    served,
    tiny_decoder,
    tokenize,
    write_json,
    write_modules,
)

MODES = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
SMALL_STEPS = "--chunked-prefill-size 24 --max-total-tokens 4096"
QWEN = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {}\n<Query>: {}\n<Document>: {}"
)
QWEN_END = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
QWEN_TASK = "Given a web search query, retrieve relevant passages that answer the query"


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def assert_close(ours, theirs):
    torch.testing.assert_close(list(ours), list(theirs), atol=1e-4, rtol=0)


def hidden_of(model, folder, text):
    return model.model(**tokenize(folder, text))[0][0]


def scores(server, query, documents, **fields):
    data = server.post("/score", queries=query, documents=documents, **fields)["data"]
    return [each["score"] for each in data]


@pytest.mark.parametrize("family", ["qwen3", "mistral", "qwen3_next"])
def test_the_last_token_is_pooled_from_chunks_and_from_the_cache(family, tmp_path):
    """As Qwen3-Embedding is published: a language model's name, with no prefix and no head."""
    model = tiny_decoder(tmp_path, family)
    model = tiny_decoder(tmp_path, family, type(model).__name__)
    write_modules(tmp_path, ("Pooling", {"pooling_mode_lasttoken": True}), ("Normalize", None))
    texts = ["A long instruction that all texts share, word for word: " + x for x in TEXTS]
    last = [hidden_of(model, tmp_path, text)[-1] for text in texts]
    with served(tmp_path, SMALL_STEPS) as server:
        for _ in range(2):
            assert_close(server.vectors(texts), [each / each.norm() for each in last])
        assert server.engine.load().computed_tokens < sum(len(text.encode()) for text in texts)


def test_every_mode_survives_chunks_cached_pages_and_preemption(tmp_path):
    model, rng = tiny_decoder(tmp_path, "llama", "LlamaModel"), random.Random(0)
    write_modules(tmp_path, ("Pooling", {"pooling_mode": MODES, "include_prompt": False}))
    prompt = "A prompt that is longer than a step: "
    write_json(tmp_path, "config_sentence_transformers.json", {"prompts": {"query": prompt}})
    keys = {key: ["".join(rng.choices("abc ", k=n)) for n in (150, 1, 140, 30)] for key in "ab"}
    flags = "--chunked-prefill-size 24 --max-total-tokens 256 --api-key a b"
    with served(tmp_path, flags) as server:
        scheduler = server.engine._steps.scheduler
        schedule = scheduler.schedule

        def preempting():
            if scheduler.rows.requests and scheduler.preemptions < 8 and rng.random() < 0.3:
                scheduler._preempt(rng.choice([*scheduler.rows.requests]))
            return schedule()

        scheduler.schedule = preempting
        sent = [
            (texts, server.send("/pooling", body, authorization=f"Bearer {key}"))
            for key, texts in [*keys.items()] * 2
            for body in [{"input": texts, "prompt_name": "query"}]
        ]
        for texts, reply in sent:
            hidden = [hidden_of(model, tmp_path, prompt + text) for text in texts]
            expected = [torch.cat([pooled(x, mode, len(prompt)) for mode in MODES]) for x in hidden]
            assert_close([torch.tensor(x["data"]) for x in reply.result().json()["data"]], expected)
        assert scheduler.preemptions >= 8


def test_a_language_model_generates_unless_it_is_told_to_embed(tmp_path):
    model = tiny_decoder(tmp_path)
    flags = f"""{SMALL_STEPS} --is-embedding --pooler-config '{{"pooling_type": "ALL"}}'"""
    with served(tmp_path, flags) as server:
        expected = [hidden_of(model, tmp_path, text) for text in TEXTS]
        assert_close(server.vectors(TEXTS, normalize=False), expected)
        assert server.error("/pooling", input=["a", ""])["param"] == "input[1]"


def test_a_reward_model_reads_a_conversation_up_to_its_padding(tmp_path):
    name = "LlamaForSequenceClassification"
    model = tiny_decoder(tmp_path, "llama", name, num_labels=1, pad_token_id=END)
    messages = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]
    text = "<|start|>user\n2+2?<|end|><|start|>assistant\n4"
    reward = model.score(hidden_of(model, tmp_path, text)[-1])
    with served(tmp_path, f"{SMALL_STEPS} --task reward") as server:
        assert_close(server.post("/pooling", messages=messages)["data"][0]["data"], reward.tolist())
        assert_close(server.post("/classify", text=text)["embedding"], reward.tolist())


@pytest.mark.parametrize("form", ["published", "overridden", "converted"])
def test_qwen3_reranker_scores_by_yes_and_no(form, tmp_path):
    folder = tmp_path / "Qwen3-Reranker"
    converted = dict(architecture="Qwen3ForSequenceClassification", num_labels=1)
    model = tiny_decoder(folder, **converted if form == "converted" else {})
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["no", "yes"])
    tokenizer.save(str(folder / "tokenizer.json"))
    if form == "overridden":  # vLLM's way
        config = json.loads((folder / "config.json").read_text())
        config |= {"architectures": [converted["architecture"]], "is_original_qwen3_reranker": True}
        write_json(folder, "config.json", config | {"classifier_from_token": ["no", "yes"]})

    def expected(task, document):
        last = hidden_of(model, folder, QWEN.format(task, "why", document) + QWEN_END)[-1]
        if form == "converted":
            return model.score(last).sigmoid().item()
        return model.lm_head(last)[258:260].softmax(0)[1].item()

    with served(folder, "--task score" * (form == "published")) as server:
        plain = scores(server, "why", TEXTS)
        assert_close(plain, [expected(QWEN_TASK, text) for text in TEXTS])
        cut = scores(server, "why", TEXTS[3], instruction="Be fair", max_tokens_per_doc=7)
        assert_close(cut, [expected("Be fair", TEXTS[3][:6])])  # and the space before it
        written = QWEN.format(QWEN_TASK, "why", "").removesuffix("<Document>: ")
        assert_close(scores(server, written, [f"<Document>: {x}{QWEN_END}" for x in TEXTS]), plain)


def test_a_rerankers_own_template_and_tokens_are_followed(tmp_path):
    template = (
        "{% for m in messages if m.role in ('query', 'document') %}{{ m.role }}={{ m.content }};"
        "{% endfor %}<|end|>"
    )
    model = tiny_decoder(tmp_path, "llama", template=template, tie_word_embeddings=True)
    write_modules(tmp_path, ("LogitScore", {"true_token_id": 7}))
    with served(tmp_path, "--runner pooling --escape-special-tokens") as server:
        logits = model(**tokenize(tmp_path, "query=q;document=abc;<|end|>"))[0]
        cut = scores(server, "q", "abcdef", truncate_prompt_tokens=22, use_activation=False)
        assert_close(cut, [logits[0, -1, 7].item()])
        usage = server.post("/score", queries="q", documents="<|end|>")["usage"]
        assert usage["prompt_tokens"] == len("query=q;document=<|end|>;") + 1
        error = server.error("/score", queries="q" * 30, documents="a", truncate_prompt_tokens=22)
        assert "cannot be cut" in error["message"]
