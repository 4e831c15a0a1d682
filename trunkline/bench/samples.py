"""What one request contributes to a run's figures, and those figures."""

import operator
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from trunkline.bench.client import BadAnswer, Reply


class Window(NamedTuple):
    opens: float
    closes: float


class Sample(NamedTuple):
    start: float
    first: float
    end: float
    prompt_tokens: int
    cached_tokens: int
    tokens: int
    inside: float  # the share of the stream that arrived within the window
    gap: float  # the longest wait after the first token that ended within the window


class Summary(Struct, omit_defaults=True):
    ok: int
    errors: int
    first_error: str = ""
    seconds: float = 0.0
    req_s: float = 0.0
    out_tok_s: float = 0.0
    whole_run_tok_s: float = 0.0  # with the ramp-up and the tail
    ttft_p50_ms: float = 0.0
    ttft_p99_ms: float = 0.0
    tpot_p50_ms: float = 0.0
    tpot_p99_ms: float = 0.0
    gap_p50_ms: float = 0.0  # of each stream's longest gap
    gap_max_ms: float = 0.0
    mean_in: float = 0.0
    mean_cached: float = 0.0
    mean_out: float = 0.0
    client_cpu: float = 0.0  # of the busiest client process; near 1, the client was the limit
    beside: "Summary | None" = None


def take_sample(reply: Reply, window: Window) -> Sample:
    usage, times, first = reply.usage(), reply.times, reply.first_token()
    low, high = bisect_left(times, window.opens), bisect_left(times, window.closes)
    inside = 1.0
    if high - low < len(times):
        # Usage comes only at the end, so a stream that crosses an edge is divided by its bytes.
        inside = sum(map(len, reply.pieces[low:high])) / sum(map(len, reply.pieces))
    span = times[max(first, low - 1) : high]
    return Sample(
        reply.start,
        times[first],
        times[-1],
        usage["prompt_tokens"],
        (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        usage["completion_tokens"],
        inside,
        max(map(operator.sub, span[1:], span), default=0.0),
    )


def take_pooled(reply: Reply, window: Window, texts: int) -> Sample:
    """An answer that comes whole counts when it ends, and each of its texts as a token."""
    answer, end = reply.json(), reply.times[-1]
    if (count := len(answer.get("data") or answer["results"])) != texts:
        raise BadAnswer(f"{texts} texts were sent, and {count} answered")
    tokens = (answer.get("usage") or {}).get("total_tokens", 0)
    inside = float(window.opens <= end < window.closes)
    return Sample(reply.start, end, end, tokens, 0, texts, inside, 0.0)


def percentile_ms(seconds: Iterable[float], share: float) -> float:
    ordered = sorted(seconds)
    return round(1e3 * ordered[int(share * len(ordered))], 2) if ordered else 0.0


def summarize(samples: list[Sample], errors: list[str], window: Window | None) -> Summary:
    """Without a window, the run counts from its first request to its last token."""
    first_error = errors[0] if errors else ""
    seen = [s for s in samples if s.inside]
    if not seen:
        return Summary(0, len(errors) or 1, first_error or "no token arrived within the window")
    whole = Window(min(s.start for s in samples), max(s.end for s in samples))
    opens, closes = window or whole
    seconds = closes - opens
    timed = [s for s in samples if opens <= s.start <= closes] or seen
    ttft = [s.first - s.start for s in timed]
    tpot = [(s.end - s.first) / (s.tokens - 1) for s in timed if s.tokens > 1]
    # The tail runs at a falling load, which would flatter the pace of streams that reach into it.
    loaded = [(s.end - s.first) / (s.tokens - 1) for s in seen if s.tokens > 1 and s.end <= closes]
    return Summary(
        ok=len(seen),
        errors=len(errors),
        first_error=first_error,
        seconds=round(seconds, 2),
        req_s=round(sum(s.inside for s in seen) / seconds, 2),
        out_tok_s=round(sum(s.inside * s.tokens for s in seen) / seconds, 1),
        whole_run_tok_s=round(sum(s.tokens for s in samples) / (whole.closes - whole.opens), 1),
        ttft_p50_ms=percentile_ms(ttft, 0.5),
        ttft_p99_ms=percentile_ms(ttft, 0.99),
        tpot_p50_ms=percentile_ms(loaded or tpot, 0.5),
        tpot_p99_ms=percentile_ms(loaded or tpot, 0.99),
        gap_p50_ms=percentile_ms((s.gap for s in seen), 0.5),
        gap_max_ms=round(1e3 * max(s.gap for s in seen), 2),
        mean_in=round(sum(s.prompt_tokens for s in timed) / len(timed), 1),
        mean_cached=round(sum(s.cached_tokens for s in timed) / len(timed), 1),
        mean_out=round(sum(s.tokens for s in timed) / len(timed), 1),
    )
