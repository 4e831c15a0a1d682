"""The doctor's sizes, held against loaded models, a real worker and published sizes."""

import json
from dataclasses import replace

import pytest
from huggingface_hub import parse_local_safetensors_file_metadata
from huggingface_hub.utils import SafetensorsRepoMetadata

from tests.harness import quantized
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import open_engine
from tests.harness.flags import read
from tests.harness.quantized_experts import WRITERS
from tests.harness.tokenizer import write_byte_tokenizer
from tests.harness.weights import held_bytes, load_as_on_a_gpu
from trunkline.doctor.finding import GIB
from trunkline.doctor.fit import Device, check_fit
from trunkline.doctor.model import ListedModel
from trunkline.doctor.text import check_text
from trunkline.shared.child import StartupError
from trunkline.workers.parallel.group import Group

HOPPER = (9, 0)
LLAMA = dict(architectures=["LlamaForCausalLM"], vocab_size=128256, num_key_value_heads=8)
LLAMA |= dict(max_position_embeddings=131072, head_dim=128)
SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SMALL, LARGE = (4096, 14336, 32, 32), (8192, 28672, 80, 64)
DRAFT = "--speculative-algorithm STANDALONE --speculative-draft-model-path {}"


def listed(line):
    return ListedModel.read(read(str(line)).model, None, None)


def fit(line, device):
    return check_fit(listed(line), read(line), device)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3", "longcat_flash"])
def test_the_cache_is_the_one_that_a_worker_gets(tmp_path, monkeypatch, family):
    tiny_checkpoint(tmp_path, family, tokenizer=None)
    free, weights = 4 << 20, listed(tmp_path).allocate(read("m").model, Group.single(), None)
    monkeypatch.setattr("trunkline.workers.build.host_memory", lambda: free)
    with open_engine(tmp_path) as engine:
        longest = engine.scheduler.limits.context_length
    before = free + weights.parameters.nbytes
    assert f"8,192 is cut to {longest:,}" in fit(str(tmp_path), Device(before, before, 1)).fact


@pytest.mark.parametrize(
    "writer", [quantized.awq(), quantized.gptq(8), quantized.fp8(), WRITERS["int8 blocks"]]
)
def test_the_weights_are_as_large_as_the_loaded_ones(tmp_path, writer):
    pytest.importorskip("triton")
    folder, twin = tmp_path / "model", tmp_path / "twin"
    quantized.quantized_checkpoint(folder, twin, "llama", writer)
    settings = replace(read("m").model, context_length=16)

    def size(folder, capability):
        return listed(folder).allocate(settings, Group.single(), capability).parameters.nbytes

    loaded = load_as_on_a_gpu(folder, dtype="bfloat16", context_length=16)
    assert size(folder, HOPPER) == held_bytes(loaded.model) < size(twin, HOPPER)
    assert size(folder, None) == size(twin, None)


@pytest.mark.parametrize(
    ("model", "gib", "flags", "level", "text"),
    [
        (SMALL, 80, "", "ok", "weights take 15.0 GiB"),
        (SMALL, 24, "", "warning", "It all fits with --tp-size 2 on 2 such GPUs"),
        (SMALL, 24, "--context-length 64K", "FAILED", ", or --kv-cache-dtype fp8"),
        (SMALL, 80, "--mem-fraction-static 0.1", "FAILED", "nor --mem-fraction-static"),
        (SMALL, 80, "--context-length 1m", "FAILED", "positions end at 131,072"),
        (SMALL, 80, "--tp 64", "FAILED", "the model's 32 heads"),
        (SMALL, 80, DRAFT, "ok", "weights take 30.0 GiB"),
        # 8 slots of rank 256, at 80 MiB for rank 16
        (SMALL, 80, "--enable-lora --max-lora-rank 256", "ok", "weights take 25.0 GiB"),
        (SMALL, 80, "--lora-paths a={}", "FAILED", "The adapter 'a' cannot be served"),
        (SMALL, 80, "--dtype float32", "FAILED", "take bfloat16 or float16"),
        (SMALL, 80, "--enable-hierarchical-cache --disable-radix-cache", "FAILED", "leave out"),
        (LARGE, 80, "", "FAILED", "It fits with --quantization fp8, or --tp-size 2"),
        (LARGE, 80, "--tp 4", "ok", "weights take 32.9 GiB"),
        (LARGE, 8, "", "FAILED", "choose a smaller model"),
    ],
)
def test_whether_it_fits_and_what_would_help(tmp_path, model, gib, flags, level, text):
    pytest.importorskip("triton")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | dict(zip(SIZES, model, strict=True))))
    line = f"{tmp_path} --load-format dummy {flags.format(tmp_path)}"
    finding = fit(line, Device(gib * GIB, gib * GIB, 1, 1, HOPPER))
    assert finding.level == level
    assert text in str(finding)


def test_what_loading_would_refuse_is_reported(tmp_path):
    pytest.importorskip("triton")
    ampere = Device(80 * GIB, 80 * GIB, 1, 1, (8, 0))
    folder = tiny_checkpoint(tmp_path, tokenizer=None)
    assert "compute capability 8.9" in fit(f"{folder} --quantization fp8", ampere).fact
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    assert "no use for, such as model.layers.1." in fit(str(folder), ampere).fact


def test_an_older_gpu_is_advised_the_8_bit_cache_that_it_has(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | dict(zip(SIZES, SMALL, strict=True))))
    line = f"{tmp_path} --load-format dummy --context-length 64K"
    ampere = Device(24 * GIB, 24 * GIB, 1, 1, (8, 6))
    assert "--kv-cache-dtype fp8_e5m2" in str(fit(line, ampere))
    assert "compute capability 8.9" in fit(f"{line} --kv-cache-dtype fp8", ampere).fact
    assert fit(f"{line} --kv-cache-dtype fp8_e5m2", ampere).level == "ok"


def test_a_draft_model_that_a_worker_would_refuse_is_reported(tmp_path):
    served = tiny_checkpoint(tmp_path / "served")
    tokenizer = write_byte_tokenizer(tmp_path)
    draft = tiny_checkpoint(tmp_path / "draft", tokenizer=tokenizer, max_position_embeddings=512)
    line = f"{served} {DRAFT.format(draft)}"
    assert "pass --context-length 512" in fit(line, Device(GIB, GIB, 1)).fact
    assert "the draft's tokenizer is not" in check_text(read(line)).fact


def test_weights_that_are_not_fetched_are_judged_by_their_headers(tmp_path, monkeypatch):
    folder, device = tiny_checkpoint(tmp_path, tokenizer=None), Device(GIB, GIB, 1)
    expected = fit(str(folder), device)
    files = {"a": parse_local_safetensors_file_metadata(folder / "model.safetensors")}
    (folder / "model.safetensors").unlink()
    (folder / "quantize_config.json").write_text('{"bits": 4}')
    on_the_hub = SafetensorsRepoMetadata(None, False, {}, files)
    monkeypatch.setattr("huggingface_hub.get_safetensors_metadata", lambda *_, **__: on_the_hub)
    monkeypatch.setattr("trunkline.doctor.model.locate", lambda *_, **__: folder)
    assert fit("someone/model", device) == expected and expected.level == "ok"
    with pytest.raises(StartupError, match="not quantized"):
        listed("someone/model --quantization w8a8_int8")
