"""Workers that cannot serve adapters, or not the one that a job names."""

from tests.harness.mesh import Answer, all_whole, states, until, with_mesh
from trunkline.gateway.pool.pool import Pool
from trunkline.shared.settings import PoolSettings


@with_mesh
async def test_a_gateway_with_adapters_refuses_a_worker_without(mesh):
    """It would ignore a job's adapter, and answer with the base model."""
    pool = Pool(PoolSettings(), [mesh.worker().url], 0, "words", mesh.metrics, needs_lora=True)
    mesh.pools.append(pool)
    await pool.start()
    await until(lambda: states(pool) == ["refused"])
    assert "--enable-lora" in pool.workers()[0].reason


@with_mesh
async def test_a_worker_that_cannot_read_an_adapter_is_passed_over_whatever_its_role(mesh):
    (prefill,), (decode,) = mesh.split(1, 1)
    (no_prefill,), (no_decode,) = mesh.split(1, 1, unable=True)
    for workers in (prefill, no_decode), (no_prefill, decode), (no_decode, decode):
        pool = await mesh.pool(*workers)
        await all_whole([Answer(pool, range(n, 2 * n), tokens=3) for n in (3, 4, 300, 301)])
    error = (await Answer(await mesh.pool(no_prefill, no_decode)).end()).error
    assert (error.status, error.message) == (400, "No such files.")


@with_mesh
async def test_an_answer_outlasts_such_a_worker_until_none_is_left_to_try(mesh):
    able, unable = mesh.worker(), mesh.worker(unable=True)
    pool = await mesh.pool(able, unable)
    answer = Answer(pool, tokens=4000)
    for restarts_unable in (False, True):
        before = len(answer.tokens)
        await until(lambda before=before: len(answer.tokens) > before or answer.error)
        assert answer.error is None
        able.kill()
        await until(lambda: states(pool) == ["connecting", "ready"])
        able.start(unable=restarts_unable)
    await answer.end()
    assert answer.error.status == 500 and "No such files." in answer.error.message
    assert answer.tokens == answer.expected()[: len(answer.tokens)]
