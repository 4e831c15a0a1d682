"""Failover, against worker processes that are killed, stopped, hung and drained."""

import asyncio
import itertools
import random
import signal

import pytest

from tests.harness.mesh import Answer, all_whole, states, until, with_mesh
from tests.harness.toy_worker import CRASH, HANG
from trunkline.gateway.pool.discovery import WorkerOverrides
from trunkline.gateway.pool.dispatch import MAX_WAITING_REQUESTS
from trunkline.protocol.wire import Finish
from trunkline.shared.metrics import FAILOVERS
from trunkline.shared.transport.addresses import parse_address

SPREAD = {"load_balance_method": "round_robin"}


async def under_way(pool, count=8, tokens=150, **options):
    answers = [Answer(pool, [n, 5], tokens, seed=n, **options) for n in range(count)]
    await until(lambda: all(answer.tokens for answer in answers))
    return answers


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
@with_mesh
async def test_requests_go_on_from_the_last_delivered_token(mesh, fate):
    victim, survivor = mesh.worker(step_seconds=0.1), mesh.worker()
    # Only a stopped worker may need the timeout.
    timeout = 2 if fate == signal.SIGSTOP else 1000
    pool = await mesh.pool(victim, survivor, heartbeat_timeout=timeout, **SPREAD)
    answers = await under_way(pool, logprobs=0, prompt_logprobs=True)
    victim.signal(fate)
    if fate == signal.SIGSTOP:
        await until(lambda: states(pool)[0] != "ready")
        victim.signal(signal.SIGCONT)  # its late output must be ignored
    await all_whole(answers)
    for answer in answers:
        assert answer.calls.count("prompt_logprobs") == 1
        assert [-logprob.value for logprob in answer.logprobs] == answer.tokens
    assert mesh.metrics.totals()[0][FAILOVERS] == 4
    if fate == signal.SIGSTOP:
        await until(lambda: states(pool) == ["ready", "ready"])
    if fate == signal.SIGTERM:
        await until(lambda: victim.exit_code == 0)


@with_mesh
async def test_a_hung_loop_is_given_up_although_its_heartbeats_go_on(mesh):
    worker = mesh.worker()
    pool = await mesh.pool(worker, step_timeout=1, heartbeat_timeout=1000)
    answers = await under_way(pool, tokens=300)
    culprit = Answer(pool, [HANG])
    await until(lambda: not pool.healthy)
    assert "stood still" in pool.workers()[0].reason
    culprit.state.abort()
    await asyncio.sleep(0.6)
    assert not pool.healthy  # it does not welcome the new connection either
    worker.kill()
    worker.start(step_seconds=0)
    await all_whole(answers)


@with_mesh
async def test_old_and_new_requests_wait_for_the_replacement_and_usage_stays_true(mesh):
    worker = mesh.worker()
    pool = await mesh.pool(worker)
    await Answer(pool, range(49), 1).whole()
    hit = Answer(pool, range(49), 300)
    # The second hits the first's prompt, and after the move its answer too.
    twins = [Answer(pool, range(100, 133), 300) for _ in range(2)]
    await until(lambda: all(len(answer.tokens) > 40 for answer in (hit, *twins)))
    worker.kill()
    await until(lambda: not pool.healthy)
    late, aborted = Answer(pool), Answer(pool)
    aborted.state.abort()
    assert pool.info.context_length == 4096
    worker.start(step_seconds=0)
    await all_whole([hit, *twins, late])
    assert [answer.cached for answer in (hit, *twins)] == [48, 0, 32]
    assert aborted.calls == []


@with_mesh
async def test_an_answer_never_continues_on_other_weights(mesh):
    worker = mesh.worker(step_seconds=0.05, rows=1)
    pool = await mesh.pool(worker, failover_timeout=1)
    begun, queued = Answer(pool, tokens=4000), Answer(pool)
    await until(lambda: begun.tokens and queued.calls)
    newer = mesh.worker(weights="v2")
    pool.discovery.set_overrides(WorkerOverrides(added=(newer.url,)))
    await until(lambda: states(pool) == ["ready", "ready"])
    worker.kill()
    await queued.whole()
    await begun.end()
    assert (begun.error.status, begun.error.code) == (503, "no_worker")
    assert "weights" in begun.error.message

    newer.kill()
    await until(lambda: not pool.healthy)
    assert (await Answer(pool).end()).error.status == 503  # after the wait
    at_once = Answer(pool)
    await asyncio.sleep(0)
    assert at_once.error.status == 503


