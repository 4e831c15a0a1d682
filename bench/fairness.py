"""Time one API key's small requests while another key loads the server, inside every limit.

Each scenario passes if no process ends, and the slowest small request takes under three times its
idle time or 1 s, whichever is more.
"""

import argparse
import asyncio
import contextlib
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import get_context
from typing import TypeAlias

import uvloop

from bench import results
from bench.two_keys import COMPLETIONS, Target, add_server_flags, small_request, target
from trunkline.bench.client import CHAT, FAILURES, Address, Client, Json
from trunkline.bench.numbers import positive
from trunkline.bench.text import prose

LONG_PROMPT_TOKENS = 24_000
MIB = 2**20
_PATIENCE = 60  # seconds for one small request


@dataclass
class Hog:
    """Key A. Each scenario runs until it is cancelled, and sends again whatever is answered."""

    server: Target
    client: Client
    rng: random.Random
    outcomes: Counter[str] = field(default_factory=Counter)

    async def repeat(self, path: str, body: Callable[[], Json], clients: int = 1) -> None:
        async def user() -> None:
            while True:
                try:
                    reply = await self.client.request(path, body(), limit=3600)
                    outcome = str(reply.status)
                except FAILURES as error:
                    outcome = repr(error)
                self.outcomes[outcome] += 1
                if outcome != "200":
                    await asyncio.sleep(1)

        await asyncio.gather(*(user() for _ in range(clients)))

    def ids(self, length: int) -> list[int]:
        return self.rng.choices(range(100, 1000), k=length)

    async def stops(self) -> None:
        body = {
            "prompt": "Hello",
            "n": 32,
            "max_tokens": 100,
            "stop": ["-" * (1000 - k) + "x" + "-" * (23 + k) for k in range(64)],
            "logit_bias": {str(await self.server.dashes()): 100},
        }
        await self.repeat(COMPLETIONS, lambda: body)

    async def grammar(self) -> None:
        texts = ["".join(self.rng.choices("abcdefgh ", k=1000)) for _ in range(1000)]
        prompts = [prose(self.rng, 16) for _ in range(8)]
        body = {"prompt": prompts, "n": 128, "max_tokens": 4, "guided_choice": texts}
        await self.repeat(COMPLETIONS, lambda: body)

    async def choices(self) -> None:
        body = {"prompt": "Hello", "n": 128, "max_tokens": 4000, "ignore_eos": True}
        await self.repeat(COMPLETIONS, lambda: body)

    async def schemas(self) -> None:
        await self.repeat(CHAT, lambda: small_request(self.rng, properties=2000), clients=60)

    async def uploads(self) -> None:
        address, piece = self.server.hog, b" " * MIB
        head = f"POST {CHAT} HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {address.key}\r\n"

        async def upload() -> None:
            reader, writer = await asyncio.open_connection(address.host, address.port)
            with contextlib.closing(writer), contextlib.suppress(ConnectionError):
                writer.write(f"{head}Content-Length: {16 * MIB}\r\n\r\n".encode())
                for _ in range(15):
                    writer.write(piece)
                    await writer.drain()
                self.outcomes[(await reader.readline())[9:12].decode() or "closed"] += 1
                await asyncio.Future()

        await asyncio.gather(*(upload() for _ in range(200)))
        await asyncio.Future()

    async def echo(self) -> None:
        body = {"echo": True, "logprobs": 5, "n": 10, "max_tokens": 1}
        await self.repeat(COMPLETIONS, lambda: body | {"prompt": self.ids(2000)})

    async def prompts(self) -> None:
        def body() -> Json:
            return {"prompt": self.ids(LONG_PROMPT_TOKENS), "max_tokens": 1}

        await self.repeat(COMPLETIONS, body, clients=4)


Scenario: TypeAlias = Callable[[Hog], Awaitable[None]]
SCENARIOS: dict[str, Scenario] = {
    each.__name__: each
    for each in (
        Hog.stops,
        Hog.grammar,
        Hog.choices,
        Hog.schemas,
        Hog.uploads,
        Hog.echo,
        Hog.prompts,
    )
}


@dataclass
class Timings:
    """Of key B's requests, in seconds."""

    whole: list[float] = field(default_factory=list)
    first_token: list[float] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def measure(address: Address, properties: int, seconds: float) -> Timings:
    """In a process of its own, or the work of sending key A's load would count."""
    timings, rng = Timings(), random.Random()

    async def ask() -> None:
        client, end = Client(address), time.monotonic() + seconds
        while time.monotonic() < end:
            try:
                reply = await client.request(CHAT, small_request(rng, properties), limit=_PATIENCE)
                reply.require_ok()
                reply.usage()
            except FAILURES as error:
                timings.failures.append(repr(error))
            else:
                timings.whole.append(reply.times[-1] - reply.start)
                timings.first_token.append(reply.times[0] - reply.start)  # the role leaves with it
            await asyncio.sleep(rng.uniform(0, 0.05))  # so as not to keep time with the steps
        client.close()

    uvloop.run(ask())
    return timings


def _ms(seconds: list[float], share: float) -> int | None:
    ranked = sorted(seconds)
    return round(1000 * ranked[min(int(share * len(ranked)), len(ranked) - 1)]) if ranked else None


async def run(name: str, server: Target, seconds: float, process: Executor) -> Json:
    def timed(seconds: float) -> Awaitable[Timings]:
        properties = 2 if name == "schemas" else 0
        return asyncio.wrap_future(process.submit(measure, server.other, properties, seconds))

    hog = Hog(server, Client(server.hog), random.Random())
    await server.settle()
    await timed(0.2)
    idle, restarts = await timed(min(seconds, 2)), await server.restarts()
    load = asyncio.ensure_future(SCENARIOS[name](hog))
    loaded = await timed(seconds)
    load.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await load
    hog.client.close()
    ended = await server.restarts() - restarts
    failures = idle.failures + loaded.failures
    failures += [f"key A got {each}" for each in hog.outcomes.keys() - {"200", "429"}]
    usual, worst = _ms(idle.whole, 0.5), _ms(loaded.whole, 1)
    return {
        "scenario": name,
        "passed": not ended and not failures and (worst or 0) < max(3 * (usual or 0), 1000),
        "idle_ms": usual,
        "median_ms": _ms(loaded.whole, 0.5),
        "max_ms": worst,
        "idle_first_token_ms": _ms(idle.first_token, 0.5),
        "first_token_p99_ms": _ms(loaded.first_token, 0.99),
        "requests": len(loaded.whole),
        "key_a_answers": hog.outcomes,
        "processes_ended": ended,
        "peak_mib": server.peak_mib(),
        "load_average": round(os.getloadavg()[0], 1),
        "failures": failures[:5],
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.fairness", description=__doc__)
    add_server_flags(parser, "fairness")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--seconds", type=positive, default=15, help="for each scenario")
    args = parser.parse_args(argv)
    passed = True
    with target(args) as server, ProcessPoolExecutor(1, get_context("spawn")) as process:
        for name in args.scenarios:
            figures = uvloop.run(run(name, server, args.seconds, process))
            results.append(args.results, {"version": results.VERSION} | figures)
            passed &= figures["passed"]
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
