"""`--load-format dummy`: one seeded model for each config, with no weight files."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.harness import quantized
from tests.harness.checkpoints import FAMILIES, tiny_checkpoint
from tests.harness.engine import generate, job, open_engine
from tests.harness.flags import read
from tests.harness.quantized_experts import WRITERS
from tests.harness.reference import BRIEF, load, scheduled_logits, sequences
from tests.harness.tokenizer import write_byte_tokenizer
from tests.harness.weights import contents, load_as_on_a_gpu, tensors_in
from trunkline.shared.checkpoint import weights_fingerprint
from trunkline.supervision.model_folder import model_folder
from trunkline.workers.device.traits import HOST
from trunkline.workers.parallel.group import Group
from trunkline.workers.weights.checkpoint import Part
from trunkline.workers.weights.dummy import RandomTensors

DUMMY = dict(load_format="dummy")


def without_weights(folder):
    (folder / "model.safetensors").unlink()
    return folder


def assert_sane(model):
    logits = scheduled_logits(model, sequences(model.vocab_size, BRIEF))[2]
    assert 0.1 < logits.std() < 10 and len(logits.argmax(1).unique()) > 10


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_computes_numbers_of_a_usual_size(tmp_path, family):
    assert_sane(load(without_weights(tiny_checkpoint(tmp_path, family, tokenizer=None)), **DUMMY))


@pytest.mark.parametrize("family", ["qwen2", "deepseek_v3"])
def test_ranks_hold_their_shares_of_one_model(tmp_path, family):
    """As they would of a checkpoint that held each of its tensors whole."""
    file = tiny_checkpoint(tmp_path, family, tokenizer=None) / "model.safetensors"
    tensors = {name: torch.empty_like(each) for name, each in load_file(file).items()}
    parts = [Part(name, tuple(each.shape), range(len(each))) for name, each in tensors.items()]
    RandomTensors(HOST).read(parts, list(tensors.values()))
    save_file(tensors, file)
    for rank, size, ep_size in [(0, 1, 1), (1, 2, 2), (2, 3, 1)]:
        group, settings = Group(rank, size, HOST, ()), dict(tp_size=size, ep_size=ep_size)
        dummy = load_as_on_a_gpu(tmp_path, group, **settings | DUMMY).model
        assert contents(dummy) == contents(load_as_on_a_gpu(tmp_path, group, **settings).model)


@pytest.mark.parametrize("scheme", WRITERS)
def test_a_quantized_config_gives_the_layouts_of_its_real_weights(tmp_path, monkeypatch, scheme):
    monkeypatch.setattr(quantized, "IGNORED", "$^")
    family = "gpt_oss" if scheme == "mxfp4" else "qwen3_moe"
    sizes = dict(hidden_size=256, intermediate_size=256, moe_intermediate_size=256)
    sizes |= dict(num_hidden_layers=1)
    quantized.quantized_checkpoint(tmp_path, tmp_path / "twin", family, WRITERS[scheme], **sizes)

    def layouts(**settings):
        group = Group(1, 2, HOST, ())
        model = load_as_on_a_gpu(tmp_path, group, tp_size=2, ep_size=2, **settings).model
        return [(tensor.dtype, len(tensor)) for tensor in tensors_in(model)]

    real = layouts()
    without_weights(tmp_path)
    # The writer gives Q, K and V each their own order, which no tool does.
    assert layouts(**DUMMY) == real or scheme == "act-order"
    assert_sane(load(tmp_path, **DUMMY))


@pytest.mark.parametrize("drafter", ["NEXTN", "STANDALONE"])
def test_an_engine_drafts_without_weight_files(tmp_path, drafter):
    folder = tiny_checkpoint(tmp_path / "model", "deepseek_v3", tokenizer=None)
    write_byte_tokenizer(without_weights(folder))
    assert model_folder(read(f"{folder} --load-format dummy"), tmp_path, weights=True) == str(
        folder
    )
    drafting = dict(speculative_algorithm=drafter)
    if drafter == "STANDALONE":
        drafting["speculative_draft_model_path"] = str(folder)
    answers = []
    for settings in (DUMMY, DUMMY | drafting):
        with open_engine(folder, max_total_tokens=256, **settings) as engine:
            answers.append(generate(engine, [job(range(5, 25))])[0].tokens)
    assert answers[0] == answers[1] and len(answers[0]) == 8


def test_the_fingerprint_follows_the_config_and_is_no_real_model_s(tmp_path):
    folder = tiny_checkpoint(tmp_path, tokenizer=None)
    real, dummy = weights_fingerprint(folder), weights_fingerprint(folder, dummy=True)
    assert real != dummy == weights_fingerprint(without_weights(folder), dummy=True)
    quantized.describe(folder, {"quant_method": "fp8"})
    assert weights_fingerprint(folder, dummy=True) != dummy
