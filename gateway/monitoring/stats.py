"""The periodic line on throughput, queue and cache, which one gateway of each host logs."""

import asyncio
import logging
import time

from trunkline.gateway.monitoring.snapshot import Snapshot
from trunkline.protocol.wire import Load
from trunkline.shared.metrics import CACHED_TOKENS, HELD, PROMPT_TOKENS, GatewayMetrics

INTERVAL = 10  # seconds

log = logging.getLogger(__name__)


async def log_stats(metrics: GatewayMetrics) -> None:
    before, then = Snapshot.take(metrics), time.monotonic()
    while True:
        for _ in range(INTERVAL):
            await asyncio.sleep(1)
            # A worker's counts begin at its own start, so ours begin when it is first seen.
            seen = {worker.url for worker in before.workers if worker.up}
            before.workers.extend(
                one for one in metrics.workers() if one.up and one.url not in seen
            )
        after, now = Snapshot.take(metrics), time.monotonic()
        if (fields := stats(before, after, now - then)) and metrics.speaks_for_host():
            log.info("Load", extra={"fields": fields})
        before, then = after, now


def stats(before: Snapshot, after: Snapshot, seconds: float) -> dict[str, float]:
    """Of all workers, with what waits in this host's gateways. Nothing if all were idle."""
    earlier = {worker.url: worker.load for worker in before.workers if worker.up}
    computed = output = 0
    for worker in after.workers:
        new = worker.load
        old = earlier.get(worker.url, new)
        if new.computed_tokens < old.computed_tokens:  # it has restarted
            old = Load()
        computed += new.computed_tokens - old.computed_tokens
        output += new.output_tokens - old.output_tokens
    running = sum(worker.load.running for worker in after.workers)
    queued = sum(worker.load.waiting for worker in after.workers) + int(after.values[HELD])
    if not (computed or running or queued):
        return {}
    prompt, cached = (after.values[at] - before.values[at] for at in (PROMPT_TOKENS, CACHED_TOKENS))
    return {
        "workers": sum(worker.up for worker in after.workers),
        "running": running,
        "queued": queued,
        "output_tokens_per_second": round(output / seconds, 1),
        "computed_tokens_per_second": round(computed / seconds, 1),
        "kv_used": round(after.kv_usage, 3),
        "prefix_hit_rate": round(cached / max(1, prompt), 3),
    }
