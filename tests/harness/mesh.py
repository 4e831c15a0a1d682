"""Pools in the test's own event loop, against toy worker processes."""

import asyncio
import functools
import inspect
import multiprocessing
import os
import tempfile
import time
from array import array
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL

import msgspec
import uvloop

from tests.harness.toy_worker import Toy, next_token, serve
from trunkline.gateway.pool.pool import Pool
from trunkline.gateway.pool.routing import Route
from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import Finish, Job
from trunkline.shared.metrics import GatewayMetrics
from trunkline.shared.settings.pool import PoolSettings


async def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {inspect.getsource(condition)}"
        await asyncio.sleep(0.01)
    return result


def states(pool):
    return [worker.state for worker in pool.workers()]


class Answer:
    """A listener that holds the pool to its contract."""

    def __init__(
        self, pool, prompt=(1, 2, 3), tokens=20, route=None, seed=0, salt=b"", tenant="", **sampling
    ):
        self.prompt, self.seed, self.wanted = list(prompt), seed, tokens
        self.tokens, self.logprobs, self.calls = [], [], []
        self.reason = self.error = self.cached = None
        self.flushed = True
        self.done = asyncio.Event()
        packed = array("i", prompt).tobytes()
        job = Job(
            packed, len(prompt), Sampling(tokens, seed, **sampling), cache_salt=salt, tenant=tenant
        )
        self.state = pool.submit(job, self, route or Route())

    def accepted(self):
        self.calls.append("accepted")

    def prompt_logprobs(self, logprobs):
        self.calls.append("prompt_logprobs")

    def token(self, token, logprob):
        self.flushed = False
        self.tokens.append(token)
        self.logprobs.append(logprob)

    def finished(self, reason, cached_tokens):
        self.calls.append("finished")
        self.reason, self.cached = reason, cached_tokens

    def failed(self, error):
        self.calls.append("failed")
        self.error = error

    def flush(self):
        self.flushed = True
        if self.reason or self.error:
            self.done.set()

    def expected(self):
        tokens = list(self.prompt)
        for _ in range(self.wanted):
            tokens.append(next_token(self.seed, len(tokens), tokens[-1]))
        return tokens[len(self.prompt) :]

    async def end(self):
        await asyncio.wait_for(self.done.wait(), 60)
        return self

    async def whole(self):
        """Wait for the end, and check that no token is repeated or missing."""
        await self.end()
        assert self.error is None, self.error.message
        assert self.tokens == self.expected()
        assert self.reason == Finish.LENGTH
        assert [call for call in self.calls if call != "prompt_logprobs"] == [
            "accepted",
            "finished",
        ]
        return self


async def all_whole(answers):
    for answer in answers:
        await answer.whole()


class ToyProcess:
    def __init__(self, toy):
        self.toy, self.url = toy, toy.endpoint
        self.start()

    def start(self, **changes):
        self.toy = msgspec.structs.replace(self.toy, **changes)
        context = multiprocessing.get_context("forkserver")  # imports would take 0.4 s a toy
        context.set_forkserver_preload([serve.__module__])
        encoded = msgspec.json.encode(self.toy)
        self.process = context.Process(target=serve, args=(encoded,), daemon=True)
        self.process.start()

    def kill(self):
        self.signal(SIGKILL)
        self.process.join()

    def signal(self, number):
        if self.process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def jobs(self):
        """Those that it has accepted, also before a restart."""
        path = Path(self.toy.journal)
        lines = path.read_bytes() if path.exists() else b""
        whole, _, _ = lines.rpartition(b"\n")  # the last may be half written
        return msgspec.json.Decoder(Job).decode_lines(whole)

    @property
    def exit_code(self):
        return self.process.exitcode


class Mesh:
    def __init__(self, folder):
        self.folder = folder
        self.workers, self.pools, self.tasks = [], [], []
        self.metrics = GatewayMetrics()

    def worker(self, endpoint=None, **options):
        endpoint = endpoint or f"ipc://{self.folder}/{len(self.workers)}"
        self.workers.append(ToyProcess(Toy(endpoint, **options)))
        return self.workers[-1]

    def split(self, prefill, decode, **options):
        """Workers of each role, with journals. Their pages are nowhere: toys recompute."""
        made = {"prefill": [], "decode": []}
        for role in ["prefill"] * prefill + ["decode"] * decode:
            name = f"{self.folder}/{len(self.workers)}"
            pages_at = f"ipc://{name}.pages" if role == "prefill" else ""
            own = {"role": role, "pages_at": pages_at, "journal": f"{name}.jobs"}
            made[role].append(self.worker(**own | options))
        return made["prefill"], made["decode"]

    async def pool(self, *workers, wait=True, **settings):
        urls = [worker.url for worker in workers]
        pool = Pool(PoolSettings(**settings), urls, len(self.pools), "words", self.metrics)
        self.pools.append(pool)
        await pool.start()
        if wait:
            await until(lambda: states(pool) == ["ready"] * len(workers))
        return pool

    def supervise(self):
        """Restart workers that exit. Returns the list of their deaths, which grows."""
        deaths = []

        async def restart():
            while True:
                for worker in self.workers:
                    if worker.exit_code is not None:
                        deaths.append(worker.url)
                        worker.start()
                await asyncio.sleep(0.02)

        self.tasks.append(asyncio.create_task(restart()))
        return deaths

    async def close(self):
        for task in self.tasks:
            task.cancel()
        for worker in self.workers:
            worker.kill()
        for pool in self.pools:
            await pool.close()


def with_mesh(test):
    """Run an async test, whose first parameter is a `Mesh`, on the gateways' own kind of loop."""

    async def run(**fixtures):
        escaped = []
        asyncio.get_running_loop().set_exception_handler(lambda _, event: escaped.append(event))
        with tempfile.TemporaryDirectory() as folder:  # short enough for a socket's path
            mesh = Mesh(folder)
            try:
                await test(mesh, **fixtures)
            finally:
                await mesh.close()
                assert not escaped

    @functools.wraps(test)
    def wrapper(**fixtures):
        uvloop.run(run(**fixtures))

    signature = inspect.signature(test)
    wrapper.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return wrapper
