"""Graphs that were captured with one checkpoint's weights compute with the next one's."""

import pytest
from safetensors.torch import load_file

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import generate, job, open_engine
from tests.harness.quantized import gptq, quantized_checkpoint
from tests.harness.weights import loaded_parameters, refill

SHAPE = dict(head_dim=128, intermediate_size=512, max_position_embeddings=1024)
SETTINGS = dict(max_total_tokens=1024, max_running_requests=4, chunked_prefill_size=16)
# The checkpoint's writer, and the settings that load it.
CASES = {
    "16 bits": (None, {}),
    "fp8 at load": (None, {"quantization": "fp8"}),
    "gptq": (gptq(group_size=128), {}),
}


def write(folder, writer, seed):
    if writer is None:
        return tiny_checkpoint(folder, "qwen3", tokenizer=None, seed=seed, **SHAPE)
    quantized_checkpoint(folder, folder / "twin", "qwen3", writer, seed=seed, **SHAPE)
    return folder


def logprobs(engine):
    [answer] = generate(engine, [job(range(3, 500, 12), 1, prompt_logprobs=True)])
    return [score.value for score in answer.prompt_logprobs]


@pytest.mark.parametrize(("writer", "loading"), CASES.values(), ids=CASES)
def test_a_refill_under_captured_graphs(device, tmp_path, monkeypatch, writer, loading):
    old, new = (write(tmp_path / str(seed), writer, seed) for seed in (0, 1))
    names, seen = sorted(load_file(new / "model.safetensors")), loaded_parameters(monkeypatch)
    settings = SETTINGS | loading | {"disable_radix_cache": True}
    with open_engine(new, str(device), **settings) as engine:
        expected = logprobs(engine)
    with open_engine(old, str(device), **settings) as engine:
        for some in (names[::2], names[1::2]):
            assert logprobs(engine) != pytest.approx(expected, abs=0.5)
            refill(seen[1], new, some, device, **loading)
        assert logprobs(engine) == pytest.approx(expected, abs=0.05)
