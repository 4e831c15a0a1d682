"""The time to send a prompt's pages to a decode worker: `python -m bench.kv_transfer FOLDER`.

Two processes on one device each run a worker's engine, with no gateway. For each transport, the
clock runs from the resumed job's arrival until its pages are cached, and until its next token.
Every transfer is verified by a checksum of the pages.
"""

import argparse
import gc
import hashlib
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any

import msgspec
import numpy as np
import torch

from bench.server import ROOT
from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import Job
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.pages import PAGE_SIZE
from trunkline.shared.settings import Settings
from trunkline.shared.settings.disaggregation import DisaggregationSettings
from trunkline.shared.settings.engine import EngineSettings
from trunkline.shared.settings.pool import PoolSettings
from trunkline.shared.transport.keys import make_key_pair
from trunkline.workers.build import build_engine, build_grammars, build_rank
from trunkline.workers.engine.engine import Engine
from trunkline.workers.features.kv_transfer.build import build_kv_transfer
from trunkline.workers.features.rank import Rank
from trunkline.workers.loop import IDLE_WAIT, POLL_WAIT
from trunkline.workers.parallel.group import Group
from trunkline.workers.scheduler.request import Request

# By name: the decode worker's --disaggregation-transfer-backend, and whether both have keys.
TRANSPORTS = {"cuda_ipc": ("cuda_ipc", True), "tcp": ("tcp", True), "tcp_no_keys": ("tcp", False)}


class Side:
    """An engine, and as much of the step loop as it needs."""

    def __init__(self, engine: Engine, rank: Rank) -> None:
        self.engine = engine
        self.bell = threading.Event()
        self._runs = rank.cache.runs
        self._stepped = 0.0  # when the last step began
        for feature in engine.features:
            feature.wake = self.bell.set

    def turn(self) -> bool:
        """Whether it produced a token."""
        if not self.engine.runnable:
            self.bell.wait(IDLE_WAIT if self.engine.idle else POLL_WAIT)
            self.bell.clear()
        self._stepped = time.perf_counter()
        return any(output.tokens for output in self.engine.step().values())

    def run(self, job: Job) -> tuple[float, float, float]:
        """Milliseconds until its pages have come, until its token, and of the longest turn that
        the loop took before the pages came."""
        engine, came = self.engine, 0.0
        before = engine.load().transferred_pages
        start = time.perf_counter()
        engine.submit("gateway", 0, job)
        longest, done = time.perf_counter() - start, False
        while not done:
            done = self.turn()
            if engine.load().transferred_pages == before:
                longest = max(longest, time.perf_counter() - self._stepped)
            elif not came:
                came = self._stepped - start
        return 1e3 * came, 1e3 * (time.perf_counter() - start), 1e3 * longest

    def checksum(self, prompt: bytes) -> str:
        """Of the prompt's cached pages."""
        pool, total = self.engine.scheduler.pool, hashlib.sha256()
        tokens = np.frombuffer(prompt, np.int32)
        salt = Request(0, "", 0, Job(prompt, len(tokens), Sampling(1, 0)), tokens).salt
        pages = pool.path(pool.match(tokens, salt)[0])
        assert len(pages) == len(tokens) // PAGE_SIZE
        for plane in (plane for run in self._runs for plane in run):
            words = plane[pages].view(torch.int32).long()
            places = torch.arange(1, words.shape[1] + 1, device=words.device)
            total.update((words * places).sum(1).cpu().numpy().tobytes())
        return total.hexdigest()


