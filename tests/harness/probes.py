"""Small requests that tests of operation share."""

import json
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


def completion(tokens, **fields):
    """The body of a request for exactly this many tokens."""
    return {"model": "default", "prompt": "Hi", "max_tokens": tokens, "ignore_eos": True} | fields


def scrape(url, key=None):
    """`/metrics` as a dictionary from a name, or a name and a label's value, to its value."""
    text = httpx.get(f"{url}/metrics", headers=bearer(key), timeout=60).raise_for_status().text

    def labels(sample):
        return (
            value for key, value in sample.labels.items() if key not in ("engine", "model_name")
        )

    return {
        ":".join([sample.name.removeprefix("trunkline_"), *labels(sample)]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


@contextmanager
def stream(url, tokens, key=None, **fields):
    """Enters once a worker has the request. Yields a function that reads on and counts tokens."""
    body = completion(tokens, stream=True, stream_options={"include_usage": True}, **fields)
    with httpx.stream(
        "POST", f"{url}/v1/completions", json=body, headers=bearer(key), timeout=120
    ) as response:
        assert response.status_code == 200, response.read()

        def finish():
            *_, last, done = filter(None, response.iter_lines())
            assert done == "data: [DONE]"
            return json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"]

        yield finish
