"""A worker names its other attention groups, and the pool uses each as a worker."""

from tests.harness.mesh import Answer, all_whole, states, until, with_mesh
from tests.harness.server import free_port


@with_mesh
async def test_groups_come_and_go_with_the_worker_that_names_them(mesh):
    old, new = (mesh.worker(f"tcp://127.0.0.1:{free_port()}") for _ in range(2))
    everywhere = old.url.replace("127.0.0.1", "0.0.0.0")
    first = mesh.worker(f"tcp://127.0.0.1:{free_port()}", groups=(everywhere,))
    pool = await mesh.pool(first, wait=False)

    def ready():
        return {each.url: each.source for each in pool.workers() if each.state == "ready"}

    await until(lambda: ready().keys() == {first.url, old.url})
    assert ready()[old.url] == first.url
    answers = [Answer(pool, (n, 2, 3), tokens=300) for n in range(8)]
    await until(lambda: all(answer.tokens for answer in answers))
    await until(lambda: all(each.load.running for each in pool.workers()))
    first.kill()
    old.kill()
    first.start(groups=(new.url,))
    await all_whole(answers)
    await until(lambda: {each.url for each in pool.workers()} == {first.url, new.url})


@with_mesh
async def test_a_group_beyond_loopback_needs_keys(mesh):
    group = mesh.worker(f"tcp://127.0.0.1:{free_port()}")
    first = mesh.worker(groups=(group.url.replace("127.0.0.1", "0.0.0.0"),), nodes=2)
    pool = await mesh.pool(first, wait=False)
    await until(lambda: states(pool) == ["refused"])
    assert "needs --gateway-secret-key" in pool.workers()[0].reason
