"""What KV offload to host memory gains on a hit, and what it costs when nothing hits.

Starts a server with offload and one without. Prints the median time to the first token of a long
prompt, recomputed and from host memory, and then both servers' throughput on prompts that never
recur, so that every page is evicted through host memory. Other flags go to both servers.
"""

import argparse
import random
import secrets
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from bench import results
from bench.server import RESULTS, ServerFailed, exit_on_sigterm, serve, trunkline
from trunkline.bench.client import Address, BadAnswer, Json, fetch
from trunkline.bench.driver import Target, closed_loop
from trunkline.bench.numbers import count, positive
from trunkline.bench.workloads import WORKLOADS
from trunkline.shared.pages import PAGE_SIZE

START_SECONDS = 600
TOKEN_IDS = range(100, 200)
PAUSE_SECONDS = 0.1  # before a timed request, so that it finds the server idle
QUESTION_TOKENS = 16  # after the prefix, and new each time


def first_token_ms(address: Address, prefix: list[int], cached: int) -> float:
    """For an answer of one token. `cached` is how much of the prefix must be a hit."""
    prompt = prefix + random.choices(TOKEN_IDS, k=QUESTION_TOKENS)
    body = {"model": "default", "prompt": prompt, "max_tokens": 1, "temperature": 0}
    reply = fetch(address, "/v1/completions", body, limit=600)
    reply.require_ok()
    found = (reply.json()["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    if abs(found - cached) >= PAGE_SIZE:
        raise BadAnswer(f"{found} tokens were cached, and not {cached}")
    return 1e3 * (reply.times[0] - reply.start)


def latencies(plain: Address, offloading: Address, length: int, cache: int, repeats: int) -> Json:
    """Each hit finds the device full of other pages, which it sends to host memory in turn."""
    prefixes = [random.choices(TOKEN_IDS, k=length) for _ in range(repeats + cache // length + 1)]
    for prefix in prefixes:
        first_token_ms(offloading, prefix, 0)
    times: dict[str, list[float]] = defaultdict(list)
    for prefix in prefixes[:repeats]:
        for name, address, cached in (
            ("from_host_ms", offloading, length),
            ("recomputed_ms", plain, 0),
            ("on_device_ms", plain, length),
        ):
            time.sleep(PAUSE_SECONDS)
            times[name].append(first_token_ms(address, prefix, cached))
    medians = {name: round(statistics.median(values), 1) for name, values in times.items()}
    ratio = round(medians["from_host_ms"] / medians["recomputed_ms"], 3)
    return {"prefix_tokens": length, **medians, "ratio": ratio}


def throughputs(plain: Address, offloading: Address, workload: str, seconds: float) -> Json:
    seed, rates = secrets.token_hex(4), {}
    for name, address in (("tiered_tok_s", offloading), ("plain_tok_s", plain)):
        summary = closed_loop(Target(address), WORKLOADS[workload], seed, seconds, 1)
        if summary.errors:
            raise BadAnswer(summary.first_error)
        rates[name] = summary.out_tok_s
    ratio = round(rates["tiered_tok_s"] / rates["plain_tok_s"], 3)
    return {"workload": workload, **rates, "ratio": ratio}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.kv_offload", description=__doc__)
    add = parser.add_argument
    add("model")
    add("--workloads", nargs="*", choices=WORKLOADS, default=["chat"])
    add("--prefix-tokens", type=count, default=8000)
    add("--cache-tokens", type=count, default=120_000, help="on the device; small, to fill it soon")
    add("--repeats", type=count, default=5)
    add("--seconds", type=positive, default=4.0, help="the length of a timed window")
    add("--results", type=Path, help="a file to append to")
    args, flags = parser.parse_known_args()
    exit_on_sigterm()
    flags = ["serve", args.model, "--max-total-tokens", str(args.cache_tokens), *flags]
    ratio = (args.repeats + 4) * args.prefix_tokens / args.cache_tokens  # pinning more takes time
    offload = ["--enable-hierarchical-cache", "--hicache-ratio", str(ratio)]
    servers = (
        serve(trunkline(*flags), RESULTS / "kv-offload-off.log", START_SECONDS),
        serve(trunkline(*flags, *offload), RESULTS / "kv-offload-on.log", START_SECONDS),
    )
    try:
        with ExitStack() as stack:
            with ThreadPoolExecutor() as threads:
                plain, offloading = (
                    each.address for each in threads.map(stack.enter_context, servers)
                )
            sizes = args.prefix_tokens, args.cache_tokens, args.repeats
            results.append(args.results, latencies(plain, offloading, *sizes))
            for workload in args.workloads:
                results.append(args.results, throughputs(plain, offloading, workload, args.seconds))
    except (ServerFailed, BadAnswer) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
