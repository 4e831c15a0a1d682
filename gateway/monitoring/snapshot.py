"""This host's counts and the workers' loads at one moment."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from trunkline.shared.metrics import BY_OUTCOME, OUTCOMES, GatewayMetrics, Histogram, WorkerSample


class Snapshot(NamedTuple):
    values: list[float]  # by the positions in `shared.metrics`
    gateways: int
    workers: list[WorkerSample]

    @classmethod
    def take(cls, metrics: GatewayMetrics) -> "Snapshot":
        return cls(*metrics.totals(), list(metrics.workers()))

    @property
    def outcomes(self) -> dict[str, float]:
        return dict(zip(OUTCOMES, self.values[BY_OUTCOME:], strict=False))

    @property
    def total_pages(self) -> int:
        return sum(worker.total_pages for worker in self.workers if worker.up)

    @property
    def used_pages(self) -> int:
        return sum(worker.load.used_pages for worker in self.workers if worker.up)

    @property
    def kv_usage(self) -> float:
        return self.used_pages / max(1, self.total_pages)

    def histogram(
        self,
        name: str,
        text: str,
        histogram: Histogram,
        bounds: Sequence[float],
        labels: Mapping[str, str],
    ) -> Metric:
        family = HistogramMetricFamily(name, text, labels=list(labels))
        counts = histogram.cumulative(self.values, bounds)
        buckets = list(zip([*map(floatToGoString, bounds), "+Inf"], counts, strict=True))
        family.add_metric(list(labels.values()), buckets, self.values[histogram.end - 1])
        return family
