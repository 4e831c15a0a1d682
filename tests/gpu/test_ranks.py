"""Two ranks of one worker. On a single card they use gloo, so only stages keep their graphs."""

import httpx
import pytest

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import Answer
from tests.harness.engine_cases import Reference
from tests.harness.server import Server
from tests.harness.tokenizer import write_byte_tokenizer


@pytest.mark.parametrize(
    ("family", "more"),
    [
        ("llama", ("--tp-size", 2)),
        ("qwen3_moe", ("--tp-size", 2, "--ep-size", 2)),
        ("llama", ("--pp-size", 2)),
        ("llama", ("--pp-size", 2, "--tp-size", 2)),
        ("gpt_oss", ("--pp-size", 2)),  # one stage has the window, and one has none
    ],
    ids=str,
)
def test_two_ranks_give_the_references_greedy_tokens(device, tmp_path, family, more):
    tokenizer = write_byte_tokenizer(tmp_path)
    shape = dict(head_dim=128, dtype="bfloat16")
    if family == "gpt_oss":
        shape["swiglu_limit"] = 7.0  # some releases of transformers use no other
    folder = tiny_checkpoint(tmp_path / "model", family, tokenizer=tokenizer, **shape)
    reference = Reference(folder, tolerance=0.2)
    prompts = [reference.prompt(length, length) for length in (3, 50, 170)]
    sampling = {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True}
    flags = "--device", device.type, "--max-total-tokens", 4096, *more
    with Server(
        folder, *flags, "--chunked-prefill-size", 64, "--tokenizer-worker-num", 1
    ) as server:
        body = {"input_ids": prompts, "sampling_params": sampling}
        replies = httpx.post(f"{server.url}/generate", json=body, timeout=120).json()
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply["output_ids"]) == 24
        reference.assert_greedy(prompt, Answer(reply["output_ids"]))
