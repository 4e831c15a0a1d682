"""Each format through the whole GPU path, against its dequantized weights on the CPU."""

import httpx
import pytest
import torch

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import Answer, generate, job, open_engine
from tests.harness.engine_cases import Reference
from tests.harness.quantized import awq, eight_bits, gptq, modelopt, quantized_checkpoint
from tests.harness.quantized_experts import WRITERS
from tests.harness.server import Server
from tests.harness.tokenizer import write_byte_tokenizer
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.models.loader import load_model
from trunkline.workers.parallel.group import Group

SHAPE = dict(head_dim=128, intermediate_size=512, max_position_embeddings=1024)
SETTINGS = dict(max_total_tokens=1024, max_running_requests=4, chunked_prefill_size=16)
# The writer, bits for each weight with its share of the scales, and the RMS error of a logprob.
FORMATS = {
    "fp8 at load": (None, 8 + 32 / 512, 0.2),
    "fp8 blocks": (eight_bits("float", (128, 128)), 8, 0.2),
    "int8": (eight_bits("int"), 8 + 32 / 512, 0.08),
    "awq": (awq(128, library=False), 4 + 20 / 128, 0.05),
    "gptq act-order": (gptq(group_size=128, desc_act=True), 4 + 20 / 128 + 32 / 512, 0.05),
    "gptq 8 bits": (gptq(bits=8, group_size=128), 8 + 24 / 128, 0.05),
    "nvfp4": (modelopt(), 4.5 + 32 / 512, 0.05),
}


def write(folder, name):
    """Returns the setting that serves it."""
    if FORMATS[name][0] is None:
        tiny_checkpoint(folder, "qwen3", tokenizer=None, **SHAPE)
        return {"quantization": "fp8"}
    quantized_checkpoint(folder, folder / "twin", "qwen3", FORMATS[name][0], **SHAPE)
    return {}


@pytest.mark.parametrize("name", FORMATS)
def test_prompts_and_answers_have_the_reference_logprobs(device, tmp_path, name):
    assert_close_to_the_cpu(tmp_path, device, write(tmp_path, name), FORMATS[name][2])


@pytest.mark.parametrize(
    ("family", "scheme", "most_error"),
    [
        ("qwen3_5_moe", "fp8 blocks", 0.25),
        ("qwen3_5_moe", "nvfp4 and fp8", 0.25),
        ("qwen3_next", "4 bits", 0.08),
        ("nemotron_h", "fp8 tensor", 0.25),
    ],
)
def test_hybrids(device, tmp_path, family, scheme, most_error):
    sizes = dict(linear_key_head_dim=128, linear_value_head_dim=128, moe_intermediate_size=128)
    sizes |= dict(SHAPE, dtype="bfloat16")
    quantized_checkpoint(tmp_path, tmp_path / "twin", family, WRITERS[scheme], **sizes)
    assert_close_to_the_cpu(tmp_path, device, {"max_total_tokens": 8192}, most_error)


def assert_close_to_the_cpu(tmp_path, device, settings, most_error):
    settings, prompt = SETTINGS | settings, list(range(3, 500, 12))
    with open_engine(tmp_path, str(device), **settings) as engine:
        [answer] = generate(engine, [job(prompt, 20, logprobs=0, prompt_logprobs=True)])
    with open_engine(tmp_path, **settings) as engine:
        [reference] = generate(engine, [job(prompt + answer.tokens, 1, prompt_logprobs=True)])
    got = torch.tensor([score.value for score in answer.prompt_logprobs + answer.logprobs])
    errors = got - torch.tensor([score.value for score in reference.prompt_logprobs])
    for some in (errors[:-20], errors[-20:]):  # in steps of many tokens, and of one
        assert some.square().mean().sqrt() < most_error


@pytest.mark.parametrize("name", FORMATS)
def test_the_weights_take_the_memory_that_the_format_implies(device, allocated, tmp_path, name):
    from trunkline.workers.kernels.cuda import CudaKernels

    def held(folder, **settings):
        before = allocated()
        settings, kernels = ModelSettings(**settings), CudaKernels(device)
        model = load_model(folder, settings, device, kernels, Group.single()).model
        assert model.dtype == torch.bfloat16
        return allocated() - before

    settings = write(tmp_path / "model", name)
    plain = held(tiny_checkpoint(tmp_path / "plain", "qwen3", tokenizer=None, **SHAPE))
    ignored = 0 if settings else 256 * 512  # one k_proj
    count = 2 * (1024 + 4 * 512) * 512 - ignored
    quantized = held(tmp_path / "model", **settings) - (plain - 2 * count)
    assert quantized == pytest.approx(count * FORMATS[name][1] / 8, rel=0.03)


def test_two_ranks_may_divide_groups_that_are_out_of_order(device, tmp_path):
    folder, twin = tmp_path / "model", tmp_path / "twin"
    writer = gptq(group_size=128, desc_act=True)
    quantized_checkpoint(folder, twin, "qwen3", writer, **SHAPE | {"num_hidden_layers": 1})
    write_byte_tokenizer(folder)
    flags = "--device", device.type, "--tp-size", 2, "--max-total-tokens", 1024
    with Server(
        folder, *flags, "--chunked-prefill-size", 16, "--tokenizer-worker-num", 1
    ) as server:
        reference = Reference(twin, tolerance=0.2)
        prompt = reference.prompt(40, 0)
        sampling = {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling}
        reply = httpx.post(f"{server.url}/generate", json=body, timeout=120).json()
    assert len(reply["output_ids"]) == 24
    reference.assert_greedy(prompt, Answer(reply["output_ids"]))
