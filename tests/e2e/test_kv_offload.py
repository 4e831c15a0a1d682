"""Real workers of two ranks share a folder of pages, and get them back after they die."""

import json
import os
import re
import signal

import httpx

from tests.harness.server import Server, wait_until

SCHEMA = {
    "type": "object",
    "properties": {"large": {"type": "boolean"}},
    "required": ["large"],
    "additionalProperties": False,
}
JSON = {"type": "json_schema", "json_schema": {"name": "size", "schema": SCHEMA, "strict": True}}


def tiered(model, folder):
    flags = "--device", "cpu", "--tp-size", 2, "--tokenizer-worker-num", 1
    sizes = "--max-total-tokens", 512, "--hicache-ratio", 8, "--hicache-storage-timeout", 60
    return Server(model, *flags, *sizes, "--hicache-storage-dir", folder)


def send(server, topic, **options):
    messages = [{"role": "user", "content": f"{topic} is a word. " * 30}]
    options = {"temperature": 0, "max_tokens": 24} | options
    return server.client.chat.completions.create(model="default", messages=messages, **options)


def ask(server, topic, **options):
    """The answer, and how many of the prompt's reusable full pages were not hits."""
    reply = send(server, topic, **options)
    cached = reply.usage.prompt_tokens_details.cached_tokens
    return reply.choices[0].message.content, (reply.usage.prompt_tokens - 1) // 16 - cached // 16


def metric(server, name):
    text = httpx.get(f"{server.url}/metrics").text
    return sum(map(float, re.findall(rf"^trunkline_worker_{name}_total\S* (\S+)$", text, re.M)))


def test_hits_outlive_eviction_a_torn_share_and_a_kill(tiny_model, tiny_server, tmp_path):
    folder, topics = tmp_path, ["Sun", "Moon", "Star", "Sky"]
    expected = {topic: ask(tiny_server, topic)[0] for topic in topics}
    with tiered(tiny_model, folder) as server:
        text, pages = ask(server, "Sun", max_tokens=1)
        wait_until(lambda: len(list(folder.glob("*/*.page"))) >= 2 * pages, "both ranks' files")
        first = list(folder.glob("*/*.page"))
        assert [ask(server, topic)[0] for topic in topics] == [expected[each] for each in topics]
        assert [ask(server, topic) for topic in topics] == [(expected[each], 0) for each in topics]
        wait_until(lambda: metric(server, "host_hit_pages") >= pages, "hits in host memory")

        # Either rank's share of a page is useless without the other's.
        by_rank = {path.read_bytes()[12:44]: path for path in first}
        assert len(by_rank) == 2
        for errors, path in enumerate(by_rank.values(), 1):
            whole = path.read_bytes()
            path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
            httpx.post(f"{server.url}/flush_cache").raise_for_status()
            text, missed = ask(server, "Sun")
            assert (text, missed > 0) == (expected["Sun"], True)
            wait_until(path.exists, "the page to be written again")
            wait_until(lambda n=errors: metric(server, "storage_read_errors") == n, "the count")

        # A stream fails over to the worker's replacement, which finds its pages.
        long = {"max_tokens": 100, "extra_body": {"ignore_eos": True}}
        (worker,), chunks = server.pids("worker"), send(server, "Sky", stream=True, **long)
        os.kill(worker, signal.SIGKILL)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert text == ask(tiny_server, "Sky", **long)[0]
        assert server.pids("worker") != [worker]
        assert ask(server, "Sun") == (expected["Sun"], 0)
        text, missed = ask(server, "Moon", response_format=JSON, max_tokens=100)
        assert ([*json.loads(text)], missed) == (["large"], 0)

        known = set(folder.glob("*/*.page"))
        _, pages = ask(server, "Cloud", max_tokens=1)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    written = [path for path in folder.glob("*/*.page") if path not in known]
    assert len(written) >= 2 * pages > 0
