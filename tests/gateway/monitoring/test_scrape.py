"""What a scrape reports, against the same observations in prometheus_client's own histogram."""

import random
import subprocess
import sys
import time

import pytest
from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness.server import ROOT
from trunkline.gateway.monitoring.scrape import Scrape
from trunkline.protocol.wire import Load, WorkerInfo
from trunkline.shared import buckets
from trunkline.shared.metrics import Demand, GatewayMetrics, Generated, WorkerSample
from trunkline.shared.settings import Settings
from trunkline.shared.settings.lora import LoraSettings
from trunkline.shared.settings.model import ModelSettings
from trunkline.shared.settings.server import ServerSettings

MODEL = 'org/"a model"\n'
# What each server's stock Grafana board and the Kubernetes inference gateway read, by type.
PEERS_READ = {
    "vllm": {
        "gauge": """num_requests_running num_requests_waiting kv_cache_usage_perc
            gpu_cache_usage_perc cache_config_info lora_requests_info""",
        "counter": "prompt_tokens generation_tokens request_success",
        "histogram": """e2e_request_latency_seconds time_to_first_token_seconds
            inter_token_latency_seconds time_per_output_token_seconds
            request_time_per_output_token_seconds request_queue_time_seconds
            request_prefill_time_seconds request_decode_time_seconds request_prompt_tokens
            request_generation_tokens request_max_num_generation_tokens""",
    },
    "sglang": {
        "gauge": """num_running_reqs num_queue_reqs gen_throughput cache_hit_rate token_usage
            cache_config_info page_size num_pages""",
        "counter": "prompt_tokens generation_tokens",
        "histogram": "e2e_request_latency_seconds time_to_first_token_seconds queue_time_seconds",
    },
}


def scrape(metrics, names="trunkline"):
    server, lora = ServerSettings(metrics_names=names), LoraSettings(enable_lora=True)
    return Scrape(metrics, Settings(ModelSettings(MODEL), server=server, lora=lora))


def worker(url, load, *, up=True, pages=1):
    return WorkerSample(url, f"name-{url}", up, load, WorkerInfo("", "", 9, 99, 16, pages, 4))


def samples(collector):
    """By name and the labels' values, but for those that every metric of a peer bears."""
    common = ("engine", "model_name")
    return {
        (
            sample.name,
            *(value for key, value in sample.labels.items() if key not in common),
        ): sample.value
        for family in collector.collect()
        for sample in family.samples
        if not sample.name.endswith("_created")
    }


@pytest.mark.parametrize(
    ("names", "name", "bounds"),
    [
        ("trunkline", "trunkline_time_to_first_token_seconds", buckets.SECONDS),
        ("vllm", "vllm:time_to_first_token_seconds", buckets.VLLM_FIRST_TOKEN),
        ("sglang", "sglang:time_to_first_token_seconds", buckets.SGLANG_FIRST_TOKEN),
    ],
)
def test_histograms_sum_over_gateways_like_the_reference(tmp_path, names, name, bounds):
    gateways = [GatewayMetrics(str(tmp_path)) for _ in range(3)]
    reference = Histogram(name, "", buckets=bounds, registry=CollectorRegistry())
    chance = random.Random(0)
    for seconds in [*bounds, 0, 1e6, *(chance.lognormvariate(-2, 3) for _ in range(500))]:
        chance.choice(gateways).first_token(seconds, 1, 1)
        reference.observe(seconds)
    found, expected = samples(scrape(gateways[0], names)), samples(reference)
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    assert found["trunkline_gateways",] == 3


@pytest.mark.parametrize("names", PEERS_READ)
def test_a_peers_names_have_its_types_and_the_models_name(names):
    text = generate_latest(scrape(GatewayMetrics(), names)).decode()
    families = {family.name: family for family in text_string_to_metric_families(text)}
    for kind, listed in PEERS_READ[names].items():
        for family in (families[f"{names}:{name}"] for name in listed.split()):
            assert family.type == kind
            assert {sample.labels["model_name"] for sample in family.samples} == {MODEL}
    assert "trunkline_generations" in families
    assert names + ":" not in generate_latest(scrape(GatewayMetrics())).decode()
    # A bound that gateways do not count by would get its neighbour's count.
    samples_ = [one for family in families.values() for one in family.samples]
    bounds = {float(one.labels["le"]) for one in samples_ if "le" in one.labels}
    assert bounds <= {*buckets.ALL_SECONDS, *buckets.ALL_TOKENS, float("inf")}


