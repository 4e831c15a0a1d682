import asyncio
import time
import tracemalloc

import pytest
from msgspec.structs import replace

from tests.harness.core import core_of, request
from tests.harness.mesh import until, with_mesh
from trunkline.gateway.api.base.fold import fold
from trunkline.gateway.errors import ApiError
from trunkline.gateway.limits.budget import Budget
from trunkline.gateway.limits.rates import KeyRates
from trunkline.gateway.request import Caller
from trunkline.shared.settings.limits import LimitSettings

LONG = {"max_tokens": 3900, "ignore_eos": True}


@with_mesh
async def test_a_clients_request_takes_one_place_until_its_last_generation_is_over(mesh):
    rates = KeyRates(LimitSettings(key_max_concurrency=1), mesh.folder, "ab")
    core, asked = await core_of(mesh, mesh.worker(), rates=rates), request(**LONG)
    parts = [await core.start(asked), await core.start(asked)]  # as /generate and tool loops do
    exempt = replace(asked, caller=Caller("line", "a", batch=True)), replace(request(), age=1.0)
    for other in (request(tenant="b"), *exempt):
        (await core.start(other)).close()
    while parts:
        with pytest.raises(ApiError, match="1 requests at a time"):
            await core.start(request())
        parts.pop().close()
    with pytest.raises(ApiError, match="maximum context length"):
        await core.start(request(max_tokens=5000))
    await fold(await core.start(request(max_tokens=1)))
    await fold(await core.start(request(max_tokens=1)))


@with_mesh
async def test_a_key_pays_for_its_usage_as_it_goes_and_not_for_a_refusal(mesh):
    rates, spent = KeyRates(LimitSettings(key_tokens_per_minute=10**6), mesh.folder, "a"), []
    rates.spend = lambda _, tokens: spent.append(tokens)
    core = await core_of(mesh, mesh.worker(rows=2, queue=0), rates=rates)
    with await core.start(request([1] * 100, n=2, **LONG)) as generation:
        with pytest.raises(ApiError, match="full"):
            await core.start(request([2] * 1000))
        await until(lambda: sum(spent) > 110)
    assert sum(spent) == 100 + generation.usage.completion_tokens


@with_mesh
async def test_prompts_that_arrive_together_cannot_all_pass_the_limit(mesh):
    rates = KeyRates(LimitSettings(key_tokens_per_minute=1500), mesh.folder, "a")
    core, began = await core_of(mesh, mesh.worker(), rates=rates), time.monotonic()
    starts = [core.start(request([1] * 1000, n=9, max_tokens=1)) for _ in range(8)]
    results = await asyncio.gather(*starts, return_exceptions=True)
    refused = [each for each in results if isinstance(each, ApiError)]
    assert len(refused) == 6
    assert all(20 - (time.monotonic() - began) <= each.retry_after <= 22 for each in refused)


@with_mesh
async def test_an_answer_that_outgrows_its_keys_share_ends_alone(mesh):
    answers = Budget(4 << 20)
    core = await core_of(mesh, mesh.worker(step_seconds=0), answers=answers)
    others = [await core.start(request(tenant=t, max_tokens=800, ignore_eos=True)) for t in "ab"]
    with pytest.raises(ApiError, match="max-answer-memory-mb") as error:
        await fold(await core.start(request(n=32, logprobs=0, **LONG)))
    assert error.value.code == "answer_too_large"
    for other in others:
        assert [answer.ended.reason for answer in await fold(other)] == ["length"]
    scoring = request([1] * 4000, n=128, logprobs=5, prompt_logprobs=True)
    with pytest.raises(ApiError, match="max-answer-memory-mb"):
        await core.start(scoring)
    assert answers.total == 0


@with_mesh
async def test_the_estimate_covers_what_unread_answers_take(mesh):
    answers = Budget(2**31)
    core = await core_of(mesh, mesh.worker(step_seconds=0), answers=answers)
    for id_ in range(50_000):
        core.decoder.data(id_)  # a table that all requests share
    tracemalloc.start()
    try:
        with await core.start(request(n=64, max_tokens=200, logprobs=0)) as generation:
            await until(lambda: generation.over)
            await asyncio.sleep(0.3)
            assert tracemalloc.get_traced_memory()[0] < 1.25 * answers.total
            sizes = [len(batch) async for batch in generation.in_batches()]
            assert len(sizes) > 1 and max(sizes) <= 8192 and generation.done
    finally:
        tracemalloc.stop()
