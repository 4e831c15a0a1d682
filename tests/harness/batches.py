"""Batches through OpenAI's client."""

import json

from openai.types import Batch

from tests.harness.server import wait_until

ENDED = ("completed", "failed", "expired", "cancelled")


def line(name, url="/v1/completions", **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def jsonl(lines):
    return "".join(json.dumps(one) + "\n" for one in lines).encode()


def start(client, lines, endpoint="/v1/completions", window="24h", **fields):
    content = lines if isinstance(lines, bytes) else jsonl(lines)
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window=window, **fields
    )


def ended(client, name):
    """The batch, its output and its errors."""
    wait_until(lambda: client.batches.retrieve(name).status in ENDED, "the batch to end", 120)
    batch = Batch.model_validate(client.batches.retrieve(name).to_dict())
    files = batch.output_file_id, batch.error_file_id
    contents = [client.files.content(file).content if file else b"" for file in files]
    return batch, *([json.loads(one) for one in content.splitlines()] for content in contents)


def growing(count):
    """Lines that end one after the other."""
    return [
        line(f"r{k}", prompt="Go", max_tokens=1 + 25 * k, ignore_eos=True) for k in range(count)
    ]


def check_growing(client, name, lines):
    batch, results, errors = ended(client, name)
    assert (batch.status, batch.request_counts.completed, errors) == ("completed", len(lines), [])
    asked = [(one["custom_id"], one["body"]["max_tokens"]) for one in lines]
    usages = [one["response"]["body"]["usage"] for one in results]
    got = [
        (one["custom_id"], u["completion_tokens"]) for one, u in zip(results, usages, strict=True)
    ]
    assert got == asked
    assert batch.usage.output_tokens == sum(tokens for _, tokens in asked)
    return results
