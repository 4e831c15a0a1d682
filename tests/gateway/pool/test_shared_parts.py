"""What jobs have in common crosses the wire once, and lies in the worker once."""

import asyncio
import errno
from array import array

import pytest
import zmq

from tests.harness.mesh import Answer, all_whole, until, with_mesh
from trunkline.gateway.pool.routing import Route
from trunkline.protocol.constraints import Constraint
from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import Job, Load, Submit, WorkerInfo
from trunkline.shared.settings.pool import PoolSettings
from trunkline.workers.link import Link

PROMPT = array("i", range(2000)).tobytes()
GRAMMAR = Constraint("x" * 1_000_000)
BIAS = dict.fromkeys(range(1024), 1.5)
LISTS = dict(allowed_ids=PROMPT[4:], scored_ids=PROMPT[:4096], bad_words=((1, 2, 3),) * 1024)


def job(seed, tokens=20):
    return Job(PROMPT, 2000, Sampling(tokens, seed, logit_bias=BIAS, **LISTS), GRAMMAR)


class Silent:
    def __getattr__(self, _):
        return lambda *_: None


@with_mesh
async def test_choices_cost_one_copy_on_the_wire_and_in_the_worker(mesh, monkeypatch):
    sent, jobs, send = [], [], zmq.Socket.send
    monkeypatch.setattr(zmq.Socket, "send", lambda s, d, *a: (sent.append(len(d)), send(s, d, *a)))
    url = f"ipc://{mesh.folder}/link"
    info = WorkerInfo("words", "v1", 5000, 4096, 16, 8, 4, lark=True)
    link = Link(url, PoolSettings(), info)
    link.url = url

    async def step():
        while True:
            jobs.extend(one.job for _, one in link.receive(0) if isinstance(one, Submit))
            link.progress(Load())
            await asyncio.sleep(0.01)

    stepping = asyncio.create_task(step())
    try:
        pool, states = await mesh.pool(link), []
        for seed in range(256):
            states.append(pool.submit(job(seed), Silent(), Route()))
            if seed % 64 == 0:
                await asyncio.sleep(0.3)  # in other messages, with the pool's ticks between
        await until(lambda: len(jobs) == 256)
        assert jobs == [job(seed) for seed in range(256)]
        assert sum(sent) < 1_100_000
        parts = {id(p) for j in jobs for p in (j.tokens, j.constraint, j.sampling.logit_bias)}
        assert len(parts) == 3
        for state in states:
            state.abort()
        await until(lambda: not any(gateway.shared for gateway in link._by_id.values()))
    finally:
        stepping.cancel()
        link.close()


@with_mesh
async def test_the_next_worker_gets_the_parts_again(mesh):
    worker = mesh.worker(journal=f"{mesh.folder}/jobs", step_seconds=0.02)
    pool = await mesh.pool(worker)
    answers = [Answer(pool, range(2000), 60, seed=seed, logit_bias=BIAS) for seed in range(4)]
    await until(lambda: all(answer.tokens for answer in answers))
    worker.kill()
    worker.start(step_seconds=0)
    await all_whole(answers)
    assert [one.resumed for one in worker.jobs()] == [False] * 4 + [True] * 4
    assert all(one.sampling.logit_bias == BIAS for one in worker.jobs())


@pytest.mark.parametrize("error", [zmq.ZMQError(errno.ENOMEM), MemoryError()])
@with_mesh
async def test_a_message_that_cannot_be_sent_costs_no_request(mesh, monkeypatch, error):
    pool = await mesh.pool(mesh.worker())

    def fail_once(*_):
        monkeypatch.undo()
        raise error

    monkeypatch.setattr(zmq.Socket, "send", fail_once)
    await Answer(pool).whole()
