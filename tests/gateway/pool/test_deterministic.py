"""A deterministic gateway's pool gives one result, whichever worker answers."""

from tests.harness.mesh import states, until, with_mesh
from trunkline.gateway.pool.pool import Pool
from trunkline.shared.settings import PoolSettings


@with_mesh
async def test_only_workers_that_compute_alike_serve_together(mesh):
    first, other, plain = (mesh.worker(arithmetic=each) for each in ("one card", "another", ""))
    other.kill()
    urls = [first.url, other.url, plain.url]
    pool = Pool(PoolSettings(), urls, 0, "words", mesh.metrics, deterministic=True)
    mesh.pools.append(pool)
    await pool.start()
    await pool.wait_ready()
    other.start()
    await until(lambda: states(pool) == ["ready", "refused", "refused"])
    _, unlike, without = (worker.reason for worker in pool.workers())
    assert "'another'" in unlike and "'one card'" in unlike
    assert "without --enable-deterministic-inference" in without

    first.kill()  # as at the end of an upgrade
    await until(lambda: states(pool)[1] == "ready")
