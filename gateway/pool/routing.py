"""Which worker gets a request. Each gateway decides alone, and all reach the same answers."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar
from zlib import crc32

from msgspec import Struct

from trunkline.protocol.wire import Job

LONG_SYSTEM_TOKENS = 256  # from here on, the system message and tools alone are the key
OPENING_TOKENS = 512  # of a first turn; requests that share as much belong together
PLAIN_OPENING_TOKENS = 256  # of a prompt without turns, which has no preamble to get past

# A worker is within the bound while its load is at most `least * LOAD_FACTOR + slack`. The slack
# grows with the prompt, as does the cost of missing the cache.
LOAD_FACTOR = 1.25
TOKENS_PER_SLACK = 32
MAX_SLACK = 32

COUNTED_REQUESTS = 4096  # after as many, the counts of shared prefixes are halved
DEALT_PER_WORKER = 64  # with more prefixes than this, hashing alone spreads them evenly
MAX_DEALING_WORK = 8192  # prefixes times workers; a few milliseconds


class Route(Struct, frozen=True):
    """What decides the routing key. Both counts run from the start of the prompt."""

    system_tokens: int = 0  # through the system message and tools; 0 if the client sent neither
    first_turn_tokens: int = 0  # through the first user turn; 0 for a prompt without turns
    prompt_cache_key: str | None = None
    spread: bool = False  # no cache would spare it much, so only the workers' load counts
    weights: str = ""  # the fingerprint of the workers that it goes to, while any is ready


class Candidate(Protocol):
    @property
    def seed(self) -> int:
        """A 64-bit hash of the worker's address."""

    @property
    def requests(self) -> int: ...

    @property
    def tokens(self) -> int: ...


C = TypeVar("C", bound=Candidate)


class Router(Protocol):
    def choose(self, workers: Sequence[C], job: Job, route: Route) -> C: ...

    def refresh(self, workers: Sequence[Candidate]) -> None:
        """Called a few times a second with every ready worker, for work too slow for `choose`."""


class RoundRobin:
    def __init__(self, start: int) -> None:
        self._turns = itertools.count(start)

    def choose(self, workers: Sequence[C], job: Job, route: Route) -> C:
        return workers[next(self._turns) % len(workers)]

    def refresh(self, workers: Sequence[Candidate]) -> None:
        pass


class LeastLoad(RoundRobin):
    """Equally loaded workers take turns, so that gateways do not all pick the first."""

    def __init__(self, start: int, load: Callable[[Candidate], int]) -> None:
        super().__init__(start)
        self._load = load

    def choose(self, workers: Sequence[C], job: Job, route: Route) -> C:
        least = min(map(self._load, workers))
        return super().choose([w for w in workers if self._load(w) == least], job, route)


