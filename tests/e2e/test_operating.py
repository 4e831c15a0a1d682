"""Keys, CORS, request ids, logs, metrics, traces, TLS and overload, on running servers."""

import functools
import json
import re
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import httpx
import openai
import psutil
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.harness.probes import bearer, completion, scrape, stream
from tests.harness.server import Server, free_port, wait_until
from trunkline.gateway.app import build_app
from trunkline.shared.launch import GatewayLaunch
from trunkline.shared.metrics import GatewayMetrics
from trunkline.shared.settings import Settings
from trunkline.shared.settings.model import ModelSettings
from trunkline.shared.settings.store import StoreSettings

ALICE, BOB, ADMIN = "key-of-alice", "key-of-bob", "key-of-admin"
PAGE = "https://app.example"
OPEN = {"/health", "/health_generate", "/ready", "/readiness", "/liveness", "/ping", "/dashboard"}
FOR_ADMINS = ("/admin/", "/flush_cache", "/reset_prefix_cache")
QUEUE = 6


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/v1/traces":
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.server.spans += [s for scope in resource.scope_spans for s in scope.spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        collector.spans = []
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield collector
        collector.shutdown()


@pytest.fixture(scope="module")
def server(tiny_model, collector):
    flags = (
        *("--api-key", ALICE, BOB, "--tokenizer-worker-num", 2, "--allowed-origins", PAGE),
        *("--log-format", "json", "--log-requests", "--log-level", "debug"),
        *("--otlp-traces-endpoint", f"127.0.0.1:{collector.server_port}"),
        *("--max-running-requests", 1, "--max-queued-requests", QUEUE, "--page-size", 1),
        *("--metrics-names", "vllm", "--root-path", "team/llm/", "--allow-credentials"),
        *("--enable-force-include-usage", "--return-tokens-as-token-ids", "--max-logprobs", 50),
    )
    env = {"TRUNKLINE_ADMIN_API_KEY": ADMIN, "OTEL_BSP_SCHEDULE_DELAY": "100"}
    with Server(tiny_model, *flags, env=env) as server:
        yield server


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, timeout=60) as client:
        yield client


def test_every_route_needs_its_key(http, tiny_model, tmp_path):
    settings = Settings(ModelSettings(str(tiny_model)), store=StoreSettings(data_dir=str(tmp_path)))
    app = build_app(GatewayLaunch(settings, str(tiny_model), 0, ()), GatewayMetrics())
    routes = [(method, route.path) for route in app.routes for method in route.methods - {"HEAD"}]
    assert {"/v1/chat/completions", "/v1/messages", "/admin/workers"} <= {
        path for _, path in routes
    }

    described = http.get("/openapi.json", headers=bearer(ALICE)).json()["paths"]
    for_trainers = {
        path for path, uses in described.items() for x in uses.values() if x["tags"] == ["Trainers"]
    }
    assert {"/update_weights_from_disk", "/sleep"} <= for_trainers

    for method, template in [*routes, ("GET", "/metrics")]:
        path = re.sub(r"\{.*?\}", "x", template)

        def status(headers, method=method, path=path):
            return http.request(method, path, headers=headers, content=b"{}").status_code

        if path in OPEN:
            assert status({}) == 200, path
            continue
        for wrong in ({}, bearer(ALICE[:-1]), {"x-api-key": "x"}, {"authorization": ALICE}):
            assert status(wrong) == 401, path
        assert status({}, path=f"{http.base_url}/{path}/") == 401, path
        assert status({}, path=f"/team/llm{path}") == 401, path
        if path.startswith(FOR_ADMINS) or path.endswith("_lora_adapter") or path in for_trainers:
            assert status(bearer(ALICE)) == 403, path
            assert status(bearer(ALICE), path=f"{http.base_url}/{path}/") == 403, path
            assert status(bearer(ALICE), path=f"/team/llm{path}") == 403, path
            assert status(bearer(ALICE), path=f"/team/llm/team/llm{path}") == 404, path
            if method == "GET" or path not in for_trainers:  # or the server would pause
                assert status(bearer(ADMIN)) not in (401, 403), path
        else:
            assert status(bearer(ALICE)) not in (401, 403), path
            assert status({"x-api-key": BOB}) not in (401, 403), path


