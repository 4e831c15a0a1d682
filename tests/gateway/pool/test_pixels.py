"""An image's pixels cross when a worker asks, and its job goes only to a worker that sees."""

import asyncio
from array import array
from contextlib import closing

from tests.harness.mesh import until, with_mesh
from trunkline.gateway.pool.routing import Route
from trunkline.protocol.images import Image
from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import Job, Load, Output, Pixels, Submit, WorkerInfo
from trunkline.shared.settings.pool import PoolSettings
from trunkline.workers.link import Link

PIXELS = {bytes([n]) * 32: bytes([n]) * 192 for n in range(3)}
IMAGES = tuple(Image(digest, (1, 8, 8), 4 * n, 4 * n + 4) for n, digest in enumerate(PIXELS))
JOB = Job(array("i", range(20)).tobytes(), 20, Sampling(5, 0), images=IMAGES)


class Listener:
    error = None

    def failed(self, error):
        self.error = error

    def flush(self):
        pass


class Worker:
    """A real link, which asks for all of a job's images but the first."""

    def __init__(self, mesh, name, *, images):
        self.url, self.commands = f"ipc://{mesh.folder}/{name}", []
        info = WorkerInfo("words", "v1", 5000, 4096, 16, 8, 4, lark=True, images=images)
        self.task = asyncio.create_task(self._run(Link(self.url, PoolSettings(), info)))
        mesh.tasks.append(self.task)

    def received(self, kind):
        return [each for each in self.commands if isinstance(each, kind)]

    async def _run(self, link):
        with closing(link):
            while True:
                for gateway, command in link.receive(0):
                    self.commands.append(command)
                    if isinstance(command, Submit):
                        wanted = {command.number: [each.digest for each in command.job.images[1:]]}
                        link.send(gateway, Output(Load(), wanted=wanted))
                link.progress(Load())
                await asyncio.sleep(0.005)


@with_mesh
async def test_pixels_go_when_asked_for_also_after_a_failover(mesh):
    blind = Worker(mesh, "blind", images=False)
    seeing = [Worker(mesh, name, images=True) for name in "ab"]
    pool = await mesh.pool(blind, *seeing, load_balance_method="round_robin")
    assert pool.info.images
    for _ in range(6):
        pool.submit(JOB, Listener(), Route(), PIXELS)
    await until(lambda: [len(each.received(Pixels)) for each in seeing] == [6, 6])
    seeing[0].task.cancel()
    await until(lambda: len(seeing[1].received(Pixels)) > 6)
    sent = {each.digest: each.rgb for each in seeing[1].received(Pixels)}
    assert sent == {each.digest: PIXELS[each.digest] for each in IMAGES[1:]}
    assert not blind.commands


@with_mesh
async def test_a_pool_that_cannot_see_says_so(mesh):
    pool, listener = await mesh.pool(Worker(mesh, "blind", images=False)), Listener()
    pool.submit(JOB, listener, Route(), PIXELS)
    error = await until(lambda: listener.error)
    assert not pool.info.images
    assert (error.status, error.message) == (400, "No worker of this server takes images.")
