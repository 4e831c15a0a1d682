"""Sends a workload from several processes, in a closed or an open loop."""

import asyncio
import gc
import itertools
import math
import multiprocessing
import random
import resource
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection

import msgspec
import uvloop

from trunkline.bench.client import CHAT, FAILURES, Address, Client, Json, Reply
from trunkline.bench.samples import Sample, Summary, Window, summarize, take_pooled, take_sample
from trunkline.bench.workloads import Requests, Workload, check_text

FORK = multiprocessing.get_context("fork")
NOT_YET = Window(math.inf, math.inf)
ALWAYS = Window(0.0, math.inf)
LEAST_RAMP_SECONDS = 1.0
OPEN_RAMP_SECONDS = 3.0
WARM_UP_TOKENS = 32  # of each answer before a counted run
MOST_IN_FLIGHT = 2048  # of an open loop, per process
MOST_ERRORS = 1000  # per process; then it gives up


@dataclass(frozen=True)
class Target:
    address: Address
    model: str = "default"
    processes: int = 4
    patience: float = 60.0  # the most seconds for a run's ramp-up and tail, or a counted run
    path: str = CHAT
    reword: Callable[[Json], Json] | None = None  # changes each body for this server


class Clock:
    """One window for all client processes. It opens when the last of them has ramped up."""

    def __init__(self, processes: int, seconds: float, patience: float) -> None:
        self.began = time.monotonic()
        self.deadline = self.began + seconds + patience
        self._seconds = seconds
        self._ramped = FORK.RawArray("d", [math.inf] * processes)
        self._window = NOT_YET if seconds else ALWAYS

    def ramped(self, process: int, ramp: float = LEAST_RAMP_SECONDS) -> None:
        self._ramped[process] = max(time.monotonic(), self.began + ramp)

    def window(self) -> Window:
        if self._window is NOT_YET and (opens := max(self._ramped)) < math.inf:
            self._window = Window(opens, opens + self._seconds)
        return self._window

    def running(self) -> bool:
        return time.monotonic() < min(self.window().closes, self.deadline)


@dataclass
class Harvest:
    samples: list[Sample] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    cpu: float = 0.0


class Sender:
    """One process's share of a workload."""

    def __init__(self, target: Target, load: Workload, seed: str, clock: Clock, index: int) -> None:
        self.harvest = Harvest()
        self._load, self._clock, self._index = load, clock, index
        self._client, self._path, self._reword = Client(target.address), target.path, target.reword
        self._requests = Requests(load, target.model, f"{seed} {index}")
        self._arrivals = random.Random(f"arrivals {seed} {index}")
        self._turnover = -1  # answers still to come before this process has ramped up

    async def counted(self, clients: int, requests: int) -> None:
        conversations = iter(range(math.ceil(requests / self._load.turns)))

        async def user() -> None:
            for done, _ in enumerate(conversations):
                await self._converse(check=done == 0)

        await asyncio.gather(*(user() for _ in range(clients)))

    async def timed(self, clients: int) -> None:
        """Starts as if it had long been running, so that answers do not all end in one wave."""
        self._turnover = clients

        async def user() -> None:
            await self._send(self._requests.remainder(), check=False, measured=not self._load.again)
            for done in itertools.takewhile(lambda _: self._going(), itertools.count()):
                await self._converse(check=done == 0)

        await asyncio.gather(*(user() for _ in range(clients)))

    async def poisson(self, rate: float) -> None:
        flying: set[asyncio.Task[None]] = set()
        due = time.monotonic()
        for arrival in itertools.count():
            due += self._arrivals.expovariate(rate / self._load.turns)
            if due >= self._clock.window().closes:
                break
            await asyncio.sleep(min(due, self._clock.deadline) - time.monotonic())
            if len(flying) >= MOST_IN_FLIGHT:
                self.harvest.errors.append(f"more than {MOST_IN_FLIGHT} requests in flight")
            if len(flying) >= MOST_IN_FLIGHT or not self._going():
                break
            task = asyncio.create_task(self._converse(check=arrival % 64 == 0, due=due))
            flying.add(task)
            task.add_done_callback(flying.discard)
        await asyncio.gather(*flying)

    def _going(self) -> bool:
        return self._clock.running() and len(self.harvest.errors) < MOST_ERRORS

    async def _converse(self, *, check: bool, due: float = math.inf) -> None:
        history = None
        for turns_left in reversed(range(self._load.turns)):
            body = self._requests.next(history)
            if self._load.again:
                await self._send(body, check=False, measured=False)
                body, due = self._requests.again(body), math.inf
            reply = await self._send(body, check=check, due=due)
            if reply is None or not turns_left or not self._going():
                return
            history = [*body["messages"], {"role": "assistant", "content": reply.text()}]
            due = math.inf

    async def _send(
        self, body: Json, *, check: bool, due: float = math.inf, measured: bool = True
    ) -> Reply | None:
        try:
            limit = self._clock.deadline - time.monotonic()
            if limit <= 0:
                raise TimeoutError("the run's time limit has passed")
            body = self._reword(body) if self._reword else body
            reply = await self._client.request(self._path, body, limit=limit)
            reply.require_ok()
            reply.start = min(reply.start, due)  # a late client must not hide a queue
            if self._load.texts:
                sample = take_pooled(reply, self._clock.window(), self._load.texts)
            else:
                sample = take_sample(reply, self._clock.window())
                if check or self._load.turns > 1:
                    check_text(reply, sample.tokens, self._load, body)
        except FAILURES as error:
            self.harvest.errors.append(repr(error)[:400])
            if self._going():
                await asyncio.sleep(0.02)
            return None
        finally:
            self._turnover -= 1
            if self._turnover == 0:
                self._clock.ramped(self._index)
        if measured:
            self.harvest.samples.append(sample)
        return reply


