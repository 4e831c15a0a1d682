"""`/metrics`: every gateway of this host and every worker, in Prometheus's format."""

from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import asdict
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from trunkline.gateway.monitoring import peers
from trunkline.gateway.monitoring.snapshot import Snapshot
from trunkline.protocol.wire import Load
from trunkline.shared import metrics as layout
from trunkline.shared.buckets import SECONDS, TOKENS
from trunkline.shared.metrics import GatewayMetrics, WorkerSample
from trunkline.shared.settings import Settings

_GAUGES = (
    ("http_requests_in_flight", layout.IN_FLIGHT, "Being answered."),
    ("running_requests", layout.RUNNING, "This host's requests that a worker runs."),
    ("queued_requests", layout.QUEUED, "This host's requests that wait, in a worker or for one."),
)
_COUNTERS = (
    ("prompt_tokens", layout.PROMPT_TOKENS, "Prompt tokens of ended generations."),
    ("cached_tokens", layout.CACHED_TOKENS, "Prompt tokens that the prefix cache held."),
    ("output_tokens", layout.OUTPUT_TOKENS, "Tokens generated."),
    ("failovers", layout.FAILOVERS, "Requests moved from a worker that died, hung or drained."),
)
_HISTOGRAMS = (
    ("time_to_first_token_seconds", layout.FIRST_TOKEN, "From arrival to the first token."),
    ("inter_token_seconds", layout.INTER_TOKEN, "Each generation's mean time between tokens."),
    ("generation_seconds", layout.DURATION, "From arrival to the last token."),
    ("queue_seconds", layout.QUEUE, "From arrival until a worker first runs it."),
    ("prefill_seconds", layout.PREFILL, "From then to the first token."),
    ("decode_seconds", layout.DECODE, "From the first token to the last."),
    ("prompt_length_tokens", layout.PROMPT_LENGTH, "Each choice's prompt."),
    ("output_length_tokens", layout.OUTPUT_LENGTH, "Each choice's output."),
)
_WORKER_GAUGES: tuple[tuple[str, str, Callable[[WorkerSample], float]], ...] = (
    ("up", "Whether the worker takes requests.", lambda worker: worker.up),
    ("running_requests", "Requests that run.", lambda worker: worker.load.running),
    ("queued_requests", "Requests that wait.", lambda worker: worker.load.waiting),
    ("queued_tokens", "Prompt tokens that wait.", lambda worker: worker.load.waiting_tokens),
    (
        "kv_used_ratio",
        "The share of KV pages that requests hold.",
        lambda worker: worker.load.used_pages / max(1, worker.total_pages),
    ),
    (
        "kv_cached_ratio",
        "The share of KV pages that only the prefix cache holds.",
        lambda worker: worker.load.cached_pages / max(1, worker.total_pages),
    ),
    ("host_pages", "KV pages in host memory.", lambda worker: worker.load.host_pages),
)
# By the field of `Load` that each reports.
_WORKER_COUNTERS = {
    "output_tokens": "Tokens generated, counted at every step.",
    "computed_tokens": "Tokens run through the model, those of prompts included.",
    "recomputed_tokens": "Tokens whose KV was cached, computed again for want of a snapshot.",
    "preemptions": "Requests set aside for pages.",
    "drafted_tokens": "Tokens that speculation proposed.",
    "accepted_drafts": "Proposed tokens that the model agreed with.",
    "host_hit_pages": "KV pages restored from host memory.",
    "storage_hit_pages": "KV pages restored from storage.",
    "storage_written_pages": "KV pages written to storage.",
    "storage_read_errors": "Stored KV pages that were damaged or gone, and were computed again.",
    "storage_write_errors": "KV pages that storage did not take: it was full, read-only or slow.",
    "storage_timeouts": "Requests that went on without waiting longer for storage.",
    "transferred_pages": "KV pages received from other workers.",
    "failed_handshakes": "KV transfers that could not reach the other worker.",
    "failed_transfers": "KV transfers that broke off.",
    "encoded_images": "Images run through the vision tower.",
    "encoder_cache_hits": "Images whose outputs of the vision tower a request found cached.",
}
_WORKER_LABELS = ("worker", "worker_name")


class Scrape(Collector):
    def __init__(self, metrics: GatewayMetrics, settings: Settings) -> None:
        self._metrics = metrics
        self._settings = settings

    async def respond(self, request: Request) -> Response:
        return Response(generate_latest(self), media_type="text/plain; version=0.0.4")

    def collect(self) -> Iterator[Metric]:
        now = Snapshot.take(self._metrics)
        yield from _gateways(now)
        yield from _workers(now.workers)
        yield _counters("restarts", "Processes replaced.", "kind", self._metrics.restarts())
        yield from peers.collect(now, self._metrics, self._settings)


def _gateways(now: Snapshot) -> Iterator[Metric]:
    yield GaugeMetricFamily("trunkline_gateways", "Gateways running on this host.", now.gateways)
    for name, position, text in _GAUGES:
        yield GaugeMetricFamily(f"trunkline_{name}", text, now.values[position])
    statuses = zip(layout.STATUSES, now.values[layout.BY_STATUS :], strict=True)
    seen = {str(status): count for status, count in statuses if count or status == 200}
    yield _counters("http_requests", "Requests answered.", "status", seen)
    yield _counters("generations", "Generations ended.", "outcome", now.outcomes)
    for name, position, text in _COUNTERS:
        yield CounterMetricFamily(f"trunkline_{name}", text, now.values[position])
    for name, histogram, text in _HISTOGRAMS:
        bounds = SECONDS if name.endswith("_seconds") else TOKENS
        yield now.histogram(f"trunkline_{name}", text, histogram, bounds, {})


def _workers(workers: list[WorkerSample]) -> Iterator[Metric]:
    for name, text, read in _WORKER_GAUGES:
        gauge = GaugeMetricFamily(f"trunkline_worker_{name}", text, labels=_WORKER_LABELS)
        for worker in workers:
            gauge.add_metric([worker.url, worker.name], read(worker))
        yield gauge
    # A worker that is out of reach reads zero, and its return would look like a burst.
    loads = [(one, asdict(one.load)) for one in workers if one.up or one.load != Load()]
    for name, text in _WORKER_COUNTERS.items():
        counter = CounterMetricFamily(f"trunkline_worker_{name}", text, labels=_WORKER_LABELS)
        for worker, load in loads:
            counter.add_metric([worker.url, worker.name], load[name])
        yield counter


def _counters(name: str, text: str, label: str, counts: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(f"trunkline_{name}", text, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
