"""Measure gateways apart from any GPU: their request rate, their memory and their token cache."""

import argparse
import asyncio
import contextlib
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

import psutil

from bench import results
from bench.checkpoint import TOKENIZER
from bench.server import (
    RESULTS,
    Server,
    ServerFailed,
    exit_on_sigterm,
    our_environment,
    serve,
    spawn,
    trunkline,
)
from trunkline.bench.client import Json
from trunkline.bench.driver import Target, closed_loop
from trunkline.bench.numbers import count, positive
from trunkline.bench.workloads import WORKLOADS, Requests, Workload
from trunkline.gateway.prompt.builder import PromptBuilder
from trunkline.gateway.prompt.files import read_model_files
from trunkline.gateway.request import Caller, Conversation, Message, Request
from trunkline.shared.checkpoint import resolve
from trunkline.shared.settings import Settings


@contextlib.contextmanager
def paced_gateways(
    folder: str, gateways: int, workers: int, step_ms: float, log: Path
) -> Iterator[tuple[Server, list[psutil.Process]]]:
    """Gateways on one port, and the paced workers behind them."""
    with contextlib.ExitStack() as stack:
        sockets = stack.enter_context(tempfile.TemporaryDirectory())
        urls, paced = [f"ipc://{sockets}/{index}" for index in range(workers)], []
        for url in urls:
            command = [sys.executable, "-m", "bench.paced", folder, url, f"--step-ms={step_ms}"]
            process = stack.enter_context(spawn(command, log, our_environment()))
            paced.append(psutil.Process(process.popen.pid))
        flags = ["--tokenizer-worker-num", str(gateways), "--worker-urls", *urls]
        yield stack.enter_context(serve(trunkline("gateway", folder, *flags), log, 45)), paced


def peak_megabytes(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    peak = re.search(r"VmHWM:\s*(\d+) kB", status)
    return round((int(peak[1]) * 1024 if peak else process.memory_info().rss) / 1e6)


def measure(
    server: Server, paced: list[psutil.Process], load: Workload, args: argparse.Namespace
) -> Json:
    gateways = server.process.descendants("trunkline::gateway")
    for process in gateways + paced:
        process.cpu_percent()  # counts from here
    target = Target(server.address, processes=args.processes, patience=15)
    summary = closed_loop(target, load, args.seed, args.seconds, 1)
    return {
        "gateways": len(gateways),
        "clients": load.clients,
        "summary": summary,
        # Shares of a core, ramp-up and tail included. They show which tier was the limit.
        "gateway_cpu": [round(process.cpu_percent() / 100, 2) for process in gateways],
        "worker_cpu": [round(process.cpu_percent() / 100, 2) for process in paced],
        "gateway_peak_mb": max(map(peak_megabytes, gateways)),
    }


async def prompt_costs(folder: str) -> Json:
    """Rendering and tokenizing an `agent` prompt: a new system prompt, then a known one."""
    builder = PromptBuilder(read_model_files(folder), Settings())
    requests = Requests(replace(WORKLOADS["agent"], system_prompts=24), "default", "prompt costs")
    seen: set[str] = set()
    costs: dict[bool, list[float]] = {False: [], True: []}
    for _ in range(96):
        body = requests.next()
        messages = tuple(Message(m["role"], m["content"]) for m in body["messages"])
        conversation = Conversation(messages, template_kwargs=body["chat_template_kwargs"])
        request = Request((conversation,), Caller("bench"))
        began = time.process_time()  # of every thread
        prompt = await builder.build(request, conversation, 2**15, b"")
        costs[messages[0].content in seen].append(time.process_time() - began)
        seen.add(messages[0].content)
    builder.close()
    first, repeated = median(costs[False]), median(costs[True])
    return {
        "prompt_tokens": len(prompt),
        "first_ms": round(1e3 * first, 3),
        "repeated_ms": round(1e3 * repeated, 3),
        "ratio": round(repeated / first, 3),
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gateways", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default=TOKENIZER, help="a Hub name or a folder; needs no weights")
    add("--gateways", type=count, nargs="+", default=[1, 8], help="the counts to measure")
    add("--workload", choices=WORKLOADS, default="qps", help="each gateway gets its clients")
    add("--workers", type=count, default=2)
    add("--step-ms", type=positive, default=10.0)
    add("--processes", type=count, default=6, help="client processes")
    add("--seconds", type=positive, default=10.0)
    add("--seed", default="0")
    add("--results", type=Path, default=RESULTS / "gateways.jsonl")
    args = parser.parse_args()
    exit_on_sigterm()
    folder, log = resolve(args.model, None, weights=False), args.results.with_suffix(".log")
    setup = {"version": results.VERSION, "cores": len(os.sched_getaffinity(0))}
    load, failed, first_rate = WORKLOADS[args.workload], False, 0.0
    for gateways in args.gateways:
        try:
            with paced_gateways(folder, gateways, args.workers, args.step_ms, log) as running:
                figures = measure(*running, replace(load, clients=load.clients * gateways), args)
        except (ServerFailed, psutil.Error) as error:
            print(f"{gateways} gateways: {error}", file=sys.stderr)
            failed = True
            continue
        summary = figures["summary"]
        first_rate, failed = first_rate or summary.req_s, failed or bool(summary.errors)
        figures["times_first"] = round(summary.req_s / (first_rate or 1), 2)
        results.append(args.results, setup | {"workload": args.workload} | figures)
    results.append(args.results, setup | asyncio.run(prompt_costs(folder)))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
