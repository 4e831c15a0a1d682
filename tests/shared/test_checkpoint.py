"""Finding a checkpoint's files, and telling checkpoints apart."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from tests.harness.checkpoints import TOKENIZERS, tiny_checkpoint
from tests.harness.server import ROOT
from trunkline.shared.checkpoint import resolve, tokenizer_fingerprint, weights_fingerprint
from trunkline.shared.child import StartupError

SMOL = TOKENIZERS["smollm2"]


@pytest.fixture
def folder(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", tokenizer=None)
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(folder / "tokenizer.json"))
    return folder


def shard(folder):
    weights = load_file(folder / "model.safetensors")
    files = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()


def resolve_apart(name, weights, **env):
    """The Hub client reads its environment once, on import."""
    script = "from trunkline.shared.checkpoint import *;"
    script += f"print(resolve({name!r}, None, weights={weights}))"
    return subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | env,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )


def test_a_relative_folder_becomes_absolute(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    assert resolve("model/", None, weights=True) == str(folder)


def test_a_gateway_downloads_no_weights_and_then_starts_offline(tmp_path):
    online = resolve_apart(SMOL, False, HF_HUB_CACHE=str(tmp_path))
    names = {file.name for file in Path(online.stdout.strip()).iterdir()}
    assert {"config.json", "tokenizer.json", "tokenizer_config.json"} <= names, online.stderr
    assert "model.safetensors" not in names

    offline = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    again = resolve_apart(SMOL, False, **offline)
    assert (again.stdout, again.stderr) == (online.stdout, "")
    assert "StartupError" in resolve_apart(SMOL, True, **offline).stderr
    assert "HF_HUB_OFFLINE is set" in resolve_apart("no/such-model", False, **offline).stderr


@pytest.mark.parametrize(
    ("status", "trouble"),
    [
        (403, "the Hub shows no such model (status 403; a private one needs HF_TOKEN)"),
        (404, "the Hub shows no such model (status 404; a private one needs HF_TOKEN)"),
        (500, "could not be downloaded (the Hub answered with status 500)"),
    ],
)
def test_a_mistyped_name_gets_one_sentence(tmp_path, monkeypatch, status, trouble):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

    (tmp_path / "models--Qwen--Qwen3-8B/snapshots").mkdir(parents=True)
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        with pytest.raises(StartupError) as refused:
            resolve("Qwen/Qwen-8B", None, weights=False, cache=str(tmp_path))
        hub.shutdown()
    expected = f"'Qwen/Qwen-8B' is not a folder, and {trouble}; did you mean 'Qwen/Qwen3-8B'?"
    assert str(refused.value) == expected


def test_a_mistyped_folder_gets_its_neighbour(folder):
    with pytest.raises(StartupError, match=re.escape(f"did you mean '{folder}'?")):
        resolve(f"{folder}x", None, weights=False)


def test_what_is_no_model_is_refused(folder):
    for path in ["", str(folder / "config.json"), str(folder / "absent")]:
        with pytest.raises(StartupError, match="folder"):
            resolve(path, None, weights=False)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("config.json", "no config.json"),
        ("tokenizer.json", "no tokenizer"),
        ("part-1.safetensors", "no part-1.safetensors"),
        ("model.safetensors.index.json", "but has part-0.safetensors"),
    ],
)
def test_a_missing_file_is_named(folder, file, message):
    shard(folder)
    (folder / file).unlink()
    with pytest.raises(StartupError, match=message):
        resolve(str(folder), None, weights=True)


def test_pickled_weights_are_refused(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="must be safetensors"):
        resolve(str(folder), None, weights=True)


def test_the_one_file_of_autogptq_is_fetched_and_read(folder, tmp_path, monkeypatch):
    expected, snapshot = weights_fingerprint(folder), tmp_path / "snapshot"
    file = (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")

    def fetch(name, revision, cache, patterns, show_progress):
        snapshot.mkdir(exist_ok=True)
        for each in folder.iterdir():
            if any(fnmatch(each.name, pattern) for pattern in patterns):
                shutil.copy(each, snapshot)
        return snapshot

    monkeypatch.setattr("trunkline.shared.checkpoint.fetch", fetch)
    assert weights_fingerprint(resolve("some/model", None, weights=True)) == expected
    shutil.copy(file, folder / "gptq_model-8bit-32g.safetensors")
    with pytest.raises(StartupError, match="but has gptq_model-4bit-32g"):
        resolve(str(folder), None, weights=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:8] + b"?" + data[9:],
        lambda data: b"version 1\noid sha256:0\nsize 1\n",
    ],
    ids=["empty", "cut short", "broken header", "pointer"],
)
def test_damaged_weights_are_named_but_do_not_stop_a_gateway(folder, damage):
    file = folder / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(StartupError, match=r"model\.safetensors is not a whole"):
        resolve(str(folder), None, weights=True)
    assert resolve(str(folder), None, weights=False) == str(folder)


def test_a_tokenizer_is_converted_once_outside_the_checkpoint(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    from huggingface_hub import hf_hub_download

    for name in ["vocab.json", "merges.txt", "tokenizer_config.json"]:
        shutil.copyfile(hf_hub_download(SMOL, name), folder / name)
    (folder / "tokenizer.json").unlink()

    converted = resolve(str(folder), None, weights=True)
    assert not (folder / "tokenizer.json").exists()
    assert weights_fingerprint(converted) == weights_fingerprint(str(folder))
    text = "<|im_start|>user\nGrüße, world!<|im_end|>"
    ours = tokenizers.Tokenizer.from_file(f"{converted}/tokenizer.json")
    published = tokenizers.Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    assert ours.encode(text).ids == published.encode(text).ids

    monkeypatch.setattr(sys, "executable", "/nonexistent")
    assert resolve(str(folder), None, weights=True) == converted


def test_fingerprints_follow_contents_and_not_paths_or_sharding(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    shard(copy)
    assert weights_fingerprint(copy) == weights_fingerprint(folder)
    assert tokenizer_fingerprint(copy) == tokenizer_fingerprint(folder)

    tokenizers.Tokenizer(tokenizers.models.WordPiece()).save(str(copy / "tokenizer.json"))
    assert tokenizer_fingerprint(copy) != tokenizer_fingerprint(folder)
    assert weights_fingerprint(copy) == weights_fingerprint(folder)


def test_tuning_any_one_tensor_or_the_config_changes_the_fingerprint(folder):
    file = folder / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    prints = {weights_fingerprint(folder)}
    for name in weights:
        save_file(weights | {name: weights[name] * 1.01}, file)
        prints.add(weights_fingerprint(folder))
    prints.add(weights_fingerprint(tiny_checkpoint(folder, tokenizer=None, rope_theta=5.0)))
    assert len(prints) == len(weights) + 2
