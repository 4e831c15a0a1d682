"""Send seeded requests that combine fields near their limits, and watch another key for stalls.

It fails if a process ends, an answer is wrong, or the other key waits too long for any token.
"""

import argparse
import asyncio
import contextlib
import itertools
import math
import multiprocessing
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection

import uvloop

from bench import results
from bench.fuzz_cases import Case, Cases, check
from bench.two_keys import Target, add_server_flags, small_request, target
from trunkline.bench.client import CHAT, FAILURES, Address, Client, Json
from trunkline.bench.numbers import count, positive

_PATIENCE = 600  # seconds for an answer


def watch(address: Address, pipe: Connection) -> None:
    """Key B, in a process that parses nothing large. Sends back each request's longest wait."""

    async def ask() -> None:
        client, rng = Client(address), random.Random(0)
        waits: list[tuple[float, float, str]] = []  # seconds, when it began, and any failure
        pipe.send(None)
        while not pipe.poll():
            start = time.monotonic()
            try:
                reply = await client.request(CHAT, small_request(rng), limit=_PATIENCE)
                reply.require_ok()
                reply.usage()
                times = itertools.pairwise([start, *reply.times])
                waits.append(max((later - earlier, earlier, "") for earlier, later in times))
            except FAILURES as error:
                waits.append((time.monotonic() - start, start, repr(error)))
            await asyncio.sleep(0.02)
        pipe.send(waits)

    uvloop.run(ask())


class Fuzzer:
    """Key A."""

    def __init__(self, address: Address, cases: Cases) -> None:
        self.outcomes: Counter[str] = Counter()
        self.failures: list[str] = []
        self._spans: list[tuple[float, float, str]] = []
        self._address = address
        self._cases = cases

    async def send_all(self, indices: Iterator[int], deadline: float) -> None:
        with contextlib.closing(Client(self._address)) as client:
            while time.monotonic() < deadline and (index := next(indices, None)) is not None:
                case, start = self._cases.make(index), time.monotonic()
                try:
                    self.outcomes[await self._send(client, case, deadline)] += 1
                except FAILURES as error:
                    self.failures.append(f"{case}: {error!r}"[:700])
                self._spans.append((start, time.monotonic(), str(case)))

    def running(self, start: float, end: float) -> list[str]:
        return [case for began, ended, case in self._spans if began < end and ended > start - 0.5]

    async def _send(self, client: Client, case: Case, deadline: float) -> str:
        stays = min(case.leaves_after or 2 * _PATIENCE, deadline - time.monotonic())
        try:
            async with asyncio.timeout(stays):
                reply = await client.request(case.path, case.body, limit=_PATIENCE)
        except TimeoutError:
            return "left"
        check(case, reply)
        return str(reply.status)


async def run(server: Target, args: argparse.Namespace) -> Json:
    context = (await server.ask("/v1/models")).json()["data"][0]["max_model_len"]
    fuzzer = Fuzzer(server.hog, Cases(args.seed, args.work, context, await server.dashes()))
    restarts = await server.restarts()
    spawn = multiprocessing.get_context("spawn")
    pipe, theirs = spawn.Pipe()
    spawn.Process(target=watch, args=(server.other, theirs), daemon=True).start()
    pipe.recv()
    indices = iter(args.cases or range(args.requests or sys.maxsize))
    deadline = math.inf if args.cases or args.requests else time.monotonic() + args.seconds
    await asyncio.gather(*(fuzzer.send_all(indices, deadline) for _ in range(args.clients)))
    pipe.send(None)
    waits = sorted(pipe.recv(), reverse=True)
    stalls = [(seconds, start) for seconds, start, _ in waits if seconds > args.stall]
    failures = fuzzer.failures + [f"key B: {failure}" for _, _, failure in waits if failure]
    ended = await server.restarts() - restarts
    return {
        "seed": args.seed,
        "passed": not (failures or stalls or ended),
        "answers": fuzzer.outcomes,
        "watching_requests": len(waits),
        "longest_wait_ms": round(1000 * waits[0][0]) if waits else None,
        "stalls": len(stalls),
        "processes_ended": ended,
        "peak_mib": server.peak_mib(),
        "load_average": round(os.getloadavg()[0], 1),
        "failures": len(failures),
        "first_failures": failures[:10],
        "longest_stalls": [
            {"ms": round(1000 * seconds), "during": fuzzer.running(start, start + seconds)}
            for seconds, start in stalls[:10]
        ],
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.fuzz", description=__doc__)
    add_server_flags(parser, "fuzz")
    add = parser.add_argument
    add("--seconds", type=positive, default=600, help="after which it leaves what still runs")
    add("--requests", type=count, help="send so many, however long that takes")
    add("--cases", type=int, nargs="+", help="send only these, by their numbers in a report")
    add("--seed", default="0")
    add("--clients", type=count, default=4)
    add("--work", type=count, default=16384, help="tokens, for a request whose answer it awaits")
    add("--stall", type=positive, default=1, help="the seconds that key B may wait for a token")
    args = parser.parse_args(argv)
    with target(args) as server:
        figures = uvloop.run(run(server, args))
    results.append(args.results, {"version": results.VERSION} | figures)
    return 0 if figures["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