@dataclass(frozen=True)
class Share:
    load: Workload
    seed: str
    send: Callable[[Sender], Awaitable[None]]


def _client_process(
    target: Target, share: Share, clock: Clock, index: int, pipe: Connection
) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends this
    gc.disable()  # a collection would show as a gap in every stream
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2 * MOST_IN_FLIGHT), most_files))
    sender = Sender(target, share.load, share.seed, clock, index)

    async def send() -> None:
        await share.send(sender)

    uvloop.run(send())
    sender.harvest.cpu = time.process_time() / (time.monotonic() - clock.began)
    pipe.send_bytes(msgspec.json.encode(sender.harvest))


def _harvest(target: Target, shares: Sequence[Share], clock: Clock) -> list[Harvest]:
    children, harvests = [], []
    try:
        for index, share in enumerate(shares):
            ours, theirs = FORK.Pipe(duplex=False)
            child = FORK.Process(target=_client_process, args=(target, share, clock, index, theirs))
            child.start()
            theirs.close()
            children.append((child, ours))
        for _, pipe in children:
            try:
                if not pipe.poll(max(clock.deadline - time.monotonic(), 0) + 5):
                    raise EOFError
                harvests.append(msgspec.json.decode(pipe.recv_bytes(), type=Harvest))
            except EOFError:
                harvests.append(Harvest(errors=["a client process died or hung"]))
    finally:
        for child, pipe in children:
            child.kill()
            child.join()
            pipe.close()
    return harvests


def _summarize(harvests: list[Harvest], window: Window | None) -> Summary:
    samples = [sample for harvest in harvests for sample in harvest.samples]
    errors = [error for harvest in harvests for error in harvest.errors]
    summary = summarize(samples, errors, window)
    summary.client_cpu = round(max(harvest.cpu for harvest in harvests), 2)
    return summary


def _divide(total: int, parts: int) -> list[int]:
    return [len(range(part, total, parts)) for part in range(parts)]


def closed_loop(target: Target, load: Workload, seed: str, seconds: float, scale: float) -> Summary:
    """A window of `seconds` at a steady load, or if that is 0, `scale` times the usual requests."""

    def shares(load: Workload, seed: str, scale: float) -> list[Share]:
        processes = min(target.processes, load.clients)
        requests = _divide(max(load.clients, round(load.requests * scale)), processes)

        def share(clients: int, requests: int) -> Share:
            return Share(
                load, seed, lambda s: s.timed(clients) if seconds else s.counted(clients, requests)
            )

        return list(map(share, _divide(load.clients, processes), requests))

    if not seconds:
        brief = replace(load, max_tokens=min(load.max_tokens, WARM_UP_TOKENS))
        warm_up = shares(brief, f"warm-up {seed}", 0)
        _harvest(target, warm_up, Clock(len(warm_up), 0, target.patience))
    main = shares(load, seed, scale)
    beside = shares(load.beside, f"beside {seed}", scale) if load.beside else []
    clock = Clock(len(main + beside), seconds, target.patience)
    harvests = _harvest(target, main + beside, clock)
    window = clock.window() if seconds else None
    summary = _summarize(harvests[: len(main)], window)
    if beside:
        summary.beside = _summarize(harvests[len(main) :], window)
    return summary


def open_loop(target: Target, load: Workload, seed: str, seconds: float, rate: float) -> Summary:
    """Poisson arrivals at `rate` requests a second, however slow the answers."""
    shares = [Share(load, seed, lambda s: s.poisson(rate / target.processes))] * target.processes
    clock = Clock(len(shares), seconds, target.patience)
    for process in range(len(shares)):
        clock.ramped(process, OPEN_RAMP_SECONDS)
    return _summarize(_harvest(target, shares, clock), clock.window())
