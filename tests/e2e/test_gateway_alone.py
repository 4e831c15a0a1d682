"""A gateway that no worker has joined lets nothing wait for ever."""

import httpx
import pytest

from tests.harness.server import Server


@pytest.fixture(scope="module")
def alone(tiny_model):
    flags = ("--failover-timeout", 0.1, "--keep-alive-timeout", 2)
    with Server(tiny_model, *flags, command="gateway") as server:
        yield server


def test_a_body_that_never_ends_loses_its_connection(alone):
    with alone.connect("gateway-0") as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
        connection.settimeout(60)
        assert connection.recv(1) == b""


@pytest.mark.parametrize(
    ("method", "path"),
    [
        *(("POST", path) for path in ("/v1/completions", "/tokenize", "/detokenize")),
        *(("GET", path) for path in ("/v1/models", "/server_info", "/health", "/health_generate")),
    ],
)
def test_what_needs_a_worker_is_a_503(alone, method, path):
    body = {"prompt": "Hi", "tokens": [1]}
    reply = httpx.request(method, alone.url + path, json=body, timeout=25)
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "no_worker")
    assert reply.headers["retry-after"] == "1"


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v2/rerank", "/classify", "/encode"])
def test_a_model_that_generates_says_that_it_does_not_pool(alone, path):
    reply = httpx.post(alone.url + path, json={"input": "Hi"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "unsupported_task")
    assert "--is-embedding" in reply.text
