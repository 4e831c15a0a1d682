"""A refill leaves what a new load would, at the old addresses."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.harness import quantized
from tests.harness.checkpoints import FAMILIES, tiny_checkpoint
from tests.harness.engine import generate, job, open_engine
from tests.harness.quantized import awq, fp8, gptq
from tests.harness.quantized_experts import WRITERS
from tests.harness.weights import (
    contents,
    load_as_on_a_gpu,
    loaded_parameters,
    refill,
    tensors_in,
)
from tests.workers.models.test_loader import EMBEDDING, HEAD, UP, edit_weights
from trunkline.shared.child import StartupError
from trunkline.workers.device.traits import HOST
from trunkline.workers.parallel.group import Group

plain = partial(tiny_checkpoint, tokenizer=None)
SIZES = dict(hidden_size=256, intermediate_size=128, moe_intermediate_size=128)


def write(folder, family, writer, seed=0, **config):
    quantized.quantized_checkpoint(folder, folder / "twin", family, writer, seed=seed, **config)
    return folder


def assert_refills(old, new, **settings):
    """First every other layer's tensors, which must change nothing else, and then all."""
    group = Group(1, 2, HOST, ())
    load = partial(load_as_on_a_gpu, group=group, tp_size=2, **settings)
    model, _, parameters, _ = load(old)
    addresses = [tensor.data_ptr() for tensor in tensors_in(model)]
    before, after = contents(model), contents(load(new).model)

    tensors = load_file(new / "model.safetensors")
    layers = sorted({name.rpartition(".")[0] for name in tensors})[::2]
    some = {name: each for name, each in tensors.items() if name.rpartition(".")[0] in layers}
    refill(parameters, new, some, **settings)
    edit_weights(old, lambda weights: weights.update(some))
    assert contents(model) == contents(load(old).model) not in (before, after)

    refill(parameters, new, **settings)
    assert contents(model) == after
    assert [tensor.data_ptr() for tensor in tensors_in(model)] == addresses


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(tmp_path, family):
    assert_refills(plain(tmp_path / "old", family), plain(tmp_path / "new", family, seed=1))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss"])
def test_weights_that_are_converted_as_they_load(tmp_path, monkeypatch, family):
    old, new = plain(tmp_path / "old", family), plain(tmp_path / "new", family, seed=1)
    at_once = contents(load_as_on_a_gpu(old, quantization="fp8").model)
    monkeypatch.setattr("trunkline.workers.weights.parameters._CONVERTED_VALUES", 5000)
    assert contents(load_as_on_a_gpu(old, quantization="fp8").model) == at_once
    assert_refills(old, new, quantization="fp8")


@pytest.mark.parametrize(
    ("family", "writer"),
    [
        ("qwen2", awq(library=False)),
        ("mixtral", gptq()),
        ("granite_moe", WRITERS["fp8 channel"]),
        ("deepseek_v3", WRITERS["fp8 blocks"]),
        ("qwen3_moe", WRITERS["w4afp8"]),
        ("llama", WRITERS["int8"]),
        ("gpt_oss", WRITERS["mxfp4"]),
    ],
)
def test_quantized_weights(tmp_path, family, writer):
    assert_refills(*(write(tmp_path / str(seed), family, writer, seed, **SIZES) for seed in (0, 1)))


@pytest.mark.parametrize("tied", [False, True])
def test_an_engine_answers_from_the_new_weights(tmp_path, monkeypatch, tied):
    """In 16 bits, which the CPU's kernels keep in a form of their own."""
    config = dict(dtype="bfloat16", tie_word_embeddings=tied)
    old, new = (plain(tmp_path / str(seed), seed=seed, **config) for seed in (0, 1))
    jobs, seen = [job(range(5, 25))], loaded_parameters(monkeypatch)
    with open_engine(old, disable_radix_cache=True) as engine:
        before = generate(engine, jobs)[0].tokens
        for name in load_file(new / "model.safetensors"):
            refill(seen[0], new, [name])
        after = generate(engine, jobs)[0].tokens
    with open_engine(new) as engine:
        assert before != after == generate(engine, jobs)[0].tokens


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda weights: weights.update({UP: weights[UP][:-1]}), "up_proj.weight has shape"),
        (lambda weights: weights.pop(UP), f"no tensor {UP}"),
        (lambda weights: weights.update(other=torch.ones(1)), "no use for, such as other"),
        (lambda weights: weights.update({HEAD: -weights[EMBEDDING]}), "to which it is tied"),
    ],
)
def test_a_refill_that_is_refused_changes_nothing(tmp_path, edit, message):
    old, new = (plain(tmp_path / str(n), seed=n, tie_word_embeddings=True) for n in (0, 1))
    edit_weights(new, edit)
    model, _, parameters, _ = load_as_on_a_gpu(old)
    before = contents(model)
    with pytest.raises(StartupError, match=message):
        refill(parameters, new)
    assert contents(model) == before


@pytest.mark.parametrize(
    ("writer", "message"),
    [
        (lambda tensors, _: (tensors, tensors), "it is not quantized"),
        (fp8(), "its values are e4m3, not uint4"),
        (gptq(group_size=32), "other weights share each of its scales"),
        (gptq(group_size=32, desc_act=True), "ordered into other groups"),
    ],
)
def test_another_layout_is_refused(tmp_path, writer, message):
    model, _, parameters, _ = load_as_on_a_gpu(
        write(tmp_path / "old", "llama", gptq(group_size=64))
    )
    before = contents(model)
    with pytest.raises(StartupError, match=message):
        refill(parameters, write(tmp_path / "new", "llama", writer, seed=1))
    assert contents(model) == before
