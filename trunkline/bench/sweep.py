"""A sweep's results, as a table, a JSON file and a plot."""

from pathlib import Path

import msgspec
from msgspec import Struct

from trunkline.bench.client import Json
from trunkline.bench.samples import Summary

VERSION = 1
_COLUMNS = (
    "requests/s",
    "tokens/s",
    "TTFT p50",
    "TTFT p99",
    "TPOT p50",
    "TPOT p99",
    "errors",
)
_POOLED_COLUMNS = ("requests/s", "texts/s", "p50", "p99", "errors")


class Point(Struct, kw_only=True):
    """The figures at one load. These names are the file's, so they are only ever added to."""

    concurrency: int | None
    rate: float | None
    requests: int
    errors: int
    first_error: str
    requests_per_second: float
    output_tokens_per_second: float
    ttft_p50_ms: float
    ttft_p99_ms: float
    tpot_p50_ms: float
    tpot_p99_ms: float
    longest_gap_ms: float
    mean_input_tokens: float
    mean_cached_tokens: float
    mean_output_tokens: float
    client_cpu: float
    texts_per_second: float | None = None  # of a pooling model, whose TTFT is its whole latency

    @classmethod
    def of(
        cls, summary: Summary, concurrency: int | None, rate: float | None, *, pooled: bool
    ) -> "Point":
        return cls(
            concurrency=concurrency,
            rate=rate,
            requests=summary.ok,
            errors=summary.errors,
            first_error=summary.first_error,
            requests_per_second=summary.req_s,
            output_tokens_per_second=0.0 if pooled else summary.out_tok_s,
            ttft_p50_ms=summary.ttft_p50_ms,
            ttft_p99_ms=summary.ttft_p99_ms,
            tpot_p50_ms=summary.tpot_p50_ms,
            tpot_p99_ms=summary.tpot_p99_ms,
            longest_gap_ms=summary.gap_max_ms,
            mean_input_tokens=summary.mean_in,
            mean_cached_tokens=summary.mean_cached,
            mean_output_tokens=0.0 if pooled else summary.mean_out,
            client_cpu=summary.client_cpu,
            texts_per_second=summary.out_tok_s if pooled else None,
        )

    @property
    def label(self) -> str:
        return str(self.concurrency) if self.rate is None else f"{self.rate:g}/s"

    @property
    def throughput(self) -> float:
        return self.texts_per_second or self.output_tokens_per_second

    def row(self) -> str:
        figures = [self.requests_per_second, self.throughput, self.ttft_p50_ms, self.ttft_p99_ms]
        if self.texts_per_second is None:
            figures += self.tpot_p50_ms, self.tpot_p99_ms
        cells = (f"{figure:,.1f}" if self.requests else "-" for figure in figures)
        return _line(self.label, *cells, str(self.errors))


class Sweep(Struct, kw_only=True):
    version: int = VERSION
    url: str
    model: str
    date: str
    settings: Json
    points: list[Point] = []

    def write(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        points = [point for point in self.points if point.requests]
        throughputs = [point.throughput for point in points]
        panels = {
            "Time to first token, ms": [(p.ttft_p50_ms, p.ttft_p99_ms) for p in points],
            "Time per output token, ms": [(p.tpot_p50_ms, p.tpot_p99_ms) for p in points],
        }
        unit = "Output tokens"
        if points[0].texts_per_second is not None:
            unit, panels = "Texts", {"Latency, ms": panels["Time to first token, ms"]}
        figure = Figure((10, 4), layout="constrained")
        figure.suptitle(self.model, parse_math=False)
        row = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, (name, latencies) in zip(row, panels.items(), strict=True):
            medians, tails = zip(*latencies, strict=True)
            axes.plot(throughputs, medians, "o-", color="#1f6feb", label="median")
            axes.plot(throughputs, tails, "o--", color="#a0a7b0", label="99th percentile")
            for point, *place in zip(points, throughputs, medians, strict=True):
                label = point.label + (f" ({point.errors} errors)" if point.errors else "")
                axes.annotate(label, place, (4, -11), textcoords="offset points", fontsize=8)
            axes.set(xlabel=f"{unit} a second", ylabel=name, xlim=(0, None), ylim=(0, None))
            axes.spines[["top", "right"]].set_visible(False)
        axes.legend(title="Labels: " + ("clients" if points[0].rate is None else "arrival rate"))
        figure.savefig(path)


def header(first: str, *, pooled: bool) -> str:
    return _line(first, *(_POOLED_COLUMNS if pooled else _COLUMNS))


def _line(*cells: str) -> str:
    return "".join(cell.rjust(11) for cell in cells)[3:]
