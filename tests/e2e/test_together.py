"""Speculation, adapters, KV offload and disaggregation together give a plain server's answers."""

import json
import os
import signal
from contextlib import ExitStack

import httpx
import jsonschema

from tests.harness.adapters import WIDE, Tuned
from tests.harness.drafting import blurred_copy
from tests.harness.engine import Answer
from tests.harness.engine_cases import Reference
from tests.harness.probes import scrape
from tests.harness.server import Server, wait_until

SCHEMA = {"type": "array", "items": {"enum": ["up", "down"]}, "minItems": 50, "maxItems": 50}
JSON = {"type": "json_schema", "json_schema": {"name": "moves", "schema": SCHEMA}}
SAMPLED = {"temperature": 1, "seed": 5, "n": 3, "logprobs": 1, "frequency_penalty": 0.5}


def question(topic, **options):
    prompt = f"{topic}: " + " ".join(map(str, range(150)))
    return {"model": "default", "prompt": prompt, "temperature": 0, "max_tokens": 24} | options


def post(url, body):
    return httpx.post(url, json=body, timeout=200).raise_for_status().json()


def ask(url, body):
    """Each choice's text, end and logprobs' tokens, and the usage."""
    reply = post(f"{url}/v1/completions", body)
    choices = [
        (each["text"], each["finish_reason"], (each["logprobs"] or {}).get("tokens"))
        for each in reply["choices"]
    ]
    return choices, reply["usage"]["completion_tokens"]


def events(stack, url, body):
    reply = stack.enter_context(
        httpx.stream("POST", url, json=body | {"stream": True}, timeout=200)
    )
    return (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))


def total(server, name):
    return sum(value for key, value in scrape(server.url).items() if key.startswith(name))


def states(url):
    workers = httpx.get(f"{url}/admin/workers", timeout=60).json()["workers"]
    return [worker["state"] for worker in workers]


def test_answers_are_unchanged_also_by_a_killed_worker(tiny_model, tiny_server, tmp_path):
    base = Reference(tiny_model, 1e-3)
    tuned = Tuned(base, tmp_path / "tuned", WIDE)
    draft = blurred_copy(tiny_model, tmp_path / "draft", blur=0.03)
    flags = [
        *("--device", "cpu", "--tokenizer-worker-num", 2, "--max-total-tokens", 2048),
        *("--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", draft),
        *("--lora-paths", f"tuned={tuned.folder}"),
        *("--hicache-storage-dir", tmp_path / "pages", "--hicache-storage-timeout", 60),
        *("--prefill-workers", 1, "--decode-workers", 1),
    ]
    moves = question("Moves", response_format=JSON, max_tokens=900)
    plain, story = (
        post(f"{tiny_server.url}/v1/completions", body)["choices"][0]["text"]
        for body in (moves, question("Story"))
    )
    jsonschema.validate(json.loads(plain), SCHEMA)
    bodies = [question("Story", stop=story[-12:-8]), question("Dice", **SAMPLED)]
    prompt = base.prompt(300, "together")

    def native(adapter, tokens):
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        return {"input_ids": prompt, "lora_path": adapter, "sampling_params": sampling}

    with Server(tiny_model, *flags) as server:
        here, there = server.gateway_urls()
        wait_until(lambda: states(here) == states(there) == ["ready"] * 2, "both workers")
        for url, body in zip((here, there), bodies, strict=True):
            assert ask(url, body) == ask(tiny_server.url, body)

        def hits_after_a_flush():
            httpx.post(f"{here}/flush_cache", timeout=60).raise_for_status()
            for name, reference in ((None, base), ("tuned", tuned)):
                answer = post(f"{here}/generate", native(name, 16))
                reference.assert_greedy(prompt, Answer(answer["output_ids"]))
            return total(server, "worker_storage_hit_pages")

        wait_until(hits_after_a_flush, "pages from the folder")
        for name in ("transferred_pages", "accepted_drafts"):
            wait_until(lambda name=name: total(server, f"worker_{name}"), name)
        assert total(server, "worker_accepted_drafts") < total(server, "worker_drafted_tokens")
        assert total(server, "worker_failed") == 0

        with ExitStack() as stack:
            chunks = events(stack, f"{here}/v1/completions", moves)
            results = events(stack, f"{there}/generate", native("tuned", 300))
            text = "".join(next(chunks)["choices"][0]["text"] for _ in range(3))
            next(each for each in results if len(each["output_ids"]) > 2)  # from the decode worker
            os.kill(server.pids("worker")[1], signal.SIGKILL)
            assert text + "".join(chunk["choices"][0]["text"] for chunk in chunks) == plain
            *_, last = results
        assert len(last["output_ids"]) == 300
        tuned.assert_greedy(prompt, Answer(last["output_ids"]))
        wait_until(lambda: total(server, "failovers"), "a failover")
        assert "Crashed" not in server.log()
