"""The pool's contract with its listeners, against worker processes that stay alive."""

import asyncio
import signal
import time

import pytest

from tests.harness.mesh import Answer, all_whole, states, until, with_mesh
from tests.harness.server import free_port
from tests.harness.toy_worker import VOCAB
from trunkline.gateway.pool.pool import Pool
from trunkline.protocol.wire import Cancel, Finish
from trunkline.shared.child import StartupError
from trunkline.shared.metrics import FAILOVERS, GatewayMetrics
from trunkline.shared.settings.pool import PoolSettings
from trunkline.shared.transport.keys import make_key_pair


def running(pool):
    return [worker.load.running for worker in pool.workers()]


@with_mesh
async def test_two_gateways_each_get_their_own_tokens(mesh):
    workers = mesh.worker(), mesh.worker(context_length=2048, recurrent=True)
    pools = [await mesh.pool(*workers) for _ in range(2)]
    answers = [Answer(pools[n % 2], [n, 7], seed=n, logprobs=n % 3 or None) for n in range(200)]
    await all_whole(answers)
    for n, answer in enumerate(answers):
        values = [logprob and -logprob.value for logprob in answer.logprobs]
        assert values == (answer.tokens if n % 3 else [None] * 20)
    assert pools[0].info.context_length == 2048 and pools[0].info.recurrent

    stop = answers[0].tokens[5]
    stopped = await Answer(pools[0], [0, 7], stop_token_ids=(stop,)).end()
    assert (stopped.reason, stopped.tokens) == (Finish.STOP, answers[0].tokens[:6])

    heard = [[], []]
    for pool, cancels in zip(pools, heard, strict=True):
        pool.on_cancel = lambda *cancel, cancels=cancels: cancels.append(cancel)
    pools[0].relay(Cancel("tenant", "name"))
    pools[1].relay(Cancel("other", None))
    await until(lambda: all(heard))
    await all_whole([Answer(pool) for pool in pools for _ in range(8)])
    assert heard == [[("other", None)], [("tenant", "name")]]


@with_mesh
async def test_a_bad_job_or_listener_disturbs_no_neighbour(mesh):
    class Faulty(Answer):
        def token(self, token, logprob):
            raise RuntimeError("a bug in one request's parser")

    class Leaving(Answer):
        def token(self, token, logprob):
            super().token(token, logprob)
            self.state.abort()

    pool = await mesh.pool(mesh.worker())
    before = Answer(pool, seed=1)
    refused = Answer(pool, [VOCAB])
    unsendable = Answer(pool, top_k=2**70)
    unreadable = Answer(pool, top_k=1.5)
    faulty, leaving = Faulty(pool, tokens=4000), Leaving(pool, tokens=4000)
    assert unsendable.calls == []  # never from inside submit
    await all_whole([before, Answer(pool, seed=2)])

    for answer, words in ((refused, "vocabulary"), (unsendable, "sent"), (unreadable, "top_k")):
        assert (answer.calls, answer.error.status) == (["failed"], 400)
        assert words in answer.error.message
    assert (faulty.calls, faulty.error.status) == (["accepted", "failed"], 500)
    assert (leaving.calls, len(leaving.tokens), leaving.flushed) == (["accepted"], 1, True)
    await until(lambda: running(pool) == [0], seconds=10)


@with_mesh
async def test_cached_tokens_follow_the_salt_and_a_flush(mesh):
    pool = await mesh.pool(mesh.worker())

    async def cached(salt=b""):
        return (await Answer(pool, range(65), 2, salt=salt).whole()).cached

    assert [await cached(), await cached(), await cached(b"other")] == [0, 64, 0]
    await pool.flush_cache()
    assert await cached() == 0


@pytest.mark.parametrize("fate", [signal.SIGCONT, signal.SIGKILL])
@with_mesh
async def test_a_flush_returns_only_when_each_worker_has_heard_or_is_lost(mesh, fate):
    workers = mesh.worker(), mesh.worker()
    pool = await mesh.pool(*workers)
    workers[1].signal(signal.SIGSTOP)
    flush = asyncio.create_task(pool.flush_cache())
    await asyncio.sleep(0.3)
    early = flush.done()
    workers[1].signal(fate)
    await asyncio.wait_for(flush, 60)
    assert not early


@with_mesh
async def test_a_full_worker_passes_requests_on_and_a_full_pool_says_429(mesh):
    workers = mesh.worker(rows=1, queue=0), mesh.worker(rows=5, queue=0)
    pool = await mesh.pool(*workers, load_balance_method="round_robin")
    answers = [Answer(pool, tokens=4000, seed=n) for n in range(8)]
    await until(lambda: all(answer.calls for answer in answers))
    assert sorted(answer.calls[0] for answer in answers) == ["accepted"] * 6 + ["failed"] * 2
    assert {answer.error.status for answer in answers if answer.error} == {429}


