"""The doctor's sums, held against loaded models and published sizes."""

import msgspec
import pytest

from shared.child import StartupError
from tests.harness import quantized
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.flags import read
from tests.harness.quantized_experts import WRITERS
from tests.harness.reference import load
from trunkline.doctor.finding import GIB
from trunkline.doctor.fit import Memory, check_fit
from trunkline.doctor.footprint import Footprint, Tensor, read_footprint
from workers.models.llama import Llama


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3", "longcat_flash"])
def test_the_cache_is_what_the_loaded_model_declares(tmp_path, family):
    tiny_checkpoint(tmp_path, family, tokenizer=None)
    declared = sum(layer.cached_values for layer in load(tmp_path).attention_layers)
    assert read_footprint(read(str(tmp_path))).cached_values(1) == declared


@pytest.mark.parametrize(
    "writer", [quantized.awq(), quantized.gptq(8), quantized.fp8(), WRITERS["int8 blocks"]]
)
def test_on_the_cpu_a_quantized_model_is_as_large_as_its_plain_twin(tmp_path, writer):
    quantized.quantized_checkpoint(tmp_path / "packed", tmp_path / "plain", "llama", writer)
    packed, plain = (read_footprint(read(str(tmp_path / name))) for name in ("packed", "plain"))
    whole = plain.weight_bytes(4, packed=False, to_8_bits=False)
    assert packed.weight_bytes(4, packed=False, to_8_bits=False) == pytest.approx(whole, rel=0.05)
    assert packed.weight_bytes(4, packed=True, to_8_bits=False) < 0.7 * whole


def _llama(billions, layers, heads):
    config = {"vocab_size": 128256, "intermediate_size": 1, "max_position_embeddings": 131072}
    config |= {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": 8}
    family = msgspec.convert(config | {"hidden_size": 128 * heads}, Llama)
    values = int(billions * 1e9)
    return Footprint("Llama", family, [Tensor("w", "BF16", values, 2 * values)], None)


SMALL, LARGE = _llama(8.03, 32, 32), _llama(70.6, 80, 64)


@pytest.mark.parametrize(
    ("model", "gib", "flags", "level", "text"),
    [
        (SMALL, 80, "", "ok", "weights take 15.0 GiB"),
        (SMALL, 24, "", "warning", "It all fits with --tp-size 2 on 2 such GPUs"),
        (SMALL, 24, "--context-length 64K", "FAILED", "49152, or --kv-cache-dtype fp8"),
        (SMALL, 80, "--mem-fraction-static 0.1", "FAILED", "nor --mem-fraction-static"),
        (SMALL, 80, "--context-length 1m", "FAILED", "positions end at 131,072"),
        (SMALL, 80, "--tp 64", "FAILED", "only 32 heads"),
        (LARGE, 80, "", "FAILED", "It fits with --quantization fp8, or --tp-size 2"),
        (LARGE, 80, "--tp 4", "ok", "weights take 32.9 GiB"),
        (LARGE, 8, "", "FAILED", "choose a smaller model"),
    ],
)
def test_whether_it_fits_and_what_would_help(model, gib, flags, level, text):
    finding = check_fit(model, read(f"m {flags}"), Memory(gib * GIB, gib * GIB, 1, 1))
    assert finding.level == level
    assert text in str(finding)


def test_weights_that_are_not_fetched_are_judged_by_their_listed_tensors(tmp_path, monkeypatch):
    folder = tiny_checkpoint(tmp_path, tokenizer=None)
    listed = read_footprint(read(str(folder))).tensors
    (folder / "model.safetensors").unlink()
    (folder / "quantize_config.json").write_text('{"bits": 4}')
    monkeypatch.setattr("trunkline.doctor.footprint._tensors", lambda *_: listed)
    assert read_footprint(read(f"{folder} --quantization fp8")).bits is None
    with pytest.raises(StartupError, match="not quantized"):
        read_footprint(read(f"{folder} --quantization w8a8_int8"))
