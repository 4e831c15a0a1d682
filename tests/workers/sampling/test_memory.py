"""A step of more samples than a block, each with every option that copies its logits."""

import pytest

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import generate, job, open_engine
from tests.harness.memory import peak_bytes
from trunkline.workers.runner.interface import LOGITS_BLOCK
from trunkline.workers.sizing import sampling_bytes

VOCAB_SIZE = 8192


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), vocab_size=VOCAB_SIZE)


def engine_for(folder, rows, **settings):
    return open_engine(folder, max_running_requests=rows, max_total_tokens=64 * rows, **settings)


def costly_job(number):
    options = dict(temperature=1.0, seed=number, top_p=0.9, frequency_penalty=number / 1000)
    options |= dict(repetition_penalty=1.5, bad_words=((number,),))
    return job([number], 2, logprobs=1 + number % 3, processed_logprobs=number % 9 > 0, **options)


@pytest.mark.parametrize("rows", [LOGITS_BLOCK, 8 * LOGITS_BLOCK])
def test_it_fits_the_memory_that_is_kept_for_it(folder, rows):
    def serve():
        with engine_for(folder, rows, dtype="bfloat16") as engine:
            generate(engine, [*map(costly_job, range(rows))])

    assert 0.5 < peak_bytes(serve) / sampling_bytes(rows, VOCAB_SIZE) <= 1


def test_each_block_gets_its_own_answers(folder):
    jobs = [costly_job(n) if n % 7 else job([n], 2) for n in range(3 * LOGITS_BLOCK)]
    with engine_for(folder, len(jobs), enable_deterministic_inference=True) as engine:
        together = generate(engine, jobs)[::37]
        apart = generate(engine, jobs[::37])
    assert [(a.tokens, a.logprobs) for a in together] == [(a.tokens, a.logprobs) for a in apart]
