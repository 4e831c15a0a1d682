"""Describes this host's gateways and the pool's workers."""

import hashlib
import os
import socket
import time
from itertools import pairwise

import psutil
from msgspec.structs import asdict

from trunkline.gateway.pool.pool import Pool
from trunkline.protocol.dashboard import Gateway, Host, Worker
from trunkline.shared import metrics as layout
from trunkline.shared.buckets import SECONDS
from trunkline.shared.metrics import GatewayMetrics, GatewaySample, Histogram

_COUNTS: dict[str, int] = {
    "prompt_tokens": layout.PROMPT_TOKENS,
    "cached_tokens": layout.CACHED_TOKENS,
    "failovers": layout.FAILOVERS,
    **{str(outcome): layout.BY_OUTCOME + at for at, outcome in enumerate(layout.OUTCOMES)},
    "overloaded": layout.BY_STATUS + layout.STATUSES.index(429),
    "unavailable": layout.BY_STATUS + layout.STATUSES.index(503),
}


class LocalHost:
    def __init__(self, metrics: GatewayMetrics, folder: str | None) -> None:
        """`folder` is that of the metrics, which tells two commands on one machine apart."""
        self._metrics = metrics
        self.speaks_for_host = metrics.speaks_for_host
        self._name = socket.gethostname()
        self.host_id = hashlib.sha256(os.fsencode(f"{self._name}:{folder}")).hexdigest()[:16]

    def host(self) -> Host:
        samples = self._metrics.gateways()
        # A dead gateway shows until its replacement starts, and a draining one beside that.
        running = {one.number for one in samples if one.health != "down"}
        shown = [one for one in samples if one.health != "down"]
        shown += {one.number: one for one in samples if one.number not in running}.values()
        values, _ = self._metrics.totals()
        counts = {name: int(values[position]) for name, position in _COUNTS.items()}
        statuses = dict(zip(layout.STATUSES, values[layout.BY_STATUS :], strict=True))
        # 499 is a client that left.
        counts["rejected"] = int(sum(statuses[one] for one in range(400, 499) if one != 429))
        return Host(
            id=self.host_id,
            name=self._name,
            time=time.time(),
            gateways=[_gateway(one) for one in sorted(shown)],
            counts=counts | {"restarts": sum(self._metrics.restarts().values())},
            first_token=_histogram(values, layout.FIRST_TOKEN),
            inter_token=_histogram(values, layout.INTER_TOKEN),
            held=int(values[layout.HELD]),
        )


def workers(pool: Pool) -> list[Worker]:
    return [
        Worker(
            url=worker.url,
            health=worker.state,
            reason=worker.reason,
            role=worker.info.role if worker.info else None,
            total_pages=worker.info.total_pages if worker.info else 0,
            load=asdict(worker.load),
        )
        for worker in pool.workers()
    ]


def _gateway(sample: GatewaySample) -> Gateway:
    in_flight = int(sample.values[layout.IN_FLIGHT])
    generations = int(sum(sample.values[layout.BY_OUTCOME :][: len(layout.OUTCOMES)]))
    usage = (0.0, 0) if sample.health == "down" else _usage(sample.pid)
    return Gateway(
        f"gateway-{sample.number}", sample.pid, sample.health, in_flight, generations, *usage
    )


def _usage(pid: int) -> tuple[float, int]:
    """Seconds of CPU and bytes of memory."""
    try:
        process = psutil.Process(pid)
        times = process.cpu_times()
        return times.user + times.system, process.memory_info().rss
    except psutil.Error:  # it has just ended
        return 0.0, 0


def _histogram(values: list[float], histogram: Histogram) -> list[int]:
    counts = [0, *histogram.cumulative(values, SECONDS)]
    return [int(more - fewer) for fewer, more in pairwise(counts)]
