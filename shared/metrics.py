"""The numbers that gateways count, kept where every gateway of the host can read them.

Each gateway adds to its own array of doubles in a memory-mapped file, and a scrape sums the files.
Counting therefore takes no lock and no system call, and totals survive a gateway's death.
"""

import fcntl
import itertools
import mmap
import operator
import os
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias, get_args

import orjson

from trunkline.protocol.wire import Load, WorkerInfo
from trunkline.shared.buckets import ALL_SECONDS, ALL_TOKENS

Outcome: TypeAlias = Literal["stop", "length", "abort", "error"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
STATUSES = range(100, 600)
# A gateway reports one of the first four itself. It is "waiting" while it has no worker.
Health: TypeAlias = Literal["starting", "ready", "waiting", "draining", "stalled", "down"]
_HEALTHS: tuple[Health, ...] = get_args(Health)
_STALLED_AFTER = 3.0  # seconds without a beat
_RECENT_BEATS = 20  # ten seconds


class Histogram(NamedTuple):
    """In a gateway's array: a count for each bound, one for the rest, and the sum."""

    start: int
    bounds: tuple[float, ...]

    @property
    def end(self) -> int:
        return self.start + len(self.bounds) + 2

    def cumulative(self, values: Sequence[float], bounds: Iterable[float]) -> list[float]:
        """The counts up to each of some of its bounds, and then the count of all."""
        counts = list(itertools.accumulate(values[self.start : self.end - 1]))
        return [*(counts[bisect_left(self.bounds, bound)] for bound in bounds), counts[-1]]


# Positions in a gateway's array. The gauges come first; they die with their gateway.
IN_FLIGHT, RUNNING, QUEUED, HELD, OUTPUT_RATE, RECENT_PROMPT, RECENT_CACHED, _GAUGES = range(8)
PROMPT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS, PREEMPTIONS, FAILOVERS = range(_GAUGES, _GAUGES + 5)
# Tokens as they pass, where those above wait for their generation's end.
LIVE_PROMPT_TOKENS, LIVE_OUTPUT_TOKENS, BY_OUTCOME = range(FAILOVERS + 1, FAILOVERS + 4)
FIRST_TOKEN = Histogram(BY_OUTCOME + len(OUTCOMES), ALL_SECONDS)
INTER_TOKEN = Histogram(FIRST_TOKEN.end, ALL_SECONDS)  # each generation's mean
TOKEN_GAP = Histogram(INTER_TOKEN.end, ALL_SECONDS)  # each token's own
DURATION = Histogram(TOKEN_GAP.end, ALL_SECONDS)
QUEUE = Histogram(DURATION.end, ALL_SECONDS)
PREFILL = Histogram(QUEUE.end, ALL_SECONDS)
DECODE = Histogram(PREFILL.end, ALL_SECONDS)
INFERENCE = Histogram(DECODE.end, ALL_SECONDS)  # prefill and decode
PROMPT_LENGTH = Histogram(INFERENCE.end, ALL_TOKENS)
OUTPUT_LENGTH = Histogram(PROMPT_LENGTH.end, ALL_TOKENS)
LONGEST_OUTPUT = Histogram(OUTPUT_LENGTH.end, ALL_TOKENS)
BY_STATUS = LONGEST_OUTPUT.end
# The rest describes the file's last owner.
_INDEX = BY_STATUS + len(STATUSES)
_PID, _HEALTH, _LAST_BEAT, _LENGTH = range(_INDEX + 1, _INDEX + 5)
_BYTES = 8 * _LENGTH

_RESTARTS_FILE = "restarts.json"


class WorkerSample(NamedTuple):
    url: str
    name: str  # the same after a restart of the whole server
    up: bool
    load: Load
    info: WorkerInfo | None

    @property
    def total_pages(self) -> int:
        return self.info.total_pages if self.info else 0


class Demand(NamedTuple):
    """A gateway's sequences. Each choice of a request is one."""

    running: int = 0
    queued: int = 0  # in a worker or in the gateway
    held: int = 0  # those of the queued that no worker has, and so none reports
    running_adapters: tuple[str, ...] = ()
    queued_adapters: tuple[str, ...] = ()


class GatewaySample(NamedTuple):
    number: int  # its index among the host's gateways
    pid: int
    health: Health
    values: list[float]  # its predecessors' counts included


class Generated(NamedTuple):
    """One generation that has ended, all of its choices together."""

    request_id: str
    outcome: Outcome
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    seconds: float  # from its arrival to its end
    first_token_seconds: float | None  # from its arrival; None if no token came
    admitted_seconds: float | None = None  # from its arrival until a worker began to run it
    lengths: Sequence[tuple[int, int]] = ()  # of each choice's prompt and output
    preemptions: int = 0


class GatewayMetrics:
    """One gateway's counters. Call them from its event loop only."""

    def __init__(self, folder: str | None = None, index: int = 0, per_token: bool = False) -> None:
        self.per_token = per_token  # whether generations are to call `streamed`
        self._folder = Path(folder) if folder else None
        descriptor = _claim_file(self._folder) if self._folder else -1
        self._values = memoryview(mmap.mmap(descriptor, _BYTES)).cast("d")
        for gauge in range(_GAUGES):
            self._values[gauge] = 0
        self._values[_INDEX], self._values[_PID] = index, os.getpid()
        self._recent: deque[tuple[float, ...]] = deque(maxlen=_RECENT_BEATS + 1)
        self._adapters: tuple[Sequence[str], ...] = ((), ())  # as the other gateways see them
        # Workers keep no metrics. The pool sets this to report the load that they send it.
        self.workers: Callable[[], Iterable[WorkerSample]] = tuple
        self.demand: Callable[[], Demand] = Demand
        self.on_generated: Callable[[Generated], None] | None = None
        self.beat("starting")

    def beat(self, health: Health) -> None:
        """Show the host's other gateways that this one's loop turns, and update the gauges."""
        values = self._values
        values[_HEALTH] = _HEALTHS.index(health)
        values[_LAST_BEAT] = time.monotonic()
        tracked = (_LAST_BEAT, LIVE_OUTPUT_TOKENS, PROMPT_TOKENS, CACHED_TOKENS)
        self._recent.append(tuple(values[position] for position in tracked))
        seconds, output, prompt, cached = map(operator.sub, self._recent[-1], self._recent[0])
        values[OUTPUT_RATE] = output / seconds if seconds else 0
        values[RECENT_PROMPT], values[RECENT_CACHED] = prompt, cached
        self._publish_demand()

    def request_began(self) -> None:
        self._values[IN_FLIGHT] += 1

    def request_ended(self, status: int) -> None:
        values = self._values
        values[IN_FLIGHT] -= 1
        values[BY_STATUS + status - STATUSES.start] += 1

    def first_token(self, seconds: float, prompt_tokens: int, output_tokens: int) -> None:
        """A generation's first tokens came, this long after its arrival."""
        self._observe(FIRST_TOKEN, seconds)
        self._values[LIVE_PROMPT_TOKENS] += prompt_tokens
        self._values[LIVE_OUTPUT_TOKENS] += output_tokens

    def streamed(self, tokens: int, gap: float) -> None:
        """Later tokens came, each `gap` seconds after the one before it."""
        values, (start, bounds) = self._values, TOKEN_GAP
        values[LIVE_OUTPUT_TOKENS] += tokens
        values[start + bisect_left(bounds, gap)] += tokens
        values[start + len(bounds) + 1] += tokens * gap

    def generated(self, ended: Generated) -> None:
        values, observe = self._values, self._observe
        values[BY_OUTCOME + OUTCOMES.index(ended.outcome)] += 1
        values[PROMPT_TOKENS] += ended.prompt_tokens
        values[CACHED_TOKENS] += ended.cached_tokens
        values[OUTPUT_TOKENS] += ended.output_tokens
        values[PREEMPTIONS] += ended.preemptions
        observe(DURATION, ended.seconds)
        for prompt, output in ended.lengths:
            observe(PROMPT_LENGTH, prompt)
            observe(OUTPUT_LENGTH, output)
        observe(LONGEST_OUTPUT, max((output for _, output in ended.lengths), default=0))
        admitted, first = ended.admitted_seconds, ended.first_token_seconds
        if admitted is not None:
            observe(QUEUE, admitted)
            observe(INFERENCE, ended.seconds - admitted)
        if first is not None:
            observe(DECODE, ended.seconds - first)
            if admitted is not None:
                observe(PREFILL, first - admitted)
            if (gaps := ended.output_tokens / max(1, len(ended.lengths)) - 1) >= 1:
                observe(INTER_TOKEN, (ended.seconds - first) / gaps)
        if self.on_generated:
            self.on_generated(ended)

    def failover(self, requests: int = 1) -> None:
        """Requests were moved from a worker that died, hung or drained."""
        self._values[FAILOVERS] += requests

    def gateways(self) -> list[GatewaySample]:
        """The host's gateways, past and present. The others' gauges are as of their last beat."""
        self._publish_demand()
        if self._folder is None:
            return [_sample(list(self._values), running=True)]
        samples = []
        for path in self._folder.glob("gateway-*.counts"):
            with path.open("rb") as file:
                values = list(memoryview(file.read().ljust(_BYTES, b"\0")).cast("d"))
                samples.append(_sample(values, not _try_lock(file.fileno(), fcntl.LOCK_SH)))
        return samples

    def totals(self) -> tuple[list[float], int]:
        """The sum of their arrays, and how many run."""
        samples = self.gateways()
        columns = zip(*(sample.values for sample in samples), strict=True)
        return list(map(sum, columns)), sum(sample.health != "down" for sample in samples)

    def speaks_for_host(self) -> bool:
        """True of one of the host's gateways, for as long as it answers."""
        silent = ("starting", "stalled", "down")
        pids = [one.pid for one in self.gateways() if one.health not in silent]
        return min(pids, default=None) == os.getpid()

    def draining(self) -> bool:
        """Whether any of the host's gateways is finishing its last requests."""
        return any(one.health == "draining" and one.values[IN_FLIGHT] for one in self.gateways())

    def adapters(self) -> tuple[list[str], list[str]]:
        """The adapters of the host's running sequences, and of its queued ones."""
        running, queued = map(set, self._adapters)
        for pid in {one.pid for one in self.gateways() if one.health != "down"}:
            if self._folder and (path := self._folder / f"adapters-{pid}.json").exists():
                theirs = orjson.loads(path.read_bytes())
                running.update(theirs[0])
                queued.update(theirs[1])
        return sorted(running), sorted(queued)

    def restarts(self) -> dict[str, int]:
        """How often the supervisor has replaced each kind of process."""
        counts = {"gateway": 0, "worker": 0}
        if self._folder and (path := self._folder / _RESTARTS_FILE).exists():
            counts |= orjson.loads(path.read_bytes())
        return counts

    def _observe(self, histogram: Histogram, value: float) -> None:
        values, (start, bounds) = self._values, histogram
        values[start + bisect_left(bounds, value)] += 1
        values[start + len(bounds) + 1] += value

    def _publish_demand(self) -> None:
        values, demand = self._values, self.demand()
        values[RUNNING], values[QUEUED], values[HELD] = demand.running, demand.queued, demand.held
        if (adapters := (demand.running_adapters, demand.queued_adapters)) != self._adapters:
            with suppress(OSError):  # a full disk; the next beat tries again
                if self._folder:
                    _publish(self._folder / f"adapters-{os.getpid()}.json", adapters)
                self._adapters = adapters


def publish_restarts(folder: Path, counts: dict[str, int]) -> None:
    _publish(folder / _RESTARTS_FILE, counts)


def _publish(path: Path, value: object) -> None:
    draft = path.with_suffix(".new")
    draft.write_bytes(orjson.dumps(value))
    draft.replace(path)


def _sample(values: list[float], running: bool) -> GatewaySample:
    health = _HEALTHS[int(values[_HEALTH])]
    if not running:
        health, values[:_GAUGES] = "down", [0] * _GAUGES
    elif health != "starting" and time.monotonic() - values[_LAST_BEAT] > _STALLED_AFTER:
        health = "stalled"
    return GatewaySample(int(values[_INDEX]), int(values[_PID]), health, values[:_INDEX])


def _claim_file(folder: Path) -> int:
    """Lock, for the life of the process, the first file that no running gateway holds."""
    for number in itertools.count():
        descriptor = os.open(folder / f"gateway-{number}.counts", os.O_RDWR | os.O_CREAT, 0o600)
        if _try_lock(descriptor, fcntl.LOCK_EX):
            break
        os.close(descriptor)
    os.ftruncate(descriptor, _BYTES)
    return descriptor


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
