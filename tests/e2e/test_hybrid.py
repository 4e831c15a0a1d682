"""A model with recurrent state, served: its cache hits, and its answers while much goes wrong."""

import os
import random
import signal
import string
from array import array
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack

import httpx
import pytest

from bench.boundaries import chats
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.drafting import blurred_copy
from tests.harness.probes import scrape
from tests.harness.server import Server, wait_until
from tests.harness.tokenizer import FORGETFUL_TEMPLATE, write_byte_tokenizer
from trunkline.gateway.prompt.branches import shared_tokens
from trunkline.shared.pages import PAGE_SIZE

SHAPE = dict(
    num_hidden_layers=2, linear_value_head_dim=16, head_dim=64, max_position_embeddings=16384
)
COMMON = ("--device", "cpu", "--tokenizer-worker-num", 1, "--max-total-tokens", 16384)
LETTERS = dict.fromkeys(range(64, 67), 20)  # a, b and c: answers are text, and repeat themselves


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer = write_byte_tokenizer(tmp_path_factory.mktemp("tokenizer"), FORGETFUL_TEMPLATE)
    folder = tmp_path_factory.mktemp("models") / "served"
    return tiny_checkpoint(folder, "qwen3_5", tokenizer=tokenizer, **SHAPE)


@pytest.fixture(scope="module")
def plain(folder):
    with Server(folder, *COMMON) as server:
        yield server


def post(server, route, body):
    reply = httpx.post(f"{server.url}{route}", json={"model": "default"} | body, timeout=200)
    assert reply.is_success, reply.text
    return reply.json()


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def total(server, name):
    return sum(value for key, value in scrape(server.url).items() if key.startswith(name))


def ready(server):
    workers = httpx.get(f"{server.url}/admin/workers", timeout=60).json()["workers"]
    return sum(worker["state"] == "ready" for worker in workers)


def words(rng, length):
    return "".join(rng.choices(string.ascii_lowercase, k=length))


