"""The work that one request may cause."""

import asyncio
import signal

import pytest
from msgspec.structs import replace

from tests.harness.core import core_of, request
from tests.harness.mesh import until, with_mesh
from trunkline.gateway.api.base.fold import fold
from trunkline.gateway.events import Logprobs
from trunkline.gateway.request import Caller, Format
from trunkline.gateway.structure.structure import Structure


@with_mesh
async def test_a_prompt_is_scored_once_and_before_any_of_its_tokens(mesh):
    worker = mesh.worker(journal=f"{mesh.folder}/jobs")
    core = await core_of(mesh, worker)
    asked = request([1, 2, 3], [4, 5], n=10, max_tokens=2, logprobs=0, prompt_logprobs=True)
    with await core.start(asked) as generation:
        events = [event async for batch in generation for event in batch]
    assert sum(job.sampling.prompt_logprobs for job in worker.jobs()) == 2
    for index in range(20):
        first, *rest = (event for event in events if event.choice == index)
        assert first.of_prompt and [t.id for t in first.tokens] == asked.prompts[index // 10]
        assert [event.of_prompt for event in rest if isinstance(event, Logprobs)] == [False] * 2


@with_mesh
async def test_a_long_scored_prompt_opens_one_choice_in_a_batch_and_slows_no_later_token(mesh):
    core = await core_of(mesh, mesh.worker(step_seconds=0))
    options = {"n": 8, "max_tokens": 20, "ignore_eos": True, "logprobs": 20}
    with await core.start(request([7] * 1000, prompt_logprobs=True, **options)) as generation:
        await until(lambda: generation.over)
        batches = [batch async for batch in generation.in_batches()]
    opened = set()
    for batch in batches:
        new = {event.choice for event in batch if not isinstance(event, Logprobs)} - opened
        assert len(new) <= 1
        opened |= new
    assert len(opened) == 8 and len(batches) <= 10


@with_mesh
async def test_prompts_share_one_reading_of_their_format(mesh, monkeypatch):
    formats, plan = [], Structure.plan
    monkeypatch.setattr(
        Structure, "plan", lambda s, r, *a: formats.append(r.format) or plan(s, r, *a)
    )
    worker = mesh.worker(journal=f"{mesh.folder}/jobs")
    core = await core_of(mesh, worker)
    asked = replace(request(*"abcd", max_tokens=1), format=Format("regex", "x+"))
    await fold(await core.start(asked))
    assert list(filter(None, formats)) == [asked.format]
    assert [job.constraint is not None for job in worker.jobs()] == [True] * 4


@with_mesh
async def test_a_key_submits_a_bounded_number_of_choices_in_a_turn_of_the_loop(mesh):
    core = await core_of(mesh, mesh.worker(step_seconds=0, queue=10_000))
    submit, counts = core.pool.submit, [0]

    def counted(*arguments):
        counts[-1] += 1
        return submit(*arguments)

    core.pool.submit = counted
    starts = asyncio.gather(*(core.start(request(*"abcd", n=128)) for _ in range(16)))
    while not starts.done():
        counts.append(0)
        await asyncio.sleep(0)
    for generation in await starts:
        generation.close()
    assert sum(counts) == 16 * 512 and max(counts) <= 600


@pytest.mark.parametrize("batch", [False, True])
@with_mesh
async def test_a_key_does_not_outrun_a_worker_that_is_slow_to_take_its_choices(mesh, batch):
    asked = replace(request("a", n=128), caller=Caller("test", "a", batch=batch))
    worker = mesh.worker()
    core = await core_of(mesh, worker)
    worker.signal(signal.SIGSTOP)
    starts = asyncio.gather(*(core.start(asked) for _ in range(64)))
    await until(lambda: core.pool.unanswered(asked.caller.share) >= 512)
    for _ in range(200):  # turns of the loop; unhindered, it would need 50
        await asyncio.sleep(0)
    assert core.pool.unanswered(asked.caller.share) < 2048
    starts.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starts
