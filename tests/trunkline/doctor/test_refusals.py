"""The doctor fails the lines that a server refuses, and judges a folder of configs alone."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.flags import reading
from tests.harness.tokenizer import write_byte_tokenizer
from trunkline.doctor import command
from trunkline.shared.adapters import CONFIG_FILE, WEIGHTS_FILE

DRAFT = "--speculative-algorithm STANDALONE --speculative-draft-model-path"
HEAD = "--speculative-algorithm EAGLE3 --speculative-draft-model-path"
SPLIT = "--prefill-workers 2 --decode-workers 1 --disaggregation-transfer-backend tcp"
LINES = {
    "--enable-hierarchical-cache --hicache-size 9000": "--hicache-size asks for 9000 GB",
    "--enable-hierarchical-cache --hicache-size 1e-9": "less than one page",
    "--hicache-storage-dir {root}/pages --hicache-storage-size 1e-6": "--hicache-storage-size is",
    f"{DRAFT} {{root}}/bare": "has no weights",
    f"{DRAFT} {{root}}/other": "pass --context-length 512",
    f"{DRAFT} {{root}}/damaged": "tokenizer.json cannot be read",
    "--lora-paths a={root}/adapter": "it is for another model",
    "--ssl-keyfile {root}/key": "need --ssl-certfile",
    "--ssl-certfile {root}/none": "Cannot load the TLS files",
    "--store localhost": "--store must look like",
    "--worker-urls tcp://*:1": "names no host",
    "--gateway-secret-key 12": "64 hexadecimal digits",
    "--disaggregation-mode decode --host 0.0.0.0": "needs --worker-secret-key",
    "--disaggregation-mode decode --port 65535 --dp-size 2": "no port 65536",
    f"{SPLIT} --worker-secret-key 12": "64 hexadecimal digits",
    f"{SPLIT} --disaggregation-bootstrap-port 65535": "no port 65536",
    "--tp-size 64": "heads; lower it",
    "--tp-size 64 --speculative-algorithm NEXTN": "heads; lower it",
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    tokenizer = write_byte_tokenizer(root)
    for name in ("model", "bare", "damaged"):
        tiny_checkpoint(root / name, tokenizer=tokenizer)
    (root / "bare/model.safetensors").unlink()
    (root / "damaged/tokenizer.json").write_text("{")
    tiny_checkpoint(root / "other", tokenizer=tokenizer, max_position_embeddings=512)
    (root / "adapter").mkdir()
    (root / "adapter" / CONFIG_FILE).write_text('{"r": 4, "lora_alpha": 4}')
    factors = {f"model.layers.0.mlp.up_proj.lora_{each}.weight": torch.ones(4, 4) for each in "AB"}
    save_file(factors, root / "adapter" / WEIGHTS_FILE)
    return root


def findings(line):
    return list(command.examine(reading(f"--device cpu --port 0 --model-path {line}")))


@pytest.mark.parametrize("flags", LINES)
def test_a_line_that_cannot_start_fails_once(root, flags):
    found = findings(f"{root}/model {flags.format(root=root)}")
    [failure] = [each for each in found if each.level == "FAILED"]
    assert LINES[flags] in failure.fact
    assert ("ok", "architecture", "LlamaForCausalLM", "") in found


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--speculative-algorithm NEXTN", "NEXTN needs"),
        (f"{HEAD} {{root}}/absent", "neither a folder nor a Hub name"),
        (f"{HEAD} {{root}}/other", "The head reads the inputs of layers"),
    ],
)
def test_a_line_that_serves_without_its_drafts_only_warns(root, flags, cause):
    *found, last = findings(f"{root}/model {flags.format(root=root)}")
    assert "FAILED" not in {each.level for each in found}
    assert last.level == "warning"
    assert "without --speculative-algorithm" in last.fact and cause in last.fact


@pytest.mark.parametrize(
    ("changes", "beside", "line"),
    [
        ({}, None, "ok      architecture  LlamaForCausalLM\n"),
        ({}, "NVFP4", "ok      architecture  LlamaForCausalLM, in modelopt (NVFP4)\n"),
        ({}, "INT4_AWQ", "INT4_AWQ"),
        ({"architectures": ["Unheard"], "model_type": "unheard"}, None, "Unheard"),
    ],
)
def test_a_folder_of_configs_alone(root, tmp_path, capsys, changes, beside, line):
    config = json.loads((root / "model/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    if beside:
        described = {"quantization": {"quant_algo": beside}}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(described))
    status, report = command.run(reading(f"{tmp_path} --device cpu --port 0")), capsys.readouterr()
    assert line in report.out
    assert status == ("FAILED  architecture" in report.out) == (not line.startswith("ok"))


def test_weights_that_cannot_be_read_are_not_taken_for_absent(root, tmp_path):
    (tmp_path / "config.json").write_text((root / "model/config.json").read_text())
    (tmp_path / "pytorch_model.bin").touch()
    assert "must be safetensors" in findings(tmp_path)[-1].fact
