"""A worker's engine alone, with no gateway or socket: `python -m bench.step FOLDER WORKLOAD...`.

Reports the tokens per second that the engine allows, and the host's time per step, which is
measured with the device already idle so that none of it is waiting. Other flags are the server's.
"""

import argparse
import gc
import itertools
import json
import statistics
import sys
import time
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from trunkline.bench.client import Json
from trunkline.bench.numbers import positive
from trunkline.bench.workloads import WORKLOADS, Workload
from trunkline.flags.read import read_settings
from trunkline.flags.sources import read_words
from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import Job
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.transport.frames import encode
from trunkline.workers.build import build_engine, build_grammars, build_rank
from trunkline.workers.engine.engine import Engine
from trunkline.workers.parallel.group import Group

GATEWAYS, TEMPLATE_BEFORE, TEMPLATE_AFTER = 6, 46, 8
LOADS = {name: load for name, load in WORKLOADS.items() if not load.picture_side}
LOADS["full"] = replace(WORKLOADS["batch"], clients=512)  # every row in use


class ClosedLoop:
    def __init__(self, engine: Engine, load: Workload, vocab_size: int, seed: int) -> None:
        self._engine, self._load, self._vocab_size = engine, load, vocab_size
        self._rng = np.random.default_rng(seed)
        own = [self._text(load.shared_tokens) for _ in range(load.system_prompts)]
        template = self._text(TEMPLATE_BEFORE)
        self._systems = [template + system for system in own]
        self._sent, self._due = 0, load.clients
        self._most = sys.maxsize
        self.tokens = 0

    def step(self) -> float:
        """Seconds in the worker's own code: taking the new jobs, a step, and encoding outputs."""
        jobs = [self._job() for _ in range(min(self._due, self._most - self._sent))]
        start = time.perf_counter()
        for job in jobs:
            self._sent += 1
            self._engine.submit(str(self._sent % GATEWAYS), self._sent, job)
        self._due = 0
        for output in self._engine.step().values():
            encode(output)
            self._due += len(output.finished)
            self.tokens += len(output.tokens) // 4
        return time.perf_counter() - start

    def run(self, seconds: float) -> tuple[float, float]:
        """Tokens per second, and milliseconds per step."""
        start, before, steps = time.perf_counter(), self.tokens, 0
        while (elapsed := time.perf_counter() - start) < seconds:
            self.step()
            steps += 1
        return (self.tokens - before) / elapsed, 1e3 * elapsed / steps

    def finish(self, requests: int) -> float:
        """Tokens per second, from the first of so many requests to the end of the last."""
        start, self._most = time.perf_counter(), requests
        while self._sent < requests or not self._engine.idle:
            self.step()
        return self.tokens / (time.perf_counter() - start)

    def close(self) -> None:
        for gateway in range(GATEWAYS):
            self._engine.abort_all(str(gateway))

    def _text(self, tokens: int) -> bytes:
        return self._rng.integers(self._vocab_size, size=tokens, dtype=np.int32).tobytes()

    def _job(self) -> Job:
        load, (first, second, third) = self._load, self._rng.random(3).tolist()
        if load.exact:
            first = third = 0.5
        question = self._text(round(load.prompt_tokens * (0.5 + first)) + TEMPLATE_AFTER)
        tokens = self._systems[int(second * len(self._systems))] + question
        options: Json = {"temperature": 0.7} | load.sampling
        sampling = Sampling(round(load.max_tokens * (0.5 + third)), self._sent, **options)
        return Job(tokens, len(tokens) // 4, sampling)


def kernel_times(loop: ClosedLoop, steps: int = 20) -> dict[str, int]:
    """The costliest kernels, in microseconds per step.

    With PDL a kernel starts early and waits, so each is counted from the end of the one before it.
    """
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(steps):
            loop.step()
        torch.cuda.synchronize()
    kernels = [each for each in profiler.events() if each.device_type.name == "CUDA"]
    kernels.sort(key=lambda each: each.time_range.end)
    times: dict[str, float] = defaultdict(float)
    for before, kernel in itertools.pairwise(kernels):
        start = max(kernel.time_range.start, before.time_range.end)
        name = "cuBLAS" if kernel.name.startswith(("nvjet", "sm90_")) else kernel.name[:48]
        times[name] += (kernel.time_range.end - start) / steps
        times["idle"] += (start - before.time_range.end) / steps
    return {name: round(times[name]) for name in sorted(times, key=lambda n: -times[n])[:12]}


def measure(loop: ClosedLoop, seconds: float) -> dict[str, float]:
    loop.run(seconds)  # past the first burst of prompts
    rate, step_ms = loop.run(seconds)
    host = []
    for _ in range(40):
        torch.cuda.synchronize()
        host.append(loop.step())
    host_ms = round(1e3 * statistics.median(host), 2)
    return {"tokens_per_s": round(rate), "step_ms": round(step_ms, 2), "host_ms": host_ms}


def count(engine: Engine, loop: ClosedLoop, requests: int) -> dict[str, float]:
    before, rate, after = engine.load(), loop.finish(requests), engine.load()
    return {
        "tokens_per_s": round(rate),
        "drafted": after.drafted_tokens - before.drafted_tokens,
        "accepted": after.accepted_drafts - before.accepted_drafts,
    }


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder")
    parser.add_argument("workloads", nargs="+", choices=LOADS)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--scale", type=positive, help="time this multiple of a set count instead")
    parser.add_argument("--profile", action="store_true", help="also list the costliest kernels")
    args, flags = parser.parse_known_args()
    settings = read_settings(read_words([args.folder, *flags])[1], {}).settings
    launch = WorkerLaunch(settings, args.folder, 0, "", device="cuda:0")
    rank = build_rank(launch, Group.single())
    grammars = build_grammars(launch, rank)
    engine = build_engine(rank, grammars)
    gc.freeze()
    for turn, name in enumerate(args.workloads):
        loop = ClosedLoop(engine, LOADS[name], rank.vocab_size, turn)
        if args.scale:
            figures = count(engine, loop, round(args.scale * LOADS[name].requests))
        else:
            figures = measure(loop, args.seconds)
        print(json.dumps({"workload": name} | figures), flush=True)
        if args.profile and not args.scale:
            print(json.dumps(kernel_times(loop)), flush=True)
        loop.close()
    grammars.close()


if __name__ == "__main__":
    main()
