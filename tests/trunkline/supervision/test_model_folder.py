"""Flags that change a checkpoint's files."""

import json
import shutil
from pathlib import Path

import pytest

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.flags import read
from tests.harness.reference import assert_matches_reference, load
from trunkline.shared.checkpoint import tokenizer_fingerprint, weights_fingerprint
from trunkline.shared.child import StartupError
from trunkline.shared.settings.model import ModelSettings
from trunkline.supervision.model_folder import model_folder
from trunkline.supervision.overrides import read_config
from trunkline.workers.models.loader import ModelConfig

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture
def model(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", tokenizer=None, max_position_embeddings=64)
    (folder / "tokenizer.json").write_text("{}")
    (folder / "chat_template.jinja").write_text("own")
    return folder


def test_without_such_flags_the_checkpoint_is_used_as_it_is(model, tmp_path):
    assert model_folder(read(f"{model} --tokenizer {model}"), tmp_path, weights=True) == str(model)


def test_a_rope_scaling_stretches_the_context_and_changes_the_fingerprint(model, tmp_path):
    before = (model / "config.json").read_bytes()
    settings = read(f"{model} --rope-scaling '{json.dumps(YARN)}'")
    folder, again = (model_folder(settings, tmp_path, weights=True) for _ in range(2))
    assert (load(model).context_length, load(folder).context_length) == (64, 256)
    assert_matches_reference(folder)
    assert weights_fingerprint(again) == weights_fingerprint(folder) != weights_fingerprint(model)
    assert (model / "config.json").read_bytes() == before


def test_another_tokenizer_replaces_all_of_the_models(model, tmp_path):
    (other := tmp_path / "other").mkdir()
    settings = read(f"{model} --tokenizer {other}")
    with pytest.raises(StartupError, match=r"--tokenizer-path: .* has no tokenizer"):
        model_folder(settings, tmp_path, weights=True)
    (other / "tokenizer.json").write_text('{"other": 1}')
    folder = model_folder(settings, tmp_path, weights=True)
    assert tokenizer_fingerprint(folder) == tokenizer_fingerprint(other)
    assert weights_fingerprint(folder) == weights_fingerprint(model)
    assert not Path(folder, "chat_template.jinja").exists()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """One repository. Its configs come at once, and `fetched` lists all else that was asked for."""
    folder, snapshot = tiny_checkpoint(tmp_path / "repository"), tmp_path / "hub/models--a--b"
    (snapshot := snapshot / "snapshots" / ("0" * 40)).mkdir(parents=True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # the judging process finds the snapshot
    fetched = []

    def fetch(name, revision, cache, patterns, show_progress):
        for file in (file for pattern in patterns for file in folder.glob(pattern)):
            shutil.copy(file, snapshot)
        fetched.extend(pattern for pattern in patterns if "*" not in pattern)
        return snapshot

    monkeypatch.setattr("trunkline.shared.checkpoint.fetch", fetch)
    return f"a/b --download-dir {tmp_path / 'hub'}", fetched


def test_a_model_is_judged_before_its_weights_are_fetched_and_only_then(hub, tmp_path, monkeypatch):
    line, fetched = hub
    unknown = """--hf-overrides '{"quantization_config": {"quant_method": "quark"}}'"""
    with pytest.raises(StartupError, match=r"^a/b cannot be served: it is quantized with quark"):
        model_folder(read(f"{line} {unknown}"), tmp_path, weights=True)
    assert not fetched
    folder = model_folder(read(line), tmp_path, weights=True)
    assert fetched == ["model.safetensors"]
    monkeypatch.setattr("sys.executable", "/nonexistent")
    assert model_folder(read(line), tmp_path, weights=True) == folder


def test_a_head_is_judged_against_its_model_before_its_weights_are_fetched(hub, tmp_path):
    line, fetched = hub
    (refs := tmp_path / "hub/models--a--b/refs").mkdir()
    (refs / "main").write_text("0" * 40)
    served = tiny_checkpoint(tmp_path / "served", tokenizer=None, hidden_size=32)
    line = f"{served} --speculative-algorithm EAGLE3 --speculative-draft-model-path {line}"
    with pytest.raises(StartupError, match=r"^--speculative-draft-model-path: The head is for a"):
        model_folder(read(line), tmp_path, weights=True)
    assert not fetched


@pytest.mark.parametrize(
    ("overrides", "theta", "context"),
    [
        ({"rope_scaling": YARN}, 7, 256),
        ({"rope_theta": 9}, 9, 64),
        ({"text_config": {"rope_parameters": YARN}}, 7, 256),
        ({"text_config": {"max_position_embeddings": 32}}, 7, 32),
        ({"max_position_embeddings": 32}, 7, 32),
    ],
)
def test_overrides_reach_a_text_config_and_keep_its_other_fields(model, overrides, theta, context):
    text = {key: value for key, value in read_config(model, None).items() if "rope" not in key}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 7}
    whole = {"architectures": ["Mistral3ForConditionalGeneration"], "text_config": text}
    (model / "config.json").write_text(json.dumps(whole))
    rope = ModelConfig.parse(
        read_config(model, overrides), model, None, ModelSettings()
    ).family.rope
    assert (rope.rope_theta, rope.default_length()) == (theta, context)