def test_the_inference_gateway_sees_one_engine_with_every_gateways_requests(tmp_path):
    other = "from trunkline.shared.metrics import *;"
    other += f"metrics = GatewayMetrics('{tmp_path}', 1);"
    other += "metrics.demand = lambda: Demand(2, 5, 1, ('b',), ('c',));"
    other += "metrics.beat('ready'); print(flush=True); input()"
    metrics = GatewayMetrics(str(tmp_path))
    metrics.demand = lambda: Demand(1, 1, 0, ("a", "b"))
    metrics.workers = lambda: [
        worker("x", Load(used_pages=10), pages=20),
        worker("y", Load(used_pages=5), pages=40),
        worker("lost", Load(), up=False, pages=40),
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", other], cwd=ROOT, **pipes) as gateway:
        gateway.stdout.readline()
        found = samples(scrape(metrics, "vllm"))
        gateway.kill()
    assert (found["vllm:num_requests_running",], found["vllm:num_requests_waiting",]) == (3, 6)
    assert found["vllm:kv_cache_usage_perc",] == 0.25
    assert found["vllm:cache_config_info", "16", "60"] == 1
    assert found["vllm:lora_requests_info", "8", "a,b", "c"] > 1e9

    found = samples(scrape(metrics, "vllm"))  # its requests died with it
    assert (found["trunkline_running_requests",], found["trunkline_queued_requests",]) == (1, 1)
    assert ("vllm:lora_requests_info", "8", "a,b", "") in found


def test_sglangs_rates_are_of_the_last_ten_seconds(monkeypatch):
    now = 0.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    metrics = GatewayMetrics()
    for beat in range(1, 61):
        now = beat / 2
        metrics.streamed(50 if beat > 30 else 1, 0.01)
        metrics.generated(Generated("a", "stop", 8, 6 if beat > 30 else 0, 1, 1.0, 1.0))
        metrics.beat("ready")
    found = samples(scrape(metrics, "sglang"))
    assert (found["sglang:gen_throughput",], found["sglang:cache_hit_rate",]) == (100, 0.75)


def test_every_figure_that_a_worker_reports_is_a_metric():
    reported = {name: 101 + at for at, name in enumerate(Load.__struct_fields__)}
    metrics = GatewayMetrics()
    metrics.workers = lambda: [worker("w", Load(**reported))]
    found = samples(scrape(metrics))
    assert not [name for name, value in reported.items() if value not in found.values()]
    accepted = found["trunkline_worker_accepted_drafts_total", "w", "name-w"]
    assert accepted == reported["accepted_drafts"]


def test_a_worker_out_of_reach_has_no_counts_rather_than_zeros():
    metrics = GatewayMetrics()
    metrics.workers = lambda: [worker("new", Load()), worker("lost", Load(), up=False)]
    found = samples(scrape(metrics))
    assert found["trunkline_worker_up", "lost", "name-lost"] == 0
    assert found["trunkline_worker_output_tokens_total", "new", "name-new"] == 0
    assert ("trunkline_worker_output_tokens_total", "lost", "name-lost") not in found


def test_a_generations_times_and_lengths():
    metrics = GatewayMetrics()
    metrics.generated(Generated("a", "stop", 10, 4, 22, 3.0, 1.0, 0.25, [(10, 9), (10, 13)]))
    metrics.generated(Generated("b", "length", 5, 0, 1, 1.0, 1.0, None, [(5, 1)]))
    metrics.generated(Generated("c", "abort", 5, 0, 0, 1.0, None, None, [(5, 0)]))
    found = samples(scrape(metrics, "vllm"))
    expected = {
        "trunkline_inter_token_seconds": (1, 0.2),  # the mean gap of a choice
        "trunkline_queue_seconds": (1, 0.25),
        "trunkline_prefill_seconds": (1, 0.75),
        "trunkline_decode_seconds": (2, 2),
        "trunkline_prompt_length_tokens": (4, 30),
        "trunkline_output_length_tokens": (4, 23),
        "vllm:request_max_num_generation_tokens": (3, 14),
    }
    for name, count_and_sum in expected.items():
        assert (found[f"{name}_count",], found[f"{name}_sum",]) == pytest.approx(count_and_sum)
    assert found["trunkline_generations_total", "abort"] == 1
    totals = [found[f"trunkline_{kind}_tokens_total",] for kind in ("prompt", "cached", "output")]
    assert totals == [20, 4, 23]
