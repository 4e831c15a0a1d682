"""Routing: on real workers' caches, and the rules on their own."""

import asyncio
import random
from array import array
from collections import Counter
from dataclasses import dataclass
from typing import get_args, get_type_hints

import pytest

from tests.harness.mesh import Answer, with_mesh
from trunkline.gateway.pool.routing import Route, make_router
from trunkline.protocol.images import Image
from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import Job
from trunkline.shared.pages import PAGE_SIZE
from trunkline.shared.settings.pool import PoolSettings

PREFIX, TURN, CLIENTS = 1024, 14, 32


@pytest.mark.parametrize("prefixes", [12, 60])
@with_mesh
async def test_four_small_caches_act_as_one_large_one(mesh, prefixes):
    """Each holds a third of the prefixes, and a page for each request's own tokens."""
    pages = prefixes // 3 * PREFIX // PAGE_SIZE + CLIENTS + 1
    workers = [mesh.worker(pages=pages, context_length=2048) for _ in range(4)]
    pools = [await mesh.pool(*workers) for _ in range(2)]
    chance = random.Random(prefixes)
    systems = [[chance.randrange(40000) for _ in range(PREFIX)] for _ in range(prefixes)]
    served, cached = Counter(), []

    async def client(pool, requests):
        for _ in range(requests):
            prompt = chance.choice(systems) + [chance.randrange(40000) for _ in range(TURN)]
            answer = Answer(pool, prompt, 2, Route(PREFIX, len(prompt)))
            served[answer.state.withdraw.__self__.url] += 1
            cached.append(min((await answer.whole()).cached, PREFIX))

    async def run(requests):
        served.clear()
        cached.clear()
        await asyncio.gather(*(client(pools[n % 2], requests) for n in range(CLIENTS)))

    await run(25)  # warm, so that the ideal is to hit every prefix
    await run(60)
    hit_rate, heaviest = sum(cached) / (PREFIX * len(cached)), max(served.values())
    print(f"hit rate {hit_rate:.3f}, heaviest worker {heaviest * 4 / len(cached):.2f}x the mean")
    assert hit_rate >= 0.95
    assert heaviest <= 1.25 * len(cached) / 4


@dataclass(eq=False)
class Worker:
    seed: int
    requests: int = 0
    tokens: int = 0


def four_workers():
    chance = random.Random(4)
    return [Worker(chance.getrandbits(64)) for _ in range(4)]


def job(*parts, salt=b"", pictures=()):
    tokens = array("i", [token for part in parts for token in part])
    images = tuple(Image(bytes([n]) * 32, (1, 8, 8), at, at + 4) for at, n in pictures)
    return Job(tokens.tobytes(), len(tokens), Sampling(1, 0), cache_salt=salt, images=images)


def targets(requests):
    router, workers = make_router("prefix", 0), four_workers()
    return [workers.index(router.choose(workers, *request)) for request in requests]


def test_what_decides_the_key():
    long, short, turns = range(300), range(100), [[n] * 20 for n in range(64)]
    together = {
        "a long system message": [(job(long, turn), Route(300, 320)) for turn in turns],
        "one conversation": [(job(short, turns[0], turn), Route(100, 120)) for turn in turns],
        "one document": [(job(range(2000), turn), Route(0, 2020)) for turn in turns],
        "a later turn's picture": [
            (job(long, pictures=[(9, 0), (200, n)]), Route(0, 120)) for n in range(64)
        ],
        "questions about a small picture": [
            (job(short, turn, pictures=[(96, 0)]), route)
            for turn in turns
            for route in (Route(50, 120), Route())
        ],
        "a plain prompt's opening": [(job(long, turn), Route()) for turn in turns],
        "prompt_cache_key": [(job(turn), Route(0, 20, "key \ud800")) for turn in turns],
    }
    apart = {
        "a short system message": [(job(short, turn), Route(100, 120)) for turn in turns],
        "a template's preamble": [(job(long, turn), Route(0, 320)) for turn in turns],
        "a picture": [(job(long, pictures=[(9, n)]), Route(0, 300)) for n in range(64)],
        "a system message's picture": [
            (job(short, turn, pictures=[(9, 0)]), Route(100, 120)) for turn in turns
        ],
        "cache_salt": [(job(long, salt=bytes([n])), Route(300, 300)) for n in range(64)],
        "prompt_cache_key": [(job(long), Route(300, 300, str(n))) for n in range(64)],
    }
    assert {name: len(set(targets(r))) for name, r in together.items()} == dict.fromkeys(
        together, 1
    )
    assert {name: len(set(targets(r))) for name, r in apart.items()} == dict.fromkeys(apart, 4)


def test_gateways_agree_and_a_lost_worker_moves_only_its_own_keys():
    workers = four_workers()
    one, other = make_router("prefix", 0), make_router("prefix", 1)
    jobs = [job([n] * 20) for n in range(2000)]
    homes = [one.choose(workers, each, Route()) for each in jobs]
    assert homes == [other.choose(workers[::-1], each, Route()) for each in jobs]
    assert max(Counter(homes).values()) < 1.15 * 500
    for each, home in zip(jobs, homes, strict=True):
        assert home is workers[0] or one.choose(workers[1:], each, Route()) is home


def test_a_hot_prefix_spreads_by_conversation():
    router, workers = make_router("prefix", 0), four_workers()
    requests = [(job(range(4000), [n] * 20), Route(4000, 4020)) for n in range(400)]
    for request in requests:  # a burst, before the router has looked at its counts
        router.choose(workers, *request).requests += 1
    loads = [worker.requests for worker in workers]
    assert max(loads) <= 1.25 * min(loads) + 33

    workers = four_workers()
    router.refresh(workers)
    homes = [router.choose(workers, *request) for request in requests]
    assert max(Counter(homes).values()) < 1.25 * 100
    later_turns = [(job(range(4000), [n] * 20, [9] * 50), Route(4000, 4020)) for n in range(400)]
    assert [router.choose(workers, *request) for request in later_turns] == homes


def test_short_prompts_fill_idle_workers_first():
    router, workers = make_router("prefix", 0), four_workers()
    for _ in range(4):
        router.choose(workers, job([1] * 20), Route()).requests += 1
    assert [worker.requests for worker in workers] == [1] * 4


@pytest.mark.parametrize("method", get_args(get_type_hints(PoolSettings)["load_balance_method"]))
def test_each_method_follows_its_own_measure(method):
    router, workers = make_router(method, 0), four_workers()
    for worker, requests, tokens in zip(workers, (5, 1, 1, 9), (70, 80, 90, 10), strict=True):
        worker.requests, worker.tokens = requests, tokens
    chosen = Counter(workers.index(router.choose(workers, job([1]), Route())) for _ in range(8))
    if method == "round_robin":
        assert chosen == {0: 2, 1: 2, 2: 2, 3: 2}
    elif method.endswith("tokens"):
        assert chosen == {3: 8}
    elif method in ("prefix", "auto", "cache_aware"):
        assert chosen in ({1: 8}, {2: 8})
    else:
        assert chosen == {1: 4, 2: 4}