@with_mesh
async def test_a_replacement_with_less_context_ends_the_answer_there(mesh):
    worker = mesh.worker(step_seconds=0.05)
    pool = await mesh.pool(worker)
    answer = Answer(pool, [1, 2], 4000, min_tokens=3000)
    await until(lambda: answer.tokens)
    worker.kill()
    worker.start(context_length=256, step_seconds=0)
    await answer.end()
    assert (answer.reason, answer.tokens) == (Finish.LENGTH, answer.expected()[:254])


@with_mesh
async def test_the_last_worker_of_its_weights_finishes_its_requests_before_it_exits(mesh):
    old, new = mesh.worker(), mesh.worker(weights="v2")
    pools = [await mesh.pool(old), await mesh.pool(old, new, **SPREAD)]
    answers = [*await under_way(pools[0], tokens=250), *await under_way(pools[1], tokens=250)]
    assert pools[1].drain(parse_address(old.url))
    await until(lambda: states(pools[0]) == ["draining"])
    assert not pools[0].healthy
    await all_whole(answers)
    await until(lambda: old.exit_code == 0)
    assert mesh.metrics.totals()[0][FAILOVERS] == 0


@with_mesh
async def test_workers_that_drain_together_lose_nothing(mesh):
    workers = mesh.worker(), mesh.worker()
    answers = await under_way(await mesh.pool(*workers, **SPREAD))
    for worker in workers:
        worker.signal(signal.SIGTERM)
    await all_whole(answers)
    await until(lambda: [worker.exit_code for worker in workers] == [0, 0])


@with_mesh
async def test_replay_is_paced(mesh):
    worker = mesh.worker(step_seconds=0.05)
    pool = await mesh.pool(worker, max_replay_tokens=1500)
    answers = [Answer(pool, [n] * 1000, 60) for n in range(8)]
    await until(lambda: all(answer.tokens for answer in answers))
    worker.kill()
    await until(lambda: not pool.healthy)
    before = [len(answer.tokens) for answer in answers]
    resumed = []  # how many had, after each output
    for answer in answers:
        answer.flush = lambda flush=answer.flush: (
            resumed.append(sum(len(a.tokens) > n for a, n in zip(answers, before, strict=True))),
            flush(),
        )
    worker.start(step_seconds=0.005)
    await all_whole(answers)
    steps = sorted({0, *resumed})
    assert max(later - earlier for earlier, later in itertools.pairwise(steps)) == 2


@with_mesh
async def test_refused_requests_that_queue_elsewhere_do_not_hold_up_replay(mesh):
    first, second = mesh.worker(rows=1, queue=0), mesh.worker(rows=1)
    pool = await mesh.pool(first, second, max_replay_tokens=100, **SPREAD)
    stream, blocker = await under_way(pool, 2, tokens=4000)
    refused = Answer(pool, [7] * 200, 4000 - 200)  # by the first, so it queues at the second
    await until(lambda: refused.calls)
    first.kill()
    await until(lambda: pool.workers()[1].load.waiting == 2, 10)
    before = len(stream.tokens)
    blocker.state.abort()
    await until(lambda: len(stream.tokens) > before)
    assert not refused.tokens


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@with_mesh
async def test_workers_that_fail_together_cost_a_request_one_crash(mesh, fate):
    """As when a host is lost. A second crash would have the requests resume one at a time."""
    workers = [mesh.worker(step_seconds=0.05) for _ in range(3)]
    pool = await mesh.pool(*workers, heartbeat_timeout=2, **SPREAD)
    answers = await under_way(pool, 9)
    for worker in workers:
        worker.signal(signal.SIGSTOP)
    await asyncio.sleep(0.3)  # their last messages arrive
    for worker in workers:
        worker.signal(fate)
        await asyncio.sleep(0.05)
    await until(lambda: not pool.healthy)
    assert [answer.state.crashes for answer in answers] == [1] * 9
    for worker in workers:
        worker.kill()
    workers[0].start(step_seconds=0)
    await all_whole(answers)