def test_both_sdks_understand_a_wrong_key(server):
    with pytest.raises(openai.AuthenticationError) as refused:
        server.openai(api_key="wrong").models.list()
    assert refused.value.code == "invalid_api_key"
    assert refused.value.request_id.startswith("req_")
    with pytest.raises(anthropic.AuthenticationError) as refused:
        anthropic.Anthropic(base_url=server.url, api_key="wrong").messages.create(
            model="default", max_tokens=1, messages=[{"role": "user", "content": "Hi"}]
        )
    assert refused.value.body["error"]["type"] == "authentication_error"
    assert refused.value.request_id.startswith("req_")


def test_doubled_and_trailing_slashes_change_nothing(http):
    assert http.get(f"{http.base_url}//v1//models/", headers=bearer(ALICE)).json()["data"]


def test_routes_answer_under_the_root_path_too(server, http):
    assert server.openai(f"{server.url}/team/llm").models.list().data
    assert http.get("/team/llm/health").status_code == 200
    assert http.get("/team/llmx/health", headers=bearer(ALICE)).status_code == 404
    described = http.get("/openapi.json", headers=bearer(ALICE)).json()
    assert described["servers"] == [{"url": "/team/llm"}]


def test_the_operators_choices_of_usage_and_logprobs(server):
    common = {"model": "default", "max_tokens": 2, "extra_body": {"ignore_eos": True}}
    complete = functools.partial(server.client.completions.create, prompt="Hi", **common)
    messages = [{"role": "user", "content": "Hi"}]
    chat = functools.partial(server.client.chat.completions.create, messages=messages, **common)
    for create in (complete, chat):
        for options in (None, {"include_usage": False}):
            *_, last = create(stream=True, stream_options=options)
            assert (last.choices, last.usage.completion_tokens) == ([], 2)

    top = chat(logprobs=True, top_logprobs=50).choices[0].logprobs.content[0].top_logprobs
    assert len({re.fullmatch(r"token_id:(\d+)", one.token)[1] for one in top}) == 50
    assert complete(logprobs=1).choices[0].logprobs.tokens[0].startswith("token_id:")
    as_text = complete(logprobs=1, temperature=0, extra_body={"return_tokens_as_token_ids": False})
    assert not as_text.choices[0].logprobs.tokens[0].startswith("token_id:")
    with pytest.raises(openai.BadRequestError, match="`top_logprobs` must be from 0 to 50"):
        chat(logprobs=True, top_logprobs=51)
    with pytest.raises(openai.BadRequestError, match="`logprobs` must be from 0 to 50"):
        complete(logprobs=51)


def test_cors_admits_the_listed_origin_only(http):
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    allowed = http.options("/v1/completions", headers={"origin": PAGE, **asking})
    assert allowed.status_code == 200
    assert allowed.headers["access-control-allow-headers"] == "x-api-key"
    assert allowed.headers["access-control-allow-credentials"] == "true"
    other = http.options("/v1/completions", headers={"origin": "https://other.example", **asking})
    assert "access-control-allow-origin" not in other.headers
    refused = http.get("/v1/models", headers={"origin": PAGE})  # a page can read why
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, PAGE)
    assert "x-request-id" in refused.headers["access-control-expose-headers"]


def test_a_usable_request_id_is_kept_and_any_other_replaced(http):
    def answered(given):
        return http.get("/health", headers={"x-request-id": given}).headers["x-request-id"]

    assert answered("trace:42") == "trace:42"
    made = {answered(given) for given in (b"", b"x" * 129, b"two words", b"caf\xe9")}
    assert len(made) == 4
    assert all(re.fullmatch("req_[0-9a-f]{24}", one) for one in made)


def test_logs_are_json_and_hold_no_prompt_and_no_key(server, http):
    bodies = {
        "answered": completion(2, prompt=[5, 6, 7]),
        "refused": completion(2, prompt="my diary", temperature=-1),
        "quoted": completion(2, model="it's mistyped"),
        "cut": completion(6000, prompt="my diary", stream=True, timeout=0.5),
    }
    for name, body in bodies.items():
        http.post("/v1/completions", json=body, headers=bearer(ALICE) | {"x-request-id": name})
    wait_until(lambda: all(f'"{name}"' in server.log() for name in bodies))
    entries = [json.loads(line) for line in server.log().splitlines()]
    logged = {one.get("request_id"): one for one in entries}
    expected = {"path": "/v1/completions", "status": 200, "model": "default", "outcome": "length"}
    assert (
        logged["answered"].items() >= (expected | {"prompt_tokens": 3, "output_tokens": 2}).items()
    )
    assert logged["refused"]["status"] == 400
    assert "`temperature`" in logged["refused"]["error"]
    assert logged["quoted"]["error"].startswith("The model '...' does not exist.")
    assert "deadline" in logged["cut"]["error"]
    assert sum("--page-size" in one["message"] for one in entries) == 1

    family = [psutil.Process(server.process.pid), *psutil.Process(server.process.pid).children()]
    visible = server.log() + str([one.cmdline() for one in family])
    visible += http.get("/server_info", headers=bearer(ALICE)).raise_for_status().text
    assert not re.search("key-of|my diary", visible)


