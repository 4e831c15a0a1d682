"""Which role runs which part of a request, with toy worker processes."""

import asyncio
import signal

import pytest

from tests.harness.mesh import Answer, all_whole, states, until, with_mesh
from tests.harness.server import free_port
from tests.harness.toy_worker import CRASH, next_token
from trunkline.protocol.wire import Finish
from trunkline.shared.metrics import FAILOVERS


def prompt(seed, length=300):
    return [seed, *range(1, length)]


def parts(worker):
    """For each job: the tokens generated before it, and by its end."""
    return [
        (len(job.tokens) // 4 - job.prompt_length, job.sampling.max_tokens) for job in worker.jobs()
    ]


@with_mesh
async def test_only_a_long_prompt_that_the_decode_worker_lacks_makes_the_trip(mesh):
    (prefill,), (decode,) = mesh.split(1, 1)
    pool, other_gateway = await mesh.pool(prefill, decode), await mesh.pool(prefill, decode)
    options = {"logprobs": 0, "prompt_logprobs": True, "min_tokens": 9}
    answer = await Answer(pool, prompt(0), **options).whole()
    assert [-logprob.value for logprob in answer.logprobs] == answer.tokens
    assert (answer.cached, answer.calls.count("prompt_logprobs")) == (0, 1)
    (first,), (rest,) = prefill.jobs(), decode.jobs()
    assert (first.sampling.min_tokens, rest.sampling.min_tokens) == (1, 9)
    assert (rest.pages_from, rest.resumed) == (prefill.toy.pages_at, True)
    assert not rest.sampling.prompt_logprobs

    await Answer(pool, prompt(1, 255)).whole()
    assert (await Answer(other_gateway, prompt(0, 500)).whole()).cached >= 288
    assert (parts(prefill), parts(decode)) == ([(0, 1)], [(1, 20), (0, 20), (0, 20)])

    # These end with their first token, and that is where their prefix hits are counted.
    await Answer(pool, prompt(2), tokens=1).whole()
    stop = next_token(0, 300, 299)
    stopped = await Answer(pool, prompt(2), stop_token_ids=(stop,)).end()
    assert (stopped.tokens, stopped.reason, stopped.cached) == ([stop], Finish.STOP, 288)
    assert (await Answer(pool, prompt(2)).whole()).cached >= 288
    assert (len(prefill.jobs()), len(decode.jobs())) == (4, 4)
    assert mesh.metrics.totals()[0][FAILOVERS] == 0


@with_mesh
async def test_a_burst_is_spread_over_both_roles_by_every_method(mesh):
    prefills, decodes = mesh.split(2, 2)
    for turn, method in enumerate(["prefix", "round_robin", "least_load", "total_tokens"]):
        pool = await mesh.pool(*prefills, *decodes, load_balance_method=method)
        await until(lambda pool=pool: not any(w.load.running for w in pool.workers()))
        before = [len(worker.jobs()) for worker in mesh.workers]
        for worker in prefills:  # or the one that the system runs first would rightly get more
            worker.signal(signal.SIGSTOP)
        answers = [Answer(pool, prompt(100 * turn + n), 3) for n in range(40)]
        await until(lambda answers=answers: all(each.state.prefilling for each in answers))
        for worker in prefills:
            worker.signal(signal.SIGCONT)
        await all_whole(answers)
        jobs = [len(w.jobs()) - n for w, n in zip(mesh.workers, before, strict=True)]
        assert sum(jobs[:2]) == sum(jobs[2:]) == 40
        assert min(jobs) >= (8 if method == "prefix" else 18), (method, jobs)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGTERM])
@with_mesh
async def test_a_role_without_a_worker_leaves_whole_jobs_to_the_other(mesh, fate):
    for victim in (0, 1):
        (prefill,), (decode,) = mesh.split(1, 1, step_seconds=0.02)
        pair = prefill, decode
        pool = await mesh.pool(*pair)
        answers = [Answer(pool, prompt(n, 3000 if victim == 0 else 300), 12) for n in range(12)]
        await until(pair[victim].jobs)
        pair[victim].signal(fate)
        await until(lambda pool=pool: states(pool).count("ready") == 1)
        await all_whole([*answers, Answer(pool, prompt(50), 2), Answer(pool, [1, 2], 2)])
        assert parts(pair[1 - victim]).count((0, 2)) == 2


