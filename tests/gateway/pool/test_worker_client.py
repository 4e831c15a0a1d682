"""A pool against a scripted ROUTER, for what a real worker does rarely or never."""

import time
from array import array

import msgspec
import pytest
import zmq

from tests.harness.mesh import Answer, states, until, with_mesh
from trunkline.protocol.wire import (
    AskQuarantine,
    Finish,
    Hello,
    Load,
    Output,
    QuarantineGranted,
    Submit,
    Welcome,
    WorkerInfo,
)
from trunkline.shared.transport import frames

INFO = WorkerInfo("words", "v1", 100, 64, 16, 8, 4, lark=True)


class Script:
    def __init__(self, folder):
        self.url = f"ipc://{folder}/script"
        self.socket = zmq.Context.instance().socket(zmq.ROUTER)
        self.socket.bind(self.url)

    async def batch_of(self, kind):
        while await until(lambda: self.socket.poll(0)):
            self.route, data = self.socket.recv_multipart()
            batch = [frames.decode_command(raw) for raw in frames.decode_batch(data)[1]]
            if batch and isinstance(batch[0], kind):
                return batch
        return None

    async def welcome(self, info=INFO, shares=True, rollouts=True):
        [hello] = await self.batch_of(Hello)
        self.say(0, Welcome("id", info, Load(), shares, rollouts))
        return hello

    def say(self, sequence, message):
        self.socket.send_multipart([self.route, frames.encode((sequence, message))])


def token(submit, value):
    numbers, tokens = array("q", [submit.number]).tobytes(), array("i", [value]).tobytes()
    return Output(Load(), accepted=[submit.number], numbers=numbers, tokens=tokens)


@pytest.mark.parametrize("fault", ["gap", "garbage"])
@with_mesh
async def test_a_lost_message_ends_the_connection_and_the_request_resumes(mesh, fault):
    script = Script(mesh.folder)
    with script.socket:
        pool = await mesh.pool(script, wait=False)
        first_hello = await script.welcome()
        await pool.wait_ready()
        answer = Answer(pool, [1, 2], prompt_logprobs=True)
        [first] = await script.batch_of(Submit)
        script.say(1, token(first, 10))
        script.say(*((3, token(first, 12)) if fault == "gap" else (2, "nonsense")))

        assert (await script.welcome()).gateway_id != first_hello.gateway_id
        [second] = await script.batch_of(Submit)
        assert list(array("i", second.job.tokens)) == [1, 2, 10]
        assert (second.job.prompt_length, second.job.resumed) == (2, True)
        script.say(1, token(first, 99))  # of the earlier attempt
        script.say(2, token(second, 11))
        await until(lambda: len(answer.tokens) == 2)
        assert (answer.tokens, answer.calls) == ([10, 11], ["accepted"])


@with_mesh
async def test_a_request_is_queued_until_it_is_admitted_or_an_older_worker_answers(mesh):
    script = Script(mesh.folder)
    with script.socket:
        pool = await mesh.pool(script, wait=False)
        state = Answer(pool).state
        assert state.stage == "held"
        await script.welcome()
        [submit] = await script.batch_of(Submit)
        assert state.stage == "queued"
        script.say(1, token(submit, 10))
        await until(lambda: state.stage == "running")
        assert state.admitted_at is None

        state = Answer(pool).state
        [submit] = await script.batch_of(Submit)
        script.say(2, Output(Load(), accepted=[submit.number], admitted={submit.number: 100.0}))
        await until(lambda: state.stage == "running")
        script.say(3, Output(Load(), admitted={submit.number: 0.0}))
        await until(lambda: state.preemptions == 1)
        assert state.admitted_at < time.monotonic() - 100
        script.say(4, "nonsense")
        await until(lambda: state.stage == "held")


@with_mesh
async def test_a_request_whose_output_can_never_be_read_ends_with_the_cause(mesh):
    script = Script(mesh.folder)
    with script.socket:
        answer = Answer(await mesh.pool(script, wait=False, max_request_crashes=3))
        for attempt in range(3):
            await script.welcome()
            if quarantined := attempt == 2:
                await script.batch_of(AskQuarantine)
                script.say(1, QuarantineGranted())
            await script.batch_of(Submit)
            script.say(1 + quarantined, "nonsense")
        assert "cannot be read" in (await answer.end()).error.message


@with_mesh
async def test_a_worker_that_dies_after_the_last_token_needs_no_successor(mesh):
    script = Script(mesh.folder)
    with script.socket:
        pool = await mesh.pool(script, wait=False)
        await script.welcome()
        await pool.wait_ready()
        full, stopped = Answer(pool, tokens=1), Answer(pool, stop_token_ids=(7,))
        submits = await script.batch_of(Submit)
        assert len(submits) == 2  # one turn's requests are one message
        for sequence, submit in enumerate(submits, 1):
            script.say(sequence, token(submit, 7))
    assert [(await answer.end()).reason for answer in (full, stopped)] == [
        Finish.LENGTH,
        Finish.STOP,
    ]


@with_mesh
async def test_a_worker_that_knows_only_xgrammar_is_refused_by_name(mesh):
    script = Script(mesh.folder)
    with script.socket:
        pool = await mesh.pool(script, wait=False)
        await script.welcome(msgspec.structs.replace(INFO, lark=False))
        await until(lambda: states(pool) == ["refused"])
        assert "upgrade the workers" in pool.workers()[0].reason


@with_mesh
async def test_a_worker_of_an_unknown_role_is_refused_by_name(mesh):
    script = Script(mesh.folder)
    with script.socket:
        pool = await mesh.pool(script, wait=False)
        await script.welcome(msgspec.structs.replace(INFO, role="juggler"))
        await until(lambda: states(pool) == ["refused"])
        assert "juggler" in pool.workers()[0].reason


@pytest.mark.parametrize("lacking", ["shares", "rollouts"])
@with_mesh
async def test_a_worker_that_would_ignore_part_of_a_job_is_refused_by_name(mesh, lacking):
    script = Script(mesh.folder)
    with script.socket:
        pool = await mesh.pool(script, wait=False)
        await script.welcome(**{lacking: False})
        await until(lambda: states(pool) == ["refused"])
        assert "upgrade the workers first" in pool.workers()[0].reason