def test_one_scrape_covers_both_gateways_and_the_worker(server):
    urls, prompt = server.gateway_urls(), list(range(100, 140))
    before = scrape(urls[0], ALICE)
    for url in urls:
        with stream(url, 7, ALICE, prompt=prompt) as finish:
            assert finish() == 7
    expected = {
        "generations_total:length": 2,
        "prompt_tokens_total": 80,
        "cached_tokens_total": 32,
        "output_tokens_total": 14,
        "time_to_first_token_seconds_count": 2,
        "inter_token_seconds_count": 2,
        "prefill_seconds_count": 2,
        "vllm:generation_tokens_total": 14,
        "vllm:inter_token_latency_seconds_count": 12,
        "vllm:request_success_total:length": 2,
        "vllm:request_prompt_tokens_bucket:50.0": 2,
    }
    for url in urls:
        after = scrape(url, ALICE)
        assert {name: after[name] - before[name] for name in expected} == expected
        phases = (after[f"{name}_seconds_sum"] for name in ("queue", "prefill", "decode"))
        assert 0 < after["prefill_seconds_sum"] < after["time_to_first_token_seconds_sum"]
        assert sum(phases) <= after["generation_seconds_sum"] + 1e-6
        assert after["gateways"] == 2
        assert [key for key in after if re.fullmatch("worker_up:ipc://.*:worker-0", key)]
        assert worker_metric(url, "up") == 1
        wait_until(lambda url=url: worker_metric(url, "kv_cached_ratio") > 0)


def worker_metric(url, name):
    (value,) = (v for key, v in scrape(url, ALICE).items() if key.startswith(f"worker_{name}:"))
    return value


def running_and_queued(url, key=ALICE):
    found = scrape(url, key)
    return found["running_requests"], found["queued_requests"]


def test_with_no_worker_requests_count_as_queued_and_probes_as_nothing(tiny_model):
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    flags = ("--public-metrics", "--worker-urls", endpoint, "--log-requests")
    flags += ("--tokenizer-worker-num", 2)
    worker = Server(tiny_model, "--port", endpoint.rpartition(":")[2], command="worker")
    with (
        Server(tiny_model, *flags, command="gateway", env={"VLLM_API_KEY": ALICE}) as server,
        httpx.Client(base_url=server.url, headers=bearer(ALICE), timeout=120) as http,
        ThreadPoolExecutor() as clients,
    ):

        def queue(requests):
            send = functools.partial(http.post, "/v1/completions", json=completion(2))
            replies = [clients.submit(send) for _ in range(requests)]
            wait_until(lambda: running_and_queued(server.url, None) == (0, requests))
            wait_until(lambda: http.get("/load").json() == {"server_load": requests})
            return replies

        assert {http.get(path).status_code for path in ("/health", "/health_generate")} == {503}
        replies = queue(3)  # before any worker has said what it serves
        with worker:
            assert [reply.result().status_code for reply in replies] == [200] * 3
            wait_until(lambda: http.get("/health_generate").status_code == 200)
        wait_until(
            lambda: all(httpx.get(f"{url}/health").is_error for url in server.gateway_urls())
        )
        queue(2)
        found = scrape(server.url)
        assert {key: found[key] for key in found if key.startswith("http_requests_total")} == {
            "http_requests_total:200": 3
        }
        assert found["generations_total:length"] == 3
        assert "path=/v1/completions" in server.log()
        assert not re.search("path=/(health|metrics|load)", server.log())
        assert httpx.get(f"{server.url}/load").status_code == 401
        server.close()