@with_mesh
async def test_a_stalled_gateway_blames_nobody_and_resumes_what_workers_dropped(mesh):
    patient = mesh.worker()
    hasty = mesh.worker(settings=PoolSettings(heartbeat_timeout=1))
    pool = await mesh.pool(patient, hasty, heartbeat_timeout=1, load_balance_method="round_robin")
    answers = [Answer(pool, tokens=500, seed=n) for n in range(2)]
    await until(lambda: all(answer.tokens for answer in answers))
    time.sleep(2)  # noqa: ASYNC251 - the whole event loop stands still
    assert [answer.state.crashes for answer in answers] == [0, 0]
    await all_whole(answers)
    assert mesh.metrics.totals()[0][FAILOVERS] == 1


@with_mesh
async def test_a_step_longer_than_the_heartbeat_timeout_is_not_death(mesh):
    pool = await mesh.pool(mesh.worker(step_seconds=2.2), heartbeat_timeout=1.5)
    await Answer(pool, tokens=1).whole()
    assert mesh.metrics.totals()[0][FAILOVERS] == 0


@with_mesh
async def test_a_worker_drops_the_requests_of_a_gateway_that_has_gone(mesh):
    worker = mesh.worker(step_seconds=0.05)
    leaving, staying = await mesh.pool(worker), await mesh.pool(worker)
    doomed, _ = Answer(leaving, tokens=4000), Answer(staying, tokens=4000)
    await until(lambda: running(staying) == [2])
    await leaving.close()
    assert doomed.error.status == 503
    await until(lambda: running(staying) == [1])


@with_mesh
async def test_workers_join_and_leave_by_file_and_by_name(mesh, tmp_path):
    port = free_port()
    named, listed = mesh.worker(f"tcp://127.0.0.1:{port}"), mesh.worker()
    file = tmp_path / "workers"
    pool = await mesh.pool(wait=False, worker_urls=(f"file://{file}",))
    answer = Answer(pool, tokens=4000)  # waits for the first worker

    file.write_text(f"\ufeff# a comment\r\n {listed.url}\r\n")
    await until(lambda: answer.tokens)
    file.write_text(f"dns://localhost:{port}\n")
    await until(lambda: [(w.url, w.state) for w in pool.workers()] == [(named.url, "ready")])
    moved_at = len(answer.tokens)
    await until(lambda: len(answer.tokens) > moved_at)
    assert answer.tokens == answer.expected()[: len(answer.tokens)]
    assert listed.exit_code is None


@with_mesh
async def test_a_worker_that_dies_in_the_handshake_is_not_taken_for_a_key_problem(mesh):
    worker = mesh.worker()
    await mesh.pool(worker)
    worker.signal(signal.SIGSTOP)
    pool = await mesh.pool(worker, wait=False)
    await asyncio.sleep(0.3)  # the kernel accepts the connection, and nobody answers
    worker.kill()
    await until(lambda: pool.workers()[0].reason)
    assert (states(pool), pool.workers()[0].reason) == (["connecting"], "it closed the connection")


@with_mesh
async def test_one_worker_under_two_urls_counts_once(mesh, tmp_path):
    worker = mesh.worker()
    (tmp_path / "alias").symlink_to(worker.url.removeprefix("ipc://"))
    pool = await mesh.pool(worker, wait=False, worker_urls=(f"ipc://{tmp_path}/alias",))
    await until(lambda: sorted(states(pool)) == ["ready", "refused"])
    assert any("same worker" in status.reason for status in pool.workers())


@with_mesh
async def test_only_a_listed_key_with_the_same_model_gets_in(mesh):
    worker_key, listed, stranger = make_key_pair(), make_key_pair(), make_key_pair()
    keys = PoolSettings(worker_secret_key=worker_key.secret, gateway_public_keys=(listed.public,))
    worker = mesh.worker(f"tcp://127.0.0.1:{free_port()}", settings=keys)
    other_model = mesh.worker(tokenizer="other words")

    def pool(target, secret=None, public=None):
        return mesh.pool(target, wait=False, gateway_secret_key=secret, worker_public_key=public)

    await Answer(await pool(worker, listed.secret, worker_key.public)).whole()
    for refused, reason in (
        (
            await pool(worker, stranger.secret, worker_key.public),
            "not in its --gateway-public-keys",
        ),
        (await pool(worker, listed.secret, stranger.public), "--worker-public-key belongs"),
        (await pool(worker), "both ends have keys"),
        (await pool(other_model), "different models"),
    ):
        await until(lambda refused=refused: states(refused) == ["refused"])
        assert reason in refused.workers()[0].reason
        assert not refused.healthy


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"worker_urls": ("tcp://192.0.2.1:1",)}, "beyond loopback"),
        ({"worker_urls": ("dns://workers.invalid:1",)}, "beyond loopback"),
        ({"worker_urls": ("http://127.0.0.1:1",)}, "not a worker's URL"),
        ({"gateway_secret_key": "0" * 64}, "--worker-public-key is missing"),
        ({"gateway_secret_key": "short", "worker_public_key": "0" * 64}, "64 hexadecimal"),
    ],
)
def test_bad_settings_stop_the_start_before_any_connection(settings, words):
    with pytest.raises(StartupError, match=words):
        Pool(PoolSettings(**settings), (), 0, "words", GatewayMetrics())


@with_mesh
async def test_a_request_that_comes_after_the_close_ends_at_once(mesh):
    pool = await mesh.pool()
    await pool.close()
    answer = await Answer(pool).end()
    assert (answer.error.status, answer.error.code) == (503, "shutting_down")
