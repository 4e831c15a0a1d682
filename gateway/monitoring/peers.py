"""Our figures under vLLM's and SGLang's names, for their boards, scalers and routers.

A host poses as one engine. It reports its own requests only, so a sum over hosts counts each once.
"""

import time
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from trunkline.gateway.monitoring.snapshot import Snapshot
from trunkline.shared import buckets
from trunkline.shared import metrics as layout
from trunkline.shared.adapters import base_names
from trunkline.shared.metrics import GatewayMetrics, Histogram
from trunkline.shared.pages import PAGE_SIZE
from trunkline.shared.settings import Settings

_HELP = "See Trunkline's docs/monitoring.md."


class _Families:
    """Makes metrics with one prefix and the labels that all of them bear."""

    def __init__(self, now: Snapshot, prefix: str, labels: Mapping[str, str]) -> None:
        self._now = now
        self._prefix = prefix
        self._labels = dict(labels)

    def gauge(self, name: str, value: float, **labels: object) -> Metric:
        family = GaugeMetricFamily(self._prefix + name, _HELP, labels=[*self._labels, *labels])
        family.add_metric([*self._labels.values(), *map(str, labels.values())], value)
        return family

    def counter(self, name: str, value: float) -> Metric:
        family = CounterMetricFamily(self._prefix + name, _HELP, labels=list(self._labels))
        family.add_metric(list(self._labels.values()), value)
        return family

    def counters(self, name: str, label: str, counts: Mapping[str, float]) -> Metric:
        family = CounterMetricFamily(self._prefix + name, _HELP, labels=[*self._labels, label])
        for value, count in counts.items():
            family.add_metric([*self._labels.values(), value], count)
        return family

    def histogram(self, name: str, histogram: Histogram, bounds: Sequence[float]) -> Metric:
        return self._now.histogram(self._prefix + name, _HELP, histogram, bounds, self._labels)


def collect(now: Snapshot, metrics: GatewayMetrics, settings: Settings) -> Iterator[Metric]:
    labels = {"model_name": base_names(settings)[0]}
    if settings.server.metrics_names == "sglang":
        yield from _sglang(now, _Families(now, "sglang:", labels))
    elif settings.server.metrics_names == "vllm":
        make = _Families(now, "vllm:", {"engine": "0", **labels})
        yield from _vllm(now, make)
        if settings.lora.enabled:
            running, queued = metrics.adapters()
            yield make.gauge(
                "lora_requests_info",
                time.time(),  # by which a reader finds the latest of vLLM's many series
                max_lora=settings.lora.max_loras_per_batch,
                running_lora_adapters=",".join(running),
                waiting_lora_adapters=",".join(queued),
            )


def _vllm(now: Snapshot, make: _Families) -> Iterator[Metric]:
    values = now.values
    yield make.gauge("num_requests_running", values[layout.RUNNING])
    yield make.gauge("num_requests_waiting", values[layout.QUEUED])
    yield make.gauge("kv_cache_usage_perc", now.kv_usage)
    yield make.gauge("gpu_cache_usage_perc", now.kv_usage)  # its older name
    yield make.gauge("cache_config_info", 1, block_size=PAGE_SIZE, num_gpu_blocks=now.total_pages)
    yield make.counter("prompt_tokens", values[layout.LIVE_PROMPT_TOKENS])
    yield make.counter("generation_tokens", values[layout.LIVE_OUTPUT_TOKENS])
    yield make.counter("prefix_cache_queries", values[layout.PROMPT_TOKENS])
    yield make.counter("prefix_cache_hits", values[layout.CACHED_TOKENS])
    yield make.counters("request_success", "finished_reason", now.outcomes)
    yield make.counter("num_preemptions", values[layout.PREEMPTIONS])
    for name, histogram, bounds in (
        ("time_to_first_token_seconds", layout.FIRST_TOKEN, buckets.VLLM_FIRST_TOKEN),
        ("inter_token_latency_seconds", layout.TOKEN_GAP, buckets.VLLM_TOKEN_GAP),
        ("time_per_output_token_seconds", layout.TOKEN_GAP, buckets.VLLM_TOKEN_GAP),  # older name
        ("request_time_per_output_token_seconds", layout.INTER_TOKEN, buckets.VLLM_TOKEN_GAP),
        ("e2e_request_latency_seconds", layout.DURATION, buckets.VLLM_REQUEST),
        ("request_queue_time_seconds", layout.QUEUE, buckets.VLLM_REQUEST),
        ("request_prefill_time_seconds", layout.PREFILL, buckets.VLLM_REQUEST),
        ("request_decode_time_seconds", layout.DECODE, buckets.VLLM_REQUEST),
        ("request_inference_time_seconds", layout.INFERENCE, buckets.VLLM_REQUEST),
        ("request_prompt_tokens", layout.PROMPT_LENGTH, buckets.TOKENS),
        ("request_generation_tokens", layout.OUTPUT_LENGTH, buckets.TOKENS),
        ("request_max_num_generation_tokens", layout.LONGEST_OUTPUT, buckets.TOKENS),
    ):
        yield make.histogram(name, histogram, bounds)


def _sglang(now: Snapshot, make: _Families) -> Iterator[Metric]:
    values = now.values
    hit_rate = values[layout.RECENT_CACHED] / max(1, values[layout.RECENT_PROMPT])
    yield make.gauge("num_running_reqs", values[layout.RUNNING])
    yield make.gauge("num_queue_reqs", values[layout.QUEUED])
    yield make.gauge("gen_throughput", values[layout.OUTPUT_RATE])
    yield make.gauge("cache_hit_rate", hit_rate)
    yield make.gauge("token_usage", now.kv_usage)
    yield make.gauge("num_used_tokens", now.used_pages * PAGE_SIZE)
    yield make.gauge("max_total_num_tokens", now.total_pages * PAGE_SIZE)
    yield make.gauge("page_size", PAGE_SIZE)
    yield make.gauge("num_pages", now.total_pages)
    yield make.gauge("cache_config_info", 1, page_size=PAGE_SIZE, num_pages=now.total_pages)
    yield make.counter("prompt_tokens", values[layout.PROMPT_TOKENS])
    yield make.counter("generation_tokens", values[layout.OUTPUT_TOKENS])
    yield make.counter("cached_tokens", values[layout.CACHED_TOKENS])
    yield make.counter("num_requests", sum(now.outcomes.values()))
    yield make.counter("num_aborted_requests", now.outcomes["abort"])
    for name, histogram, bounds in (
        ("time_to_first_token_seconds", layout.FIRST_TOKEN, buckets.SGLANG_FIRST_TOKEN),
        ("inter_token_latency_seconds", layout.TOKEN_GAP, buckets.SGLANG_TOKEN_GAP),
        ("e2e_request_latency_seconds", layout.DURATION, buckets.SGLANG_REQUEST),
        ("queue_time_seconds", layout.QUEUE, buckets.SECONDS),  # ours: its own vary by release
        ("prompt_tokens_histogram", layout.PROMPT_LENGTH, buckets.SGLANG_TOKENS),
        ("generation_tokens_histogram", layout.OUTPUT_LENGTH, buckets.SGLANG_TOKENS),
    ):
        yield make.histogram(name, histogram, bounds)