def test_spans_reach_the_collector_within_the_callers_trace(http, collector):
    trace, parent = "ab" * 16, "cd" * 8
    headers = bearer(ALICE) | {"traceparent": f"00-{trace}-{parent}-01"}
    http.post("/v1/completions", json=completion(4, prompt="my diary"), headers=headers)

    def ours():
        spans = {span.name: span for span in collector.spans if span.trace_id.hex() == trace}
        return len(spans) == 2 and spans

    spans = wait_until(ours, "two spans")
    request, generation = spans["POST /v1/completions"], spans["generate"]
    assert request.parent_span_id.hex() == parent
    assert generation.parent_span_id == request.span_id
    numbers = {a.key: a.value.int_value for a in (*request.attributes, *generation.attributes)}
    assert (numbers["http.response.status_code"], numbers["gen_ai.usage.output_tokens"]) == (200, 4)
    assert [event.name for event in generation.events] == ["first token"]
    assert not re.search("key-of|my diary", str(collector.spans))


def test_a_flood_gets_429s_and_does_not_starve_another_key(server, http):
    with ExitStack() as running, ExitStack() as flood:
        running.enter_context(stream(server.url, 6000, ALICE))
        wait_until(lambda: worker_metric(server.url, "running_requests") == 1)
        for place in range(QUEUE):  # the keys take turns, so the first may go before Bob's
            flood.enter_context(stream(server.url, 6000 if place else 2, ALICE))
        wait_until(lambda: running_and_queued(server.url) == (1, QUEUE))
        refused = http.post("/v1/completions", json=completion(1), headers=bearer(ALICE))
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert refused.json()["error"]["type"] == "rate_limit_error"

        with stream(server.url, 2, BOB) as finish:
            running.close()
            assert finish() == 2
        assert worker_metric(server.url, "queued_requests") >= QUEUE - 3  # it went before these
    wait_until(lambda: worker_metric(server.url, "kv_used_ratio") == 0, "the pages to return")


def test_a_lower_priority_value_goes_first(server):
    with ExitStack() as running, ExitStack() as earlier:
        running.enter_context(stream(server.url, 6000, ALICE))
        wait_until(lambda: worker_metric(server.url, "running_requests") == 1)
        for _ in range(2):
            earlier.enter_context(stream(server.url, 6000, ALICE))
        with stream(server.url, 2, ALICE, priority=-1) as finish:
            running.close()
            assert finish() == 2
        # Which another gateway hears only with the next heartbeat.
        wait_until(lambda: worker_metric(server.url, "queued_requests"), "an earlier one to wait")
    wait_until(lambda: worker_metric(server.url, "kv_used_ratio") == 0, "the pages to return")


def exchange(server, *pieces):
    """Send raw bytes, and read until the server closes."""
    with server.connect("gateway-0") as connection:
        for piece in pieces:
            connection.sendall(piece)
        return connection.makefile("rb").read()


def test_an_offer_to_upgrade_does_not_lose_the_body(server):
    body = json.dumps(completion(2)).encode()
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nx-api-key: {ALICE}\r\n"
        "Connection: Upgrade, HTTP2-Settings, close\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
        f"Content-Length: {len(body)}\r\n\r\n"
    ).encode()
    for pieces in ([head + body], [head, body]):
        answer = exchange(server, *pieces).partition(b"\r\n\r\n")[2]
        assert json.loads(answer)["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"GET /health HTTP/1.1\r\ncookie: ".ljust(64 * 1024 + 1, b"x"), b"exceed 65536 bytes"),
        (b"\x16\x03\x01 a TLS greeting", b"not a valid HTTP"),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", b"not a proxy"),
    ],
    ids=["long", "tls", "connect"],
)
def test_a_bad_head_gets_a_400(server, sent, cause):
    answer = exchange(server, sent)
    assert answer.startswith(b"HTTP/1.1 400")
    assert cause in answer


def test_tls_with_client_certificates_and_idle_connections(tiny_model, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -passout pass:word"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*make.split(), *subject, "-keyout", key, "-out", certificate], check=True)
    flags = ("--ssl-certfile", certificate, "--ssl-keyfile", key, "--ssl-keyfile-password", "word")
    flags += ("--ssl-ca-certs", certificate, "--keep-alive-timeout", 2)
    with Server(tiny_model, *flags, command="gateway") as server:
        assert server.url.startswith("https://")
        context = ssl.create_default_context(cafile=certificate)
        for url in (server.url, server.url.replace("https", "http")):
            with pytest.raises(httpx.TransportError):
                httpx.get(f"{url}/metrics", verify=context)
        context.load_cert_chain(certificate, key, "word")
        assert httpx.get(f"{server.url}/metrics", verify=context, timeout=60).status_code == 200
        with context.wrap_socket(server.connect("gateway-0"), server_hostname="127.0.0.1") as idle:
            idle.settimeout(60)
            assert idle.recv(1) == b""
