"""Data-parallel attention. On a single card the groups use gloo, and so run without graphs."""

from dataclasses import replace

import httpx
import pytest

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import Answer, generate, job, open_engine
from tests.harness.engine_cases import Reference
from tests.harness.server import Server
from tests.harness.tokenizer import write_byte_tokenizer
from trunkline.workers.runner.lockstep import EMPTY

SHAPES = {
    "qwen3_moe": dict(head_dim=128),
    "deepseek_v3": dict(head_dim=128, kv_lora_rank=512, qk_rope_head_dim=64),
    "qwen3_next": dict(head_dim=128),
}


@pytest.fixture(params=SHAPES)
def folder(request, device, tmp_path):
    shape, tokenizer = SHAPES[request.param], write_byte_tokenizer(tmp_path)
    return tiny_checkpoint(
        tmp_path / "model", request.param, tokenizer=tokenizer, dtype="bfloat16", **shape
    )


def test_two_groups_give_the_references_greedy_tokens(device, folder):
    reference = Reference(folder, tolerance=0.2)
    sampling = {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True}
    flags = "-dp 2 --enable-expert-parallel --load-balance-method round_robin"
    flags += " --max-total-tokens 4096 --chunked-prefill-size 64 --tokenizer-worker-num 1"
    with Server(folder, "--device", device.type, *flags.split()) as server:
        for lengths in ((20,), (3, 50, 170)):  # at first, one group is idle
            prompts = [reference.prompt(length, length) for length in lengths]
            body = {"input_ids": prompts, "sampling_params": sampling}
            replies = httpx.post(f"{server.url}/generate", json=body, timeout=120).json()
            for prompt, reply in zip(prompts, replies, strict=True):
                assert len(reply["output_ids"]) == 24
                reference.assert_greedy(prompt, Answer(reply["output_ids"]))
        assert "Starting again" not in server.log()


def test_empty_passes_and_larger_graphs_change_no_answer(device, folder):
    """What other groups make a runner do, which one rank can try with graphs."""
    reference = Reference(folder, tolerance=0.2)
    prompts = [reference.prompt(length, length) for length in (3, 50)]
    settings = dict(max_total_tokens=4096, chunked_prefill_size=64, max_running_requests=8)
    with open_engine(folder, str(device), **settings) as engine:
        runner, forward = engine._runner, engine._runner.forward

        def beside_others(plan):
            for tokens, eager in ((1, False), (40, False), (5, True)):
                forward(replace(EMPTY, agreed_tokens=tokens, eager=eager))
            forward(replace(plan, agreed_tokens=64))

        runner.forward = beside_others
        answers = generate(engine, [job(prompt, 24, logprobs=1) for prompt in prompts])
    for prompt, answer in zip(prompts, answers, strict=True):
        reference.assert_greedy(prompt, answer)