@with_mesh
async def test_a_drain_moves_nothing_to_a_worker_that_has_fallen_silent(mesh):
    draining, silent = mesh.worker(), mesh.worker()
    pool = await mesh.pool(draining, silent, **SPREAD)
    silent.signal(signal.SIGSTOP)
    await until(lambda: pool._workers[parse_address(silent.url)].lagging)
    (answer,) = await under_way(pool, 1, tokens=200)
    draining.signal(signal.SIGTERM)
    await answer.whole()
    assert mesh.metrics.totals()[0][FAILOVERS] == 0


@pytest.mark.parametrize("size", [1, 3])
@with_mesh
async def test_a_poisonous_request_fails_alone(mesh, size):
    workers = [mesh.worker(step_seconds=0.01) for _ in range(size)]
    pools = [await mesh.pool(*workers, **SPREAD) for _ in range(2)]
    deaths = mesh.supervise()
    answers = [answer for pool in pools for answer in await under_way(pool, 6, tokens=100)]
    poison = Answer(pools[0], [1, CRASH, 2])
    answers += [Answer(pool, seed=n) for pool in pools for n in range(3)]
    while not poison.done.is_set():
        assert size == 1 or all(pool.healthy for pool in pools)
        await asyncio.sleep(0.01)
    assert (poison.error.status, poison.error.code) == (422, "request_crashes_workers")
    await all_whole(answers)
    await until(lambda: all(states(pool) == ["ready"] * size for pool in pools))
    assert len(deaths) == 4


@with_mesh
async def test_a_quarantined_request_is_not_blamed_for_another_gateways_poison(mesh):
    worker = mesh.worker(step_seconds=0.1, context_length=32768)
    pool, other = await mesh.pool(worker), await mesh.pool(worker)
    innocent = Answer(pool, tokens=8)
    innocent.state.crashes = 2  # so that after this crash, one more in quarantine would end it
    worker.kill()
    await until(lambda: not other.healthy)
    poison = Answer(other, [1] * 25000 + [CRASH])  # strikes in its fourth step
    worker.start()
    await until(lambda: poison.state.crashes)
    poison.state.abort()
    worker.start(step_seconds=0)
    await innocent.whole()


@with_mesh
async def test_nothing_is_lost_while_workers_die_and_drain_at_random(mesh):
    chance = random.Random(0)
    workers = [mesh.worker(rows=16) for _ in range(3)]
    pools = [await mesh.pool(*workers) for _ in range(2)]
    mesh.supervise()
    calm = asyncio.Event()

    async def client(pool):
        while not calm.is_set():
            prompt = [chance.randrange(100)] * chance.randrange(1, 300)
            await Answer(pool, prompt, chance.randrange(1, 80), seed=chance.randrange(99)).whole()

    clients = [asyncio.create_task(client(pools[n % 2])) for n in range(60)]
    for _ in range(6):
        await asyncio.sleep(chance.uniform(0.1, 0.4))
        ready = await until(lambda: [w.url for w in pools[0].workers() if w.state == "ready"][1:])
        victim = next(worker for worker in workers if worker.url == ready[0])
        victim.signal(chance.choice([signal.SIGKILL, signal.SIGTERM]))
    calm.set()
    await asyncio.gather(*clients)
    assert mesh.metrics.totals()[0][FAILOVERS] > 0


@with_mesh
async def test_a_key_that_fills_the_wait_for_a_worker_leaves_room_for_another(mesh):
    pool = await mesh.pool(wait=False)
    crowd = [Answer(pool, tenant="a") for _ in range(MAX_WAITING_REQUESTS + 1)]
    other = Answer(pool, tenant="b")
    assert (await crowd[-1].end()).error.status == 429
    assert not any(answer.error for answer in (*crowd[:-1], other))


@with_mesh
async def test_a_keys_replay_does_not_wait_for_all_of_anothers(mesh):
    worker = mesh.worker(rows=64, step_seconds=0.05, journal=f"{mesh.folder}/jobs")
    pool = await mesh.pool(worker, max_replay_tokens=100)
    answers = [Answer(pool, [n] * 200, 3000, tenant="a") for n in range(16)]
    answers.append(Answer(pool, tokens=3000, tenant="b"))
    await until(lambda: all(answer.tokens for answer in answers))
    worker.kill()
    worker.start()
    await until(lambda: len(worker.jobs()) >= 19)
    assert [job.tenant for job in worker.jobs()[17:19]] == ["a", "b"]
