"""A key's limits hold across the gateways of a machine, and a dead gateway's requests are void."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import openai
import pytest

from tests.harness.server import Server, is_running, wait_until


def chat(client, **fields):
    messages = [{"role": "user", "content": "Hi"}]
    return client.chat.completions.create(model="default", messages=messages, **fields)


def test_limits_hold_across_gateways(tiny_model):
    flags = ["--device", "cpu", "--tokenizer-worker-num", 2, "--api-key", "a", "b"]
    flags += ["--key-max-concurrency", 2, "--key-requests-per-minute", 4]
    with Server(tiny_model, *flags) as server:
        first, second = server.gateway_urls()
        a0, a1, b0, b1 = (server.openai(url, key) for key in "ab" for url in (first, second))
        for client in (b0, b1, b0, b1):
            chat(client, max_tokens=1)
        with pytest.raises(openai.RateLimitError, match="4 requests a minute") as error:
            for _ in range(4):  # a slow machine may have earned another meanwhile
                chat(b0, max_tokens=1)
        assert 0 < int(error.value.response.headers["retry-after"]) <= 15

        os.kill(worker := server.pids("worker")[0], signal.SIGSTOP)  # so that neither can end
        with ThreadPoolExecutor(2) as threads:
            held = [threads.submit(chat, a0, max_tokens=1) for _ in range(2)]
            scrape = partial(httpx.get, f"{first}/metrics", headers={"x-api-key": "a"})
            wait_until(lambda: "trunkline_queued_requests 2.0" in scrape().text)
            with pytest.raises(openai.RateLimitError, match="2 requests at a time"):
                chat(a1, max_tokens=1)
            os.kill(gateway := server.pids("gateway")[0], signal.SIGKILL)
            assert all(isinstance(one.exception(), openai.APIConnectionError) for one in held)
        wait_until(lambda: not is_running(gateway))
        os.kill(worker, signal.SIGCONT)
        assert chat(a1, max_tokens=1).usage.completion_tokens == 1