@dataclass(frozen=True)
class Prefiller:
    """The prefill worker's process."""

    process: subprocess.Popen[str]

    def prefill(self, prompt: bytes) -> Any:
        """Returns its `addresses` with keys and without, the `ms` it took, and a `checksum`."""
        assert self.process.stdin and self.process.stdout
        print(prompt.hex(), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            raise SystemExit("The prefill worker has ended.")
        return json.loads(line)


def make_launch(folder: str, device: str, tokens: int, scratch: str, **engine: Any) -> WorkerLaunch:
    settings = Settings(
        engine=EngineSettings(max_total_tokens=tokens, max_running_requests=64, **engine),
        pool=PoolSettings(worker_secret_key=make_key_pair().secret),
    )
    return WorkerLaunch(settings, folder, 0, "tcp://127.0.0.1:1", device=device, folder=scratch)


@contextmanager
def prefiller(launch: WorkerLaunch) -> Iterator[Prefiller]:
    command = [sys.executable, "-c", "import bench.kv_transfer as this; this.serve_prefill()"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT) as process:
        try:
            print(msgspec.json.encode(launch).decode(), file=process.stdin, flush=True)
            yield Prefiller(process)
        finally:
            process.kill()


@contextmanager
def decoder(launch: WorkerLaunch, rank: Rank, transport: str) -> Iterator[Side]:
    feature = build_kv_transfer(_as(launch, "decode", *TRANSPORTS[transport]), rank)
    engine = build_engine(replace(rank, features=(feature,)), build_grammars(launch, rank))
    with closing(engine):
        yield Side(engine, rank)


def resumed(prompt: bytes, prefilled: Any, transport: str) -> Job:
    """What a gateway sends on, with any token for the first."""
    address = prefilled["addresses"][not TRANSPORTS[transport][1]]
    tokens = prompt + np.int32(1).tobytes()
    return Job(tokens, len(prompt) // 4, Sampling(2, 0), resumed=True, pages_from=address)


def random_prompt(tokens: int, vocab_size: int) -> bytes:
    return np.random.default_rng().integers(vocab_size, size=tokens, dtype=np.int32).tobytes()


@torch.inference_mode()
def serve_prefill() -> None:
    """The prefill worker's main. A launch comes on standard input, and then prompts."""
    launch = msgspec.json.decode(sys.stdin.readline(), type=WorkerLaunch)
    rank = build_rank(launch, Group.single())
    features = [
        build_kv_transfer(_as(launch, "prefill", backend, keys), rank)
        for backend, keys in (("auto", True), ("tcp", False))
    ]
    engine = build_engine(replace(rank, features=tuple(features)), build_grammars(launch, rank))
    side, lines = Side(engine, rank), SimpleQueue[str]()
    gc.freeze()

    def listen() -> None:
        for line in sys.stdin:
            lines.put(line)
            side.bell.set()
        lines.put("")

    threading.Thread(target=listen, daemon=True).start()
    while True:
        side.turn()
        if lines.empty():
            continue
        if not (prompt := bytes.fromhex(lines.get())):
            return
        _, ms, _ = side.run(Job(prompt, len(prompt) // 4, Sampling(1, 0)))
        addresses = [feature.address for feature in features]
        report = {"addresses": addresses, "ms": ms, "checksum": side.checksum(prompt)}
        print(json.dumps(report), flush=True)


def measure(
    sender: Prefiller, side: Side, transport: str, prompts: list[bytes]
) -> dict[str, float]:
    """Medians, without the first prompt, which also pays for the handshake."""
    samples = []
    for prompt in prompts:
        prefilled = sender.prefill(prompt)
        samples.append((prefilled["ms"], *side.run(resumed(prompt, prefilled, transport))))
        load = side.engine.load()
        if load.failed_handshakes or load.failed_transfers:
            raise SystemExit(f"A transfer by {transport} failed.")
        if side.checksum(prompt) != prefilled["checksum"]:
            raise SystemExit(f"The pages that came by {transport} differ from those sent.")
    names = "recompute_ms", "pages_ms", "next_token_ms", "longest_turn_ms"
    columns = zip(names, zip(*samples[1:], strict=True), strict=True)
    return {name: round(statistics.median(column), 1) for name, column in columns}


def _as(launch: WorkerLaunch, role: Any, backend: Any, keys: bool) -> WorkerLaunch:
    split = DisaggregationSettings(
        disaggregation_mode=role, disaggregation_transfer_backend=backend
    )
    pool = launch.settings.pool if keys else PoolSettings()
    return msgspec.structs.replace(
        launch, settings=replace(launch.settings, disaggregation=split, pool=pool)
    )


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--transports", nargs="+", choices=TRANSPORTS, default=list(TRANSPORTS))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        launch = make_launch(args.folder, args.device, args.tokens + 2048, scratch)
        with prefiller(launch) as sender:
            rank = build_rank(launch, Group.single())
            size = args.tokens // PAGE_SIZE * rank.cache.layout.page_bytes
            gc.freeze()
            for transport in args.transports:
                prompts = [
                    random_prompt(args.tokens, rank.vocab_size) for _ in range(1 + args.repeats)
                ]
                with decoder(launch, rank, transport) as side:
                    figures = measure(sender, side, transport, prompts)
                what = {"transport": transport, "tokens": args.tokens, "megabytes": size // 10**6}
                print(json.dumps(what | figures), flush=True)


if __name__ == "__main__":
    main()
