"""Check that a gateway's time and memory grow no faster than its input, and that nothing leaks.

Time is the gateway's CPU time, so that other work on the machine hardly counts.
"""

import argparse
import asyncio
import contextlib
import random
import resource
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import orjson
import psutil
import uvloop

from bench import results
from bench.checkpoint import TOKENIZER
from bench.server import RESULTS, exit_on_sigterm, our_environment, serve, spawn, trunkline
from trunkline.bench.client import CHAT, Address, BadAnswer, Client, Json
from trunkline.bench.numbers import count
from trunkline.bench.text import common_words, prose
from trunkline.bench.workloads import chat_request
from trunkline.shared.checkpoint import resolve

FACTOR = 10
SLACK = 1.2  # two runs of one input differ by about this much
FLAT_MB = 2.0  # the most that the second half of the long run may add
_PATIENCE = 600.0  # seconds


def _chat(rng: random.Random, prompt: int = 48, tokens: int = 16, **fields: object) -> Json:
    messages = [{"role": "user", "content": prose(rng, prompt)}]
    return chat_request("default", messages, tokens) | fields


def _conversation(rng: random.Random, turns: int) -> Json:
    roles = ["user", "assistant"] * (turns // 2) + ["user"]
    return _chat(rng, messages=[{"role": role, "content": prose(rng, 50)} for role in roles])


def _object(rng: random.Random, size: int) -> Json:
    words = common_words()
    kinds: list[Json] = [{"type": "string"}, {"type": "integer"}, {"enum": rng.sample(words, 3)}]
    properties = {f"{rng.choice(words)}_{n}": kinds[n % len(kinds)] for n in range(size)}
    return {"type": "object", "properties": properties, "required": list(properties)[::2]}


def _tools(rng: random.Random, size: int) -> list[Json]:
    functions = (
        {"name": f"tool_{n}", "description": prose(rng, 12), "parameters": _object(rng, 3)}
        for n in range(size)
    )
    return [{"type": "function", "function": function} for function in functions]


def _with_schema(rng: random.Random, size: int) -> Json:
    named = {"name": "answer", "schema": _object(rng, size)}
    return _chat(rng, response_format={"type": "json_schema", "json_schema": named})


@dataclass(frozen=True)
class Case:
    usual: int
    requests: int
    body: Callable[[random.Random, int], Json]
    clients: int | None = 16  # None: as many as the size


CASES = {
    "prompt tokens": Case(3000, 256, _chat),
    "messages": Case(20, 640, _conversation),
    "new tools": Case(20, 160, lambda rng, size: _chat(rng, tools=_tools(rng, size))),
    "known tools": Case(
        20, 960, lambda rng, size: _chat(rng, tools=_tools(random.Random(0), size))
    ),
    "schema properties": Case(20, 640, _with_schema),
    "answer tokens": Case(100, 640, lambda rng, size: _chat(rng, tokens=size), clients=64),
    "connections": Case(512, 10240, lambda rng, _: _chat(rng, tokens=64), clients=None),
}


@dataclass(frozen=True)
class Gateway:
    address: Address
    process: psutil.Process

    def cpu_seconds(self) -> float:
        times = self.process.cpu_times()
        return times.user + times.system

    def megabytes(self, field: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6

    def forget_peak(self) -> None:
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")


@contextlib.contextmanager
def fresh_gateway(folder: str, log: Path) -> Iterator[Gateway]:
    with tempfile.TemporaryDirectory() as data:
        url = f"ipc://{data}/worker"
        worker = [sys.executable, "-m", "bench.paced", folder, url, "--step-ms=2"]
        flags = ["--tokenizer-worker-num=1", f"--worker-urls={url}", f"--data-dir={data}"]
        flags.append("--token-cache-mb=2")  # it grows to its limit by design; this is soon reached
        with (
            spawn(worker, log, our_environment()),
            serve(trunkline("gateway", folder, *flags), log, _PATIENCE) as server,
        ):
            (process,) = server.process.descendants("trunkline::gateway")
            yield Gateway(server.address, process)


async def _repeat(send: Callable[[], Awaitable[None]], times: int, clients: int) -> None:
    turns = iter(range(times))

    async def client() -> None:
        for _ in turns:
            await send()

    await asyncio.gather(*(client() for _ in range(clients)))


async def cost(gateway: Gateway, case: Case, size: int) -> tuple[float, float]:
    """CPU milliseconds for a request, or for one on each connection; and MB added at the peak."""
    rng, clients = random.Random(size), case.clients or size

    async def wave(size: int, requests: int, clients: int) -> None:
        async def send() -> None:
            (await client.request(CHAT, case.body(rng, size), limit=_PATIENCE)).require_ok()

        with contextlib.closing(Client(gateway.address)) as client:
            await _repeat(send, requests, clients)

    await wave(2, 16, 4)  # starts the threads and imports what is lazy
    gateway.forget_peak()
    seconds, megabytes = gateway.cpu_seconds(), gateway.megabytes()
    # Opening a connection costs too, so at either size each one carries a single request.
    waves = 1 if case.clients else max(case.requests // size, 1)
    for _ in range(waves):
        await wave(size, case.requests // waves, clients)
    seconds, megabytes = gateway.cpu_seconds() - seconds, gateway.megabytes("VmHWM") - megabytes
    return 1e3 * seconds / (case.requests if case.clients else waves), megabytes


def growth(folder: str, name: str, log: Path) -> Json:
    case, costs = CASES[name], []
    sizes = case.usual, FACTOR * case.usual
    for size in sizes:
        with fresh_gateway(folder, log) as gateway:
            costs.append(uvloop.run(cost(gateway, case, size)))
    figures: Json = {"case": name, "sizes": sizes}
    for unit, (usual, large) in zip(("cpu_ms", "added_mb"), zip(*costs, strict=True), strict=True):
        figures[unit] = round(usual, 2), round(large, 2)
        figures[f"{unit}_times"] = round(large / usual, 1)
    return figures | {
        "holds": max(figures["cpu_ms_times"], figures["added_mb_times"]) <= FACTOR * SLACK
    }


class Crowd:
    """Sends requests of every dialect, and leaves four in ten at some awkward moment."""

    def __init__(self, address: Address) -> None:
        self.client = Client(address)
        self.left = 0
        self._address = address
        self._rng = random.Random(0)

    async def send(self) -> None:
        path, body, status = self._request()
        if self._rng.random() < 0.4:
            await self._leave(path, body)
        elif (reply := await self.client.request(path, body, limit=_PATIENCE)).status != status:
            raise BadAnswer(f"{path} gave {reply.status}: {reply.body[:300]!r}")

    def _request(self) -> tuple[str, Json, int]:
        rng = self._rng
        body = _chat(rng, tokens=8, stream=rng.random() < 0.7)
        text = body["messages"][0]["content"]
        short = {"max_tokens": 8, "max_output_tokens": 8, "stream": body["stream"]}
        return rng.choice(
            [
                (CHAT, body, 200),
                (CHAT, body | {"n": 2, "stop": ["no such text"]}, 200),
                (CHAT, body | {"tools": _tools(random.Random(rng.randrange(8)), 2)}, 200),
                (CHAT, body | {"temperature": -1}, 400),
                ("/v1/completions", short | {"prompt": text}, 200),
                ("/v1/messages", body, 200),
                ("/v1/responses", short | {"input": text, "store": rng.random() < 0.1}, 200),
                ("/generate", {"text": text, "sampling_params": {"max_new_tokens": 8}}, 200),
            ]
        )

    async def _leave(self, path: str, body: Json) -> None:
        """Inside the body, before any answer, or after its first bytes."""
        self.left += 1
        moment = self._rng.choice(("sending", "waiting", "reading"))
        if body.get("stream"):
            body = body | {"max_tokens": 1000, "max_output_tokens": 1000}
        data = orjson.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: bench\r\nContent-Length: {len(data)}\r\n\r\n"
        reader, writer = await asyncio.open_connection(self._address.host, self._address.port)
        writer.write(head.encode() + (data[:20] if moment == "sending" else data))
        await (reader.read(1) if moment == "reading" else asyncio.sleep(0.002))
        writer.transport.abort()


async def endurance(gateway: Gateway, requests: int) -> Json:
    crowd, megabytes = Crowd(gateway.address), [round(gateway.megabytes(), 1)]
    files = gateway.process.num_fds()
    for _ in range(10):
        await _repeat(crowd.send, requests // 10, 64)
        megabytes.append(round(gateway.megabytes(), 1))
    crowd.client.close()
    await asyncio.sleep(1)
    client = Client(gateway.address)
    running = (await client.request("/load", limit=_PATIENCE)).json()["server_load"]
    client.close()
    return {
        "case": "endurance",
        "requests": requests // 10 * 10,
        "disconnects": crowd.left,
        "mb_at_each_tenth": megabytes,
        "files_added": gateway.process.num_fds() - files,
        "left_running": running,
        "holds": megabytes[-1] - megabytes[5] <= FLAT_MB and not running,
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.growth", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default=TOKENIZER, help="a Hub name or a folder; needs no weights")
    add("--cases", nargs="+", choices=[*CASES, "endurance"], default=[*CASES, "endurance"])
    add("--requests", type=count, default=100_000, help="in the endurance run")
    add("--results", type=Path, default=RESULTS / "growth.jsonl")
    args = parser.parse_args()
    exit_on_sigterm()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    folder, log = resolve(args.model, None, weights=False), args.results.with_suffix(".log")
    holds = True
    for name in args.cases:
        if name in CASES:
            figures = growth(folder, name, log)
        else:
            with fresh_gateway(folder, log) as gateway:
                figures = uvloop.run(endurance(gateway, args.requests))
        results.append(args.results, {"version": results.VERSION} | figures)
        holds &= figures["holds"]
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
