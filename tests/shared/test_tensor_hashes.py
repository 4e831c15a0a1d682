"""Any change of weights changes their fingerprint, and unchanged ones are read once."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from trunkline.shared import tensor_hashes
from trunkline.shared.checkpoint import sampled_fingerprint, weights_fingerprint

RELEASED = Path(__file__).parents[1] / "workers/features/kv_offload/stored-by-f4253b3/llama/model"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "config.json").write_text("{}")
    tensors = {"small": np.arange(9, dtype="f4"), "large": np.arange(2**21 + 5, dtype="f4")}
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path


@pytest.fixture
def reads(monkeypatch):
    files, hash_file = [], tensor_hashes._hash_file
    monkeypatch.setattr(
        tensor_hashes, "_hash_file", lambda *given: files.append(given[0]) or hash_file(*given)
    )
    return files


def test_one_byte_rewritten_in_place_changes_it_though_the_time_is_put_back(folder):
    file, prints = folder / "model.safetensors", {weights_fingerprint(folder)}
    before = file.stat()
    for place in (500, before.st_size // 2, before.st_size - 45, before.st_size - 1):
        with file.open("r+b") as stream:
            stream.seek(place)
            stream.write(b"\x77")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        prints.add(weights_fingerprint(folder))
    assert len(prints) == 5


def test_workers_that_start_together_or_later_read_the_weights_once(folder, reads):
    with ThreadPoolExecutor(4) as workers:
        prints = {*workers.map(weights_fingerprint, [folder] * 4)}
    assert (prints, len(reads)) == ({weights_fingerprint(folder)}, 1)


def test_a_damaged_or_unwritable_cache_costs_only_time(folder, monkeypatch, caplog, reads):
    expected = weights_fingerprint(folder)
    [record] = folder.glob("cache/*/*/*")
    record.write_bytes(record.read_bytes()[:40])
    assert [weights_fingerprint(folder), weights_fingerprint(folder)] == [expected] * 2
    assert len(reads) == 2
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "config.json"))
    assert weights_fingerprint(folder) == expected
    assert "XDG_CACHE_HOME" in caplog.text


def test_fingerprints_are_the_same_on_every_machine_and_in_every_release(folder):
    assert sampled_fingerprint(RELEASED) == "21355bf5786ea8bbea4de3477e9ee745"  # commit f4253b3's
    assert weights_fingerprint(RELEASED) == "68c47193cd72ea61e4dd7207c64d11d1"
