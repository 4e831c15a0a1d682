"""The pooling routes' shapes, limits and errors, and their share of the gateway's machinery."""

import base64
import random
import time
from contextlib import contextmanager
from unittest.mock import patch

import jsonschema
import numpy as np
import pytest

from tests.harness.pooling import END, START, TEXTS, served, tiny_encoder, tokenize
from tests.harness.server import wait_until
from trunkline.protocol.wire import GROUP_TOKENS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_encoder(folder := tmp_path_factory.mktemp("bert"), num_hidden_layers=1)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with served(folder) as server:
        yield server


def embed(server, texts, **fields):
    data = server.post("/v1/embeddings", input=texts, **fields)["data"]
    assert [each["index"] for each in data] == [*range(len(data))]
    return np.array([each["embedding"] for each in data])


def same(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@contextmanager
def held(server):
    """The worker takes jobs, and runs none."""
    with patch.object(server.engine._steps, "launch", lambda: time.sleep(0.005)):
        yield


def test_texts_ids_floats_and_base64_all_agree(server, folder):
    vectors = embed(server, TEXTS)
    ids = [tokenize(folder, text)["input_ids"][0].tolist() for text in TEXTS]
    same(embed(server, ids), vectors)
    same(embed(server, ids[1][1:-1], add_special_tokens=True), vectors[1:2])
    same(embed(server, TEXTS[1]), vectors[1:2])
    packed = embed(server, TEXTS, encoding_format="base64")
    same([np.frombuffer(base64.b64decode(each), "<f4") for each in packed], vectors)
    same(server.post("/encode", input_ids=ids[2])["embedding"], vectors[2])
    encoded = server.post("/encode", text=TEXTS)
    assert [each["meta_info"]["prompt_tokens"] for each in encoded] == [*map(len, ids)]
    assert server.post("/pooling", input=TEXTS)["usage"]["total_tokens"] == sum(map(len, ids))


def test_fewer_dimensions_are_normalized_again(server):
    cut = embed(server, TEXTS)[:, :5]
    same(embed(server, TEXTS, dimensions=5), cut / np.linalg.norm(cut, axis=1, keepdims=True))
    packed = embed(server, TEXTS, dimensions=5, normalize=False, encoding_format="base64")
    assert [len(base64.b64decode(each)) for each in packed] == [20] * len(TEXTS)


def test_many_texts_come_back_in_order(server):
    """More than a request may have at the workers, and than one thread tokenizes."""
    order = random.Random(0).choices(range(len(TEXTS)), k=1500)
    same(embed(server, [TEXTS[at] for at in order]), embed(server, TEXTS)[order])


def test_truncation_keeps_the_special_tokens(server):
    text = "0123456789" * 20
    same(embed(server, text, truncate_prompt_tokens=-1), embed(server, text[:128]))
    same(embed(server, text * 9000, truncate=True), embed(server, text[:128]))
    left = embed(server, text, truncate_prompt_tokens=9, truncation_side="left")
    same(left, embed(server, text[-7:]))
    cut = embed(server, [START, *range(200), END], truncate_prompt_tokens=5)
    same(cut, embed(server, [START, 0, 1, 2, END]))


def test_an_embedding_model_ranks_by_cosine(server):
    vectors = embed(server, TEXTS)
    cosines = vectors @ vectors[1]
    documents = [{"text": text, "id": at} for at, text in enumerate(TEXTS)]
    results = server.post("/v1/rerank", query=TEXTS[1], documents=documents, top_n=3)["results"]
    best = np.argsort(-cosines)[:3].tolist()
    assert [(x["index"], x["document"]) for x in results] == [(at, documents[at]) for at in best]
    same([each["relevance_score"] for each in results], cosines[best])
    titled = dict(documents=[{"title": TEXTS[0]}], rank_fields=["title"], return_documents=False)
    [result] = server.post("/rerank", query=TEXTS[1], **titled)["results"]
    assert result == {"index": 0, "relevance_score": pytest.approx(cosines[0], abs=1e-5)}


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        ("/v1/embeddings", {}, "input", "required"),
        ("/v1/embeddings", {"input": []}, "input", "from 1 to 16,384"),
        ("/v1/embeddings", {"input": ["a"] * 16385}, "input", "from 1 to 16,384"),
        ("/v1/embeddings", {"input": ["a", None]}, "input[1]", "Expected `str`"),
        ("/v1/embeddings", {"input": [{"image": "x"}]}, "input[0]", "Expected `int`"),
        ("/v1/embeddings", {"input": ["a"] * 3000 + ["b" * 129] * 2}, "input[3000]", "has 131"),
        ("/v1/embeddings", {"input": ["a", "b" * 10**6]}, "input[1]", "maximum context length"),
        ("/v1/embeddings", {"input": [[START, 2**40, END]]}, "input[0]", "vocabulary"),
        ("/v1/embeddings", {"input": [[9906, 1917]]}, "input[0]", "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "dimensions", "from 1 to 64"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format", "int8"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "fp8"}, "embed_dtype", "not supported"),
        ("/v1/embeddings", {"input": "abc", "truncate_prompt_tokens": 2}, "input[0]", "be cut"),
        ("/v1/embeddings", {"messages": [{"role": "user", "content": "a"}]}, "messages", "templ"),
        ("/pooling", {"input": [[1], []]}, "input[1]", "empty"),
        ("/pooling", {"input": "a", "task": "token_embed"}, "task", "--pooler-config"),
        ("/encode", {"text": [["a"]]}, "text[0]", "length 2"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "text_2", "one for each"),
        ("/v2/rerank", {"query": "a", "documents": []}, "documents", "from 1 to"),
        ("/v2/rerank", {"query": "a", "documents": ["b", {}]}, "documents[1]", "'text'"),
        ("/v2/rerank", {"query": "a", "documents": ["b", "c" * 200]}, "documents[1]", "has 202"),
        ("/classify", {"input": "a"}, None, "cannot answer /classify"),
        ("/v1/completions", {"prompt": "a"}, None, "does not generate"),
        ("/v1/responses", {"input": "a", "background": True}, None, "/v1/embeddings"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_names_its_cause(server, path, body, param, words):
    error = server.error(path, **body)
    assert (error.get("param"), words in error["message"]) == (param, True), error


def test_a_query_counts_once_for_each_document(tmp_path):
    tiny_encoder(tmp_path, head="ForSequenceClassification", num_labels=1, num_hidden_layers=1)
    with served(tmp_path) as server:
        error = server.error("/rerank", 413, query="a" * 10**5, documents=[""] * 400, truncate=True)
        assert "counted for each" in error["message"]


def test_answers_fit_the_openapi_document(server):
    document = server.send("/openapi.json").result().json()
    for path, body in {
        "/v1/embeddings": {"input": TEXTS},
        "/pooling": {"input": [[1, 2]], "encoding_format": "base64"},
        "/encode": {"text": TEXTS},
        "/score": {"queries": "a", "documents": TEXTS},
        "/v2/rerank": {"query": "a", "documents": TEXTS},
    }.items():
        operation, answer = document["paths"][path]["post"], server.post(path, **body)
        parts = operation["requestBody"], operation["responses"]["200"]
        for value, part in zip((body, answer), parts, strict=True):
            schema = part["content"]["application/json"]["schema"]
            root = schema | {"components": document["components"]}
            jsonschema.Draft202012Validator(root).validate(value)


def test_the_probe_the_model_list_and_an_unknown_model(server):
    assert server.send("/health_generate").result().status_code == 200
    assert server.send("/model_info").result().json()["is_generation"] is False
    assert server.send("/v1/models").result().json()["data"][0]["routes"][0] == "/v1/embeddings"
    assert server.error("/v1/embeddings", 404, input="a", model="x")["code"] == "model_not_found"


def test_a_deadline_and_an_abort_free_the_worker(server):
    with held(server):
        assert server.error("/pooling", 408, input=TEXTS, timeout=0.05)["code"] == "request_timeout"
        reply = server.send("/pooling", {"input": ["a" * 100] * 400, "rid": "mine"})
        wait_until(lambda: server.engine.load().waiting > 3)
        assert server.engine.load().waiting_tokens <= 5 * GROUP_TOKENS  # the rest is held back
        server.post("/abort_request", rid="mine")
        assert reply.result().json()["error"]["code"] == "request_aborted"
        wait_until(lambda: server.engine.idle)
    server.engine.audit()


def test_keys_take_turns_and_are_held_to_their_limits(folder):
    flags = "--api-key a b c --key-tokens-per-minute 30k --max-answer-memory-mb 16"
    with served(folder, flags) as server:

        def send(key, texts):
            return server.send("/pooling", {"input": texts}, authorization=f"Bearer {key}")

        tenants, submit = [], server.engine._steps._waiting.admit
        with patch.object(server.engine._steps._waiting, "admit") as admit:
            admit.side_effect = lambda *x: (tenants.append(x[0].job.tenant), submit(*x))
            with held(server):
                replies = [send("a", ["a" * 100] * 80) for _ in range(3)]
                wait_until(lambda: server.engine.load().waiting == 12)
                replies.append(send("b", "b"))
                wait_until(lambda: server.engine.load().waiting == 13)
            assert [reply.result().status_code for reply in replies] == [200] * 4
        assert tenants[1] != tenants[0] == tenants[2]

        statuses = [send("a", ["a" * 100] * 200).result().status_code for _ in range(2)]
        assert statuses == [200, 429]
        assert send("c", ["c"] * 5000).result().json()["error"]["code"] == "answer_too_large"
        assert send("c", "c").result().status_code == 200


def test_one_answer_has_one_workers_weights_even_if_that_one_dies(folder, tmp_path):
    tiny_encoder(tmp_path, num_hidden_layers=1, layer_norm_eps=0.5)
    body = {"input": ["a" * 100] * 300}
    with served(folder, others=[tmp_path]) as server:
        vectors = embed(server, body["input"])
        same(vectors, vectors[[0] * 300])

        victims = []
        for worker in server.workers:

            def launch(worker=worker, real=worker.engine._steps.launch):
                """The first to have work stalls, once it has delivered some vectors."""
                if worker.engine.runnable and not victims:
                    victims.append((worker, worker.engine.load().computed_tokens + 4000))
                stalls = victims and victims[0][0] is worker
                if stalls and worker.engine.load().computed_tokens > victims[0][1]:
                    return time.sleep(0.005)
                return real()

            worker.engine._steps.launch = launch
        reply = server.send("/v1/embeddings", body)
        [(victim, tokens)] = wait_until(lambda: victims)
        wait_until(lambda: victim.engine.load().computed_tokens > tokens)
        victim.stop()
        vectors = [each["embedding"] for each in reply.result().json()["data"]]
        same(vectors, embed(server, body["input"][0])[[0] * 300])
