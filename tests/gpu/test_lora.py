"""The adapters' kernels against plain torch, and the whole GPU path against `peft`."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.harness.adapters import ODD, WIDE, Merged, Tuned, assert_mixed_batch, job_for
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import generate, open_engine
from tests.harness.engine_cases import Reference
from tests.harness.quantized import awq, quantized_checkpoint
from trunkline.workers.features.lora.stack import RANKS, Stack

SHAPE = dict(head_dim=128, intermediate_size=512, max_position_embeddings=1024)
SETTINGS = dict(max_total_tokens=8192, max_running_requests=32, chunked_prefill_size=300)
SETTINGS |= dict(enable_lora=True, max_lora_rank=32, max_loras_per_batch=2)


@pytest.mark.interpretable
@pytest.mark.parametrize(
    ("widths", "inputs", "gated", "chunks", "tokens", "padded"),
    [
        ((320, 64, 72), 576, False, (1, 0, 2), 45, 48),
        ((288, 400, 6, 6), 64, False, (1,), 5, 8),
        ((200, 200), 128, True, (2, 1, 0), 7, 16),
        ((64,), 2304, False, (1,), 1, 1),
        ((64, 64), 64, True, (1, 1), 260, 384),
    ],
)
def test_each_token_gets_its_own_adapter(
    device, dtype, widths, inputs, gated, chunks, tokens, padded
):
    from trunkline.workers.features.lora.cuda import CudaLoRA

    rng = torch.Generator(device).manual_seed(0)
    slots, ranks, outputs = len(chunks), max(chunks) * RANKS, sum(widths)
    shapes = (padded, inputs), (padded, outputs), (slots, ranks, len(widths), inputs)
    x, base, a, b = (
        torch.randn(shape, generator=rng, device=device).to(dtype)
        for shape in (*shapes, (slots, ranks, outputs))
    )
    a, b = a * inputs**-0.5, b * 0.3
    token_slots = np.random.default_rng(0).integers(slots + 1, size=tokens, dtype=np.int32)
    token_slots[0] = 0

    expected = base.float()
    for slot, count in enumerate(chunks):
        own, rank = np.flatnonzero(token_slots == slot), count * RANKS
        for part, columns in enumerate(torch.arange(outputs).split(widths)):
            delta = (
                x[own].float() @ a[slot, :rank, part].float().T @ b[slot, :rank, columns].float()
            )
            expected[own, columns[0] : columns[-1] + 1] += delta
        a[slot, rank:] = b[slot, rank:] = torch.nan  # as an earlier adapter may have left it
    if gated:
        gate, up = expected.chunk(2, dim=1)
        expected = functional.silu(gate) * up

    stack = Stack(a, b, torch.tensor([*chunks, 0], dtype=torch.int32, device=device), widths)
    backend = CudaLoRA(slots, device)
    backend.select(token_slots, 512)
    got = backend.run(lambda _: base.clone(), stack, x, gated=gated)
    assert ((got.float() - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.015
    if device.type == "cuda":  # in a graph, nothing but its edges orders the two streams
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = backend.run(lambda _: base.clone(), stack, x, gated=gated)
        for _ in range(3):
            graph.replay()
            assert replayed.equal(got)


@pytest.mark.parametrize("eager", [True, False])
def test_a_mixed_batch_matches_peft(device, tmp_path, eager):
    folder = tiny_checkpoint(tmp_path / "model", tokenizer=None, dtype="bfloat16", **SHAPE)
    base = Reference(folder, 0.2)
    configs = [WIDE, ODD, WIDE]
    tuned = [Tuned(base, tmp_path / str(n), each, seed=n) for n, each in enumerate(configs)]
    with open_engine(folder, str(device), disable_cuda_graph=eager, **SETTINGS) as engine:
        assert_mixed_batch(engine, [base, *tuned])
        assert_mixed_batch(engine, [base], lengths=(40, 3))
        assert_mixed_batch(engine, [base, tuned[1]], lengths=(400,))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next", "nemotron_h"])
def test_on_recurrent_layers(device, tmp_path, family):
    folder = tiny_checkpoint(tmp_path / "model", family, tokenizer=None, dtype="bfloat16", **SHAPE)
    base = Reference(folder, 0.25)
    inputs = r".*\.(in_proj\w*|q_proj)"  # nothing that could turn a router's choice
    tuned = Merged(base, tmp_path / "adapter", inputs)
    with open_engine(folder, str(device), **SETTINGS) as engine:
        assert_mixed_batch(engine, [base, tuned], lengths=(70, 3))


@pytest.mark.parametrize(("form", "most_error"), [("awq", 0.06), ("fp8", 0.25)])
def test_over_quantized_weights(device, tmp_path, form, most_error):
    """The error is the RMS of the logprobs'. Rounding to FP8 alone makes about 0.14."""
    folder, plain, settings = tmp_path / "model", tmp_path / "twin", {}
    if form == "awq":
        quantized_checkpoint(folder, plain, "llama", awq(128, library=False), **SHAPE)
    else:
        folder, settings = tiny_checkpoint(plain, tokenizer=None, **SHAPE), {"quantization": "fp8"}
    base = Reference(plain, 0)
    models, prompt = [base, Tuned(base, tmp_path / "adapter", WIDE)], base.prompt(40, form)
    jobs = [job_for(each, prompt, 20, logprobs=0, prompt_logprobs=True) for each in models]
    with open_engine(folder, str(device), **SETTINGS | settings) as engine:
        answers = generate(engine, jobs)
    for model, answer in zip(models, answers, strict=True):
        tokens = prompt + answer.tokens
        expected = model.logits(tokens).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
        got = torch.tensor([score.value for score in answer.prompt_logprobs + answer.logprobs])
        assert (got - expected).square().mean().sqrt() < most_error
