"""A server with two API keys, one to load it and one to watch it: started here, or already up."""

import argparse
import asyncio
import contextlib
import random
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from bench.server import RESULTS, Process, ServerFailed, exit_on_sigterm, serve, trunkline
from trunkline.bench.client import Address, Client, Json, Reply
from trunkline.bench.endpoint import Endpoint
from trunkline.bench.numbers import positive
from trunkline.bench.text import prose
from trunkline.bench.workloads import chat_request

COMPLETIONS = "/v1/completions"


@dataclass(frozen=True)
class Target:
    hog: Address  # with key A
    other: Address  # with key B
    process: Process | None = None

    async def ask(self, path: str, body: Json | None = None) -> Reply:
        with contextlib.closing(Client(self.other)) as client:
            reply = await client.request(path, body, limit=120)
        reply.require_ok()
        return reply

    async def dashes(self) -> int:
        """The longest token that a row of dashes begins with."""
        reply = await self.ask("/tokenize", {"prompt": "-" * 64, "add_special_tokens": False})
        return int(reply.json()["tokens"][0])

    async def restarts(self) -> int:
        return await self._total("trunkline_restarts_total")

    async def settle(self) -> None:
        """Wait, for a while, until the workers have let go of earlier requests."""
        for _ in range(150):
            if not await self._total("trunkline_worker_(?:running|queued)_requests"):
                return
            await asyncio.sleep(0.2)

    def peak_mib(self) -> dict[str, int]:
        """The most resident memory of any gateway, and of any worker, since the last call."""
        peaks: dict[str, int] = {}
        for kind in ("gateway", "worker") if self.process else ():
            assert self.process
            for child in self.process.descendants(f"trunkline::{kind}-"):
                with contextlib.suppress(OSError):
                    status = Path(f"/proc/{child.pid}/status").read_text()
                    for kib in re.findall(r"VmHWM:\s*(\d+)", status):
                        peaks[kind] = max(peaks.get(kind, 0), int(kib) >> 10)
                    Path(f"/proc/{child.pid}/clear_refs").write_text("5")
        return peaks

    async def _total(self, metric: str) -> int:
        text = (await self.ask("/metrics")).body.decode()
        return round(sum(map(float, re.findall(rf"^{metric}\S* (\S+)$", text, re.MULTILINE))))


def object_schema(rng: random.Random, properties: int) -> Json:
    names = [f"p{rng.getrandbits(40):x}" for _ in range(properties)]
    fields = {name: {"type": "integer"} for name in names}
    return {"type": "object", "properties": fields, "required": names}


def small_request(rng: random.Random, properties: int = 0) -> Json:
    """A short streamed chat. With `properties`, it has a schema that no server has seen."""
    body = chat_request("default", [{"role": "user", "content": prose(rng, 16)}], 4)
    if properties:
        named = {"name": "answer", "schema": object_schema(rng, properties)}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    return body


def add_server_flags(parser: argparse.ArgumentParser, name: str) -> None:
    add = parser.add_argument
    add("server", help="a model to serve on the CPU, or the http:// URL of a server that is up")
    add("--keys", nargs=2, default=["key-a", "key-b"], metavar=("A", "B"))
    add("--cap-gib", type=positive, default=3, help="the memory of each process that it starts")
    add("--ours", default="", metavar="FLAGS", help="for trunkline serve: --ours='--dp-size 2'")
    add("--results", type=Path, default=RESULTS / f"{name}.jsonl")


@contextlib.contextmanager
def target(args: argparse.Namespace) -> Iterator[Target]:
    first, second = args.keys
    if args.server.startswith("http://"):
        yield Target(Endpoint(args.server, first).address, Endpoint(args.server, second).address)
        return
    exit_on_sigterm()
    flags = ["--device", "cpu", "--max-total-tokens", "262144", "--api-key", first, second]
    recipe = trunkline("serve", args.server, *flags, *shlex.split(args.ours))
    # All writable memory, touched or not. A cap on addresses would count torch's libraries too.
    capped = ("prlimit", f"--data={int(args.cap_gib * 2**30)}", *recipe.command)
    try:
        log = args.results.with_suffix(".log")
        with serve(replace(recipe, command=capped), log, 300, first) as server:
            yield Target(server.address, replace(server.address, key=second), server.process)
    except ServerFailed as error:
        raise SystemExit(str(error)) from None