def said(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize("seed", range(2))
def test_a_second_request_and_each_later_turn_get_what_they_share(plain, seed):
    earlier = []
    for body in chats(seed):
        ids = array("i", post(plain, "/tokenize", body)["tokens"]).tobytes()
        options = {"max_tokens": 2, "cache_salt": str(seed), "n": 1 + len(earlier) % 2}
        reply = post(plain, "/v1/chat/completions", body | options)
        shared = max((shared_tokens(ids, other) for other in earlier), default=0)
        assert 0.9 * shared <= cached(reply) <= shared + 1  # an answer may begin as history does
        earlier.append(ids)


def test_every_dialect_gets_a_system_prompt_from_the_cache(plain):
    rng = random.Random(0)
    for length in (1, 17, 300):
        one, other = words(rng, length), words(rng, length).upper()
        for question in ("Why?", "How so?"):
            body = {"instructions": one, "input": question, "max_output_tokens": 16}
            response = post(plain, "/v1/responses", body)
            body = {"system": other, "messages": [said("user", question)], "max_tokens": 1}
            message = post(plain, "/v1/messages", body)
        assert response["usage"]["input_tokens_details"]["cached_tokens"] >= length + 14
        assert message["usage"]["cache_read_input_tokens"] >= length + 14


@pytest.mark.parametrize("length", [40, 161, 1100])
def test_a_plain_prompt_hits_if_it_extends_another_or_two_were_seen_to_part(plain, length):
    def ask(prompt):
        return cached(post(plain, "/v1/completions", {"prompt": prompt, "max_tokens": 1}))

    rng, before = random.Random(length), total(plain, "worker_recomputed_tokens")
    extended, parted = words(rng, length), words(rng, length)
    assert [ask(extended), ask(extended + "More")] == [0, length]
    whole, second = length - length % PAGE_SIZE, length // 1024 * 1024
    assert [ask(parted + letter * 40) for letter in "XYZ"] == [0, second, whole]
    wait_until(
        lambda: total(plain, "worker_recomputed_tokens") == before + whole - second, "the counter"
    )


def converse(server, seed):
    """The answers of a seeded conversation on one of three system prompts."""
    rng, answers = random.Random(seed), []
    messages = [said("system", words(random.Random(seed % 3), 37 + 50 * (seed % 3)))]
    for _ in range(3):
        messages.append(said("user", words(rng, rng.randint(1, 60))))
        body = {"messages": messages, "max_tokens": rng.randint(1, 70), "n": rng.choice([1, 1, 3])}
        body |= {"temperature": rng.choice([0, 1]), "seed": seed, "logit_bias": LETTERS}
        body["chat_template_kwargs"] = {"enable_thinking": False}
        choices = post(server, "/v1/chat/completions", body)["choices"]
        answers.append([choice["message"]["content"] for choice in choices])
        assert all(answers[-1])
        messages.append(said("assistant", answers[-1][0]))
    return answers


def crowd(server):
    """Choices that outgrow the cache, however they are spread over two workers."""
    body = {"prompt": "a", "n": 12, "max_tokens": 130, "seed": 0, "logit_bias": LETTERS}
    return [choice["text"] for choice in post(server, "/v1/completions", body)["choices"]]


@pytest.mark.parametrize("seed", [0])
def test_drafts_hits_preemption_tiers_and_kills_change_no_answer(folder, plain, tmp_path, seed):
    rng = random.Random(seed)
    flags = [
        *("--dp-size", 2, "--max-total-tokens", rng.choice([640, 768]), "--context-length", 600),
        *("--chunked-prefill-size", rng.choice([23, 64, 512]), "--max-request-crashes", 9),
        *("--hicache-storage-dir", tmp_path / "pages", "--hicache-storage-timeout", 60),
        *("--hicache-ratio", rng.choice([2, 6]), "--speculative-num-steps", rng.randint(2, 7)),
        *("--speculative-algorithm", drafts := ("NGRAM", "STANDALONE")[seed % 2]),
    ]
    if drafts == "STANDALONE":
        flags += "--speculative-draft-model-path", blurred_copy(folder, tmp_path / "draft")
    seeds, seen = rng.sample(range(1000), 14), set()
    wanted = {"preemptions", "accepted_drafts", "host_hit_pages", "storage_hit_pages"}
    with ExitStack() as stack:
        stack.callback((server := Server(folder, *COMMON, *flags).launch()).close)
        threads = stack.enter_context(ThreadPoolExecutor(10))
        expected = list(threads.map(converse, [plain] * len(seeds), seeds))
        stack.enter_context(server)
        for kills in (True, False):  # then its replacement begins from the folder
            wait_until(lambda: ready(server) == 2, "both workers", 240)
            answers = [threads.submit(converse, server, each) for each in seeds]
            if kills:
                workers = server.pids("worker")
                wait(answers, return_when=FIRST_COMPLETED)
                os.kill(workers[busiest(server)], signal.SIGKILL)
                wait_until(lambda: ready(server) < 2, "the death to be seen")
            assert [answer.result() for answer in answers] == expected
            if not kills:
                assert crowd(server) == crowd(plain)
            wait_until(lambda: not total(server, "worker_kv_used_ratio"), "all pages to be let go")
            seen |= {name for name in wanted if total(server, f"worker_{name}")}
        assert seen == wanted
        assert total(server, "failovers") and total(server, "cached_tokens")
        assert not total(server, "worker_storage_read_errors")
        assert "Crashed" not in server.log()


def busiest(server):
    running = {k: v for k, v in scrape(server.url).items() if "worker_running_requests" in k}
    return int(":worker-1" in max(running, key=running.get))


def test_a_snapshot_travels_from_prefill_to_decode_on_two_ranks(folder, plain):
    flags = ("--prefill-workers", 1, "--decode-workers", 1, "--tp-size", 2)
    with Server(folder, *COMMON, *flags, "--disaggregation-min-tokens", 32) as server:
        wait_until(lambda: ready(server) == 2, "both workers")
        prompts = 0
        for length in (200, 201, 208):
            messages = [said("system", words(random.Random(0), length)), said("user", "x" * 40)]
            body = {"messages": messages, "max_tokens": 9, "temperature": 0, "logit_bias": LETTERS}
            ours, theirs = (post(each, "/v1/chat/completions", body) for each in (server, plain))
            assert ours["choices"] == theirs["choices"]
            prompts += ours["usage"]["prompt_tokens"]
        wait_until(lambda: total(server, "worker_output_tokens") == 3 * 9, "the counters")
        counts = scrape(server.url)
        [decoded] = (v for k, v in counts.items() if "worker_computed" in k and "worker-1" in k)
        assert decoded == 3 * 8
        assert total(server, "worker_transferred_pages") > prompts // 3 // PAGE_SIZE

        with ThreadPoolExecutor(4) as threads:
            ours, theirs = (threads.map(converse, [each] * 4, range(4)) for each in (server, plain))
            assert list(ours) == list(theirs)
        wait_until(lambda: not total(server, "worker_kv_used_ratio"), "all pages to be let go")
        assert not total(server, "worker_failed")