@with_mesh
async def test_a_dead_decode_workers_answers_are_replayed_by_a_prefill_worker(mesh):
    (prefill,), (victim, survivor) = mesh.split(1, 2, step_seconds=0.01)
    pool = await mesh.pool(prefill, victim, survivor, load_balance_method="round_robin")
    answers = [Answer(pool, prompt(n), 60, seed=n) for n in range(4)]
    await until(lambda: all(len(answer.tokens) > 2 for answer in answers))
    victim.kill()
    await all_whole(answers)
    replays = parts(prefill)[4:]
    assert [end - begin for begin, end in replays] == [1, 1]
    assert sorted(parts(survivor)[2:]) == sorted((end, 60) for _, end in replays)
    assert all(job.pages_from for job in survivor.jobs())


@with_mesh
async def test_a_draining_prefill_worker_stays_until_its_pages_have_been_taken(mesh):
    (prefill,), _ = mesh.split(1, 0, step_seconds=0.3)
    _, (decode,) = mesh.split(0, 1)
    pool = await mesh.pool(prefill, decode, heartbeat_timeout=1000)
    answer = Answer(pool, prompt(0))
    await until(prefill.jobs)
    decode.signal(signal.SIGSTOP)
    await until(lambda: answer.tokens)
    prefill.signal(signal.SIGTERM)
    await until(lambda: states(pool)[0] == "draining")
    await asyncio.sleep(0.6)
    assert prefill.exit_code is None or len(answer.tokens) > 1  # the stop may have come late
    decode.signal(signal.SIGCONT)
    await answer.whole()
    await until(lambda: prefill.exit_code == 0)


@with_mesh
async def test_a_full_decode_queue_refuses_before_any_prefill_and_aborts_free_both(mesh):
    (prefill,), _ = mesh.split(1, 0, step_seconds=0.2)
    _, (decode,) = mesh.split(0, 1, rows=1, queue=0)
    pool = await mesh.pool(prefill, decode)
    prefilling = Answer(pool, prompt(0))
    await until(prefill.jobs)
    prefilling.state.abort()
    running = Answer(pool, [1], 4000)
    await until(lambda: running.tokens)
    assert (await Answer(pool, prompt(1)).end()).error.status == 429
    running.state.abort()
    await until(lambda: not any(worker.requests for worker in pool._workers.values()))
    assert (len(prefill.jobs()), len(decode.jobs()), prefilling.tokens) == (1, 1, [])


@with_mesh
async def test_a_poisonous_prompt_fails_alone_after_as_many_crashes(mesh):
    prefills, decodes = mesh.split(1, 2)
    pool = await mesh.pool(*prefills, *decodes)
    deaths = mesh.supervise()
    culprit, others = Answer(pool, prompt(CRASH)), [Answer(pool, prompt(n)) for n in range(4)]
    assert (await culprit.end()).error.code == "request_crashes_workers"
    await all_whole(others)
    await until(lambda: len(deaths) >= 4)
    assert len(deaths) == 4


@with_mesh
async def test_pages_are_sought_on_the_host_where_the_gateway_found_their_worker(mesh):
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    everywhere = "tcp://0.0.0.0:7001\ntcp://[::]:7002"
    prefill = mesh.worker(endpoint, role="prefill", pages_at=everywhere)
    garbled = mesh.worker(role="prefill", pages_at="over there")
    _, (decode,) = mesh.split(0, 1)
    pool = await mesh.pool(prefill, garbled, decode, wait=False)
    await until(lambda: states(pool) == ["refused", "ready", "ready"])
    assert "the address of its pages is wrong" in pool.workers()[0].reason
    await Answer(pool, prompt(0)).whole()
    assert decode.jobs()[0].pages_from == "tcp://127.0.0.1:7001\ntcp://127.0.0.1:7002"
