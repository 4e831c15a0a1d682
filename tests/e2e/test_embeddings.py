"""A published embedding model on two workers: the SDK, batches, the bench, and a worker's death."""

import json
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from tests.harness.server import Server, wait_until
from trunkline.bench.text import prose

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["Oslo is the capital of Norway.", "Größe, 東京 and 🙂", prose(random.Random(0), 60)]


@pytest.fixture(scope="module")
def server():
    with Server(MODEL, "--device", "cpu", "--dp-size", 2, "--tokenizer-worker-num", 1) as server:
        yield server


@pytest.fixture(scope="module")
def expected():
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    with torch.no_grad():
        means = [model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in TEXTS]
    return torch.nn.functional.normalize(torch.stack(means)).numpy()


def embed(server, texts):
    return [x.embedding for x in server.client.embeddings.create(model=MODEL, input=texts).data]


def workers(server):
    return httpx.get(f"{server.url}/dashboard/state").json()["workers"]


def test_the_sdk_gets_transformers_vectors_and_the_checkpoints_limit(server, expected):
    np.testing.assert_allclose(embed(server, TEXTS), expected, atol=1e-4)
    with pytest.raises(openai.BadRequestError, match=r"length is 256 tokens. `input\[1\]` has 302"):
        embed(server, ["a", "word " * 300])
    assert "/v1/embeddings -d" in server.log()


def test_a_batch_embeds_its_lines(server, expected):
    client, path = server.client, "/v1/embeddings"
    lines = [{"custom_id": text, "url": path, "body": {"input": text}} for text in TEXTS]
    file = client.files.create(file="\n".join(map(json.dumps, lines)).encode(), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint=path, completion_window="24h")
    output = wait_until(lambda: client.batches.retrieve(batch.id).output_file_id)
    results = map(json.loads, client.files.content(output).text.splitlines())
    found = {x["custom_id"]: x["response"]["body"]["data"][0]["embedding"] for x in results}
    np.testing.assert_allclose([found[text] for text in TEXTS], expected, atol=1e-4)


def test_the_commands_batch_and_bench_know_the_routes(server, tmp_path):
    def run(*arguments):
        subprocess.run([sys.executable, "-m", "trunkline", *arguments], cwd=tmp_path, check=True)

    line = {"custom_id": "a", "url": "/v2/rerank", "body": {"query": TEXTS[1], "documents": TEXTS}}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    run("batch", "-i", "in.jsonl", "-o", "out.jsonl", "--url", server.url)
    result = json.loads((tmp_path / "out.jsonl").read_text())
    assert result["response"]["body"]["results"][0]["index"] == 1

    run("bench", server.url, *["--concurrency", "1", "--seconds", "1.5", "--input-tokens", "2"])
    sweep = json.loads((tmp_path / "trunkline-bench.json").read_text())
    [point] = sweep["points"]
    assert sweep["settings"]["workload"] == "embed"
    assert point["texts_per_second"] == pytest.approx(32 * point["requests_per_second"], rel=0.02)


def test_a_request_spreads_over_workers_and_outlives_one(server, expected):
    order = random.Random(0).choices(range(len(TEXTS)), k=300)
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(embed, server, [TEXTS[at] for at in order])
        wait_until(lambda: all(one["load"].get("waiting") for one in workers(server)))
        os.kill(server.pids("worker")[0], signal.SIGKILL)
        np.testing.assert_allclose(answer.result(), expected[order], atol=1e-4)
    metrics = httpx.get(f"{server.url}/metrics").text.splitlines()
    assert any(float(x.split()[-1]) for x in metrics if x.startswith("trunkline_failovers"))
