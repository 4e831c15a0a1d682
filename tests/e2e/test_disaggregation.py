"""Prefill and decode workers give a whole worker's answers, also when one dies in a transfer."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import jsonschema
import pytest

from tests.harness.probes import scrape
from tests.harness.server import Server, free_port, wait_until
from tests.harness.tap import Tap
from trunkline.shared.transport.keys import make_key_pair

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 8}, "large": {"type": "boolean"}},
    "required": ["city", "large"],
    "additionalProperties": False,
}
JSON = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA, "strict": True}}
OPTIONS = [
    {"response_format": JSON, "max_tokens": 100},
    {},
    {"max_tokens": 1},
    {"logprobs": 2, "echo": True},
    {"temperature": 1, "seed": 5, "n": 3, "min_tokens": 6, "frequency_penalty": 1},
]


def ask(server, topic, options=None):
    """The choices and usage for a long prompt that begins with `topic`."""
    prompt = f"{topic}: " + " ".join(map(str, range(150)))
    body = {"model": "default", "prompt": prompt, "temperature": 0, "max_tokens": 12}
    reply = httpx.post(f"{server.url}/v1/completions", json=body | (options or {}), timeout=120)
    reply = reply.raise_for_status().json()
    scores = [(c.pop("logprobs", None) or {}).get("token_logprobs", []) for c in reply["choices"]]
    return reply["choices"], reply["usage"], [score or 0 for row in scores for score in row]


def assert_same(answer, expected):
    assert answer[0] == expected[0]
    assert answer[1]["total_tokens"] == expected[1]["total_tokens"]
    assert answer[2] == pytest.approx(expected[2], abs=1e-3)


def total(server, name):
    return sum(v for key, v in scrape(server.url).items() if key.startswith(f"worker_{name}"))


def roles(url):
    workers = httpx.get(f"{url}/admin/workers", timeout=60).json()["workers"]
    return [worker["info"]["role"] for worker in workers if worker["state"] == "ready"]


def test_serve_transfers_kv_between_workers_of_two_ranks(tiny_model, tiny_server):
    flags = ("--prefill-workers", 1, "--decode-workers", 1, "--tokenizer-worker-num", 2)
    with Server(tiny_model, "--device", "cpu", "--tp-size", 2, *flags) as server:
        for url in server.gateway_urls():
            wait_until(lambda url=url: roles(url) == ["prefill", "decode"], "both workers")
        with ThreadPoolExecutor(len(OPTIONS)) as threads:
            answers = list(threads.map(ask, [server] * 5, "abcde", OPTIONS))
        for answer, topic, options in zip(answers, "abcde", OPTIONS, strict=True):
            assert_same(answer, ask(tiny_server, topic, options))
        jsonschema.validate(json.loads(answers[0][0][0]["text"]), SCHEMA)
        usage = answers[1][1]
        assert not usage["prompt_tokens_details"]["cached_tokens"]
        pages = usage["prompt_tokens"] // 16
        wait_until(lambda: total(server, "transferred_pages") == 4 * pages, "each page once")

        again = ask(server, "b")
        assert_same(again, answers[1])
        assert again[1]["prompt_tokens_details"]["cached_tokens"] >= 16 * (pages - 1)
        assert (total(server, "transferred_pages"), total(server, "failed")) == (4 * pages, 0)


def test_killing_either_side_of_a_transfer_loses_no_request_and_no_page(tiny_model, tiny_server):
    """The gateway finds the prefill worker on another address, where a tap relays both ports."""
    workers, gateways, pages_port = make_key_pair(), make_key_pair(), free_port()
    common = ("--device", "cpu", "--disaggregation-timeout", 5)
    keys = {
        "TRUNKLINE_WORKER_SECRET_KEY": workers.secret,
        "TRUNKLINE_GATEWAY_PUBLIC_KEYS": gateways.public,
        "TRUNKLINE_GATEWAY_SECRET_KEY": gateways.secret,
        "TRUNKLINE_WORKER_PUBLIC_KEY": workers.public,
    }
    with ExitStack() as stack:

        def start(command, *flags):
            server = Server(tiny_model, *common, *flags, command=command, env=keys).launch()
            stack.callback(server.close)
            return server

        def relay(port):
            return stack.enter_context(Tap(("127.0.0.1", port), ("127.0.0.2", port)))

        port = ("--disaggregation-bootstrap-port", pages_port)
        prefill = start("worker", "--disaggregation-mode", "prefill", *port)
        decode = stack.enter_context(start("worker", "--disaggregation-mode", "decode"))
        mesh = relay(int(stack.enter_context(prefill).url.rpartition(":")[2]))
        tap = relay(pages_port)
        urls = ("--worker-urls", mesh.url, decode.url)
        gateway = stack.enter_context(start("gateway", *urls, "--tokenizer-worker-num", 1))
        asking = stack.enter_context(ThreadPoolExecutor(1))

        for topic, victim in (("f", prefill), ("g", decode)):
            wait_until(lambda: total(gateway, "up") == 2, "both workers", 240)
            assert_same(ask(gateway, f"{topic} first"), ask(tiny_server, f"{topic} first"))
            tap.budget = 20_000
            answer = asking.submit(ask, gateway, topic)
            wait_until(lambda: tap.stalled, "the transfer to be under way")
            os.kill(victim.pids("worker")[0], signal.SIGKILL)
            assert_same(answer.result(), ask(tiny_server, topic))
            tap.release()
            if victim is prefill:
                assert total(gateway, "failed_transfers") == 1
                assert total(gateway, "failed_handshakes") == 0
                assert "the connection was refused or closed" in decode.log()
            wait_until(lambda: not total(gateway, "kv_used_ratio"), "all pages to be let go")
        assert "has not returned" in prefill.log()
        assert "Crashed" not in prefill.log() + decode.log()