class ByPrefix:
    """Rendezvous hashing with a load bound.

    Hashing alone deals a few long prefixes unevenly (twelve over four workers often come out 5, 4,
    2, 1). So the prefixes in recent use are dealt in hash order, each to its best worker that has
    not had its share. Gateways see the same prefixes, and so deal alike.
    """

    def __init__(self) -> None:
        self._requests = 0
        self._counts: Counter[int] = Counter()  # recent requests with a long prompt, by key
        self._common: set[int] = set()  # the keys among them that no single conversation owns
        self._hot: set[int] = set()  # those too popular for one worker
        self._homes: dict[int, int] = {}  # key to worker seed
        self._dealt: tuple[list[int], list[int]] = ([], [])
        self._least_tokens = LeastLoad(0, lambda worker: worker.tokens)

    def choose(self, workers: Sequence[C], job: Job, route: Route) -> C:
        if route.spread:
            return self._least_tokens.choose(workers, job, route)
        key, common = _key(job, route)
        self._requests += 1
        if job.prompt_length >= LONG_SYSTEM_TOKENS:
            self._counts[key] += 1
            if common:
                self._common.add(key)
        if key in self._hot:  # every worker caches it, and each conversation picks its own
            key = _checksum(
                job, route.system_tokens, route.first_turn_tokens or job.prompt_length, key
            )

        loads = [worker.requests for worker in workers]
        slack = min(job.prompt_length // TOKENS_PER_SLACK, MAX_SLACK)
        bound = min(loads) * LOAD_FACTOR + slack
        within = (worker for worker, load in zip(workers, loads, strict=True) if load <= bound)
        home = self._homes.get(key)
        return max(within, key=lambda worker: (worker.seed == home, _score(key, worker.seed)))

    def refresh(self, workers: Sequence[Candidate]) -> None:
        if self._requests > COUNTED_REQUESTS:
            self._requests //= 2
            self._counts = Counter({key: n // 2 for key, n in self._counts.items() if n > 1})
            self._common &= self._counts.keys()
        if len(workers) < 2:
            return
        share = LOAD_FACTOR * self._requests / len(workers)
        clearly_more = share + 2 * share**0.5
        self._hot = {key for key, count in self._counts.items() if count > clearly_more}
        keys = sorted(key for key in self._common - self._hot if self._counts[key] > 1)
        if len(keys) > min(DEALT_PER_WORKER * len(workers), MAX_DEALING_WORK // len(workers)):
            keys = []
        seeds = [worker.seed for worker in workers]
        if (keys, seeds) != self._dealt:
            self._dealt = keys, seeds
            self._homes = _deal(keys, seeds)


def make_router(method: str, gateway_index: int) -> Router:
    if method == "round_robin":
        return RoundRobin(gateway_index)
    if method in ("least_load", "shortest_queue", "total_requests"):
        return LeastLoad(gateway_index, lambda worker: worker.requests)
    if method in ("total_tokens", "minimum_tokens"):
        return LeastLoad(gateway_index, lambda worker: worker.tokens)
    return ByPrefix()


def _key(job: Job, route: Route) -> tuple[int, bool]:
    """The routing key, and whether conversations may share it. A collision costs nothing here."""
    start = crc32(job.cache_salt + job.adapter.digest if job.adapter else job.cache_salt)
    if route.prompt_cache_key is not None:
        return crc32(route.prompt_cache_key.encode(errors="replace"), start), False
    if route.system_tokens >= LONG_SYSTEM_TOKENS:
        return _checksum(job, 0, route.system_tokens, start), True
    end = min(route.first_turn_tokens, route.system_tokens + OPENING_TOKENS) or PLAIN_OPENING_TOKENS
    for image in reversed(job.images):
        if route.system_tokens <= image.start < end:  # so all questions about it go one way
            return _checksum(job, 0, image.end, start), False
    return _checksum(job, 0, end, start), not route.first_turn_tokens


def _checksum(job: Job, start: int, end: int, value: int) -> int:
    """Of this part of the prompt and the images that begin in it, whose tokens all look alike."""
    for image in job.images:
        if start <= image.start < end:
            value = crc32(image.digest, value)
    return crc32(memoryview(job.tokens)[4 * start : 4 * min(end, job.prompt_length)], value)


def _deal(keys: list[int], seeds: list[int]) -> dict[int, int]:
    mean = len(keys) / len(seeds)
    room = dict.fromkeys(seeds, max(-(-len(keys) // len(seeds)), int(1.1 * mean)))
    homes = {}
    for key in keys:
        homes[key] = home = max((_score(key, seed), seed) for seed in seeds if room[seed])[1]
        room[home] -= 1
    return homes


def _score(key: int, seed: int) -> int:
    """Mixes well enough that every key ranks the workers independently."""
    mixed = (key ^ seed) * 0xBF58476D1CE4E5B9 & 0xFFFFFFFFFFFFFFFF
    return (mixed ^ mixed >> 32) * 0x94D049BB133111EB & 0xFFFFFFFFFFFFFFFF
