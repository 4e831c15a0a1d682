"""Real processes give an answer's every bit again: under load, and past a worker's death."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.server import Server, wait_until

FLAGS = "--device", "cpu", "--dp-size", 2, "--tokenizer-worker-num", 1
DRAFTS = "--speculative-algorithm", "NGRAM", "--chunked-prefill-size", 24


def ask(server, seed, begun):
    chunks = server.client.completions.create(
        model="default",
        prompt="One, two, three, four. " * (3 + seed),
        max_tokens=60,
        seed=seed,
        top_p=0.9,
        logprobs=2,
        stream=True,
        extra_body={"ignore_eos": True},
    )
    scores = []
    for chunk in chunks:
        begun.set()
        if own := chunk.choices[0].logprobs:
            scores += zip(own.tokens, own.token_logprobs, own.top_logprobs, strict=True)
    assert len(scores) == 60
    return scores


def test_a_killed_worker_changes_no_bit(tmp_path):
    model = tiny_checkpoint(tmp_path, "qwen3_5_moe", tokenizer="granite", abridged=True)
    with Server(model, *FLAGS, *DRAFTS, "--enable-deterministic-inference") as server:

        def states():
            workers = httpx.get(f"{server.url}/admin/workers", timeout=60).json()["workers"]
            return [worker["state"] for worker in workers]

        wait_until(lambda: states() == ["ready"] * 2, timeout=200)
        begun, victim = [threading.Event() for _ in range(4)], server.pids("worker")[0]
        with ThreadPoolExecutor(len(begun)) as threads:
            futures = [threads.submit(ask, server, *each) for each in enumerate(begun)]
            assert all(each.wait(200) for each in begun)
            os.kill(victim, signal.SIGKILL)
            disturbed = [future.result() for future in futures]
        metrics = httpx.get(f"{server.url}/metrics", timeout=60).text
        assert float(re.search(r"^\S*failovers_total (\S+)", metrics, re.M)[1]) > 0
        assert [ask(server, *each) for each in enumerate(begun)] == disturbed
