"""`trunkline doctor --gpus`, from a config alone, against sizes that can be counted by hand."""

import json
import re

import pytest

from tests.harness.flags import read
from trunkline.doctor.cards import Gpus
from trunkline.doctor.command import _check_start
from trunkline.doctor.finding import GIB
from trunkline.doctor.fit import Device
from trunkline.doctor.layouts import check_layouts
from trunkline.flags.given import UsageError

pytest.importorskip("triton")

# Few and wide layers, which are quick to build.
SHAPE = dict(vocab_size=32000, hidden_size=8192, num_hidden_layers=4, head_dim=128)
SHAPE |= dict(num_attention_heads=64, num_key_value_heads=1, max_position_embeddings=8192)
DENSE = SHAPE | dict(architectures=["LlamaForCausalLM"], intermediate_size=163840)
SPARSE = SHAPE | dict(architectures=["MixtralForCausalLM"], intermediate_size=20480)
SPARSE |= dict(num_local_experts=8, num_experts_per_tok=2)
MLPS = 4 * 3 * 8192 * 163840 * 2 / GIB  # 30 GiB in both
REST = (2 * 32000 * 8192 + 4 * 2 * 8192 * (8192 + 128)) * 2 / GIB


def folder_of(path, config):
    (path / "config.json").write_text(json.dumps(config))
    return path


def layouts(path, config, gpus, flags=""):
    """By their flags."""
    found = check_layouts(read(f"{folder_of(path, config)} {flags}"), Gpus.parse(gpus))
    return {each.fact: each for each in found if each.level in ("ok", "no", "FAILED")}


def figures(finding):
    weights, tokens = re.search(r"([\d.]+) GiB .* about ([\d,]+)", finding.advice).groups()
    return float(weights), int(tokens.replace(",", ""))


def test_a_model_larger_than_a_card_must_be_divided(tmp_path):
    found = layouts(tmp_path, DENSE, "2xL4")
    assert (found["--dp 2"].level, found["--dp 2"].advice) == (
        "no",
        "The weights alone take 32 GiB.",
    )
    for flags in ("--tp 2", "--pp 2"):
        assert figures(found[flags])[0] == pytest.approx((MLPS + REST) / 2, abs=0.6)
    assert not any("attention" in flags for flags in found)
    assert layouts(tmp_path, DENSE, "2xL40S")["--dp 2"].level == "ok"


def test_attention_groups_repeat_all_but_the_experts_and_do_not_repeat_the_cache(tmp_path):
    found = layouts(tmp_path, SPARSE, "4xH100")
    _, repeated = figures(found["--tp 4"])
    weights, tokens = figures(found["--tp 4 --dp-attention-size 4"])
    assert weights == pytest.approx(MLPS / 4 + REST, abs=0.1)
    assert 3 * repeated < tokens < 4 * repeated


def test_when_none_fits_other_flags_can_help(tmp_path):
    assert layouts(tmp_path, DENSE, "l4")["none fits 1 x L4"].level == "FAILED"
    assert layouts(tmp_path, DENSE, "l4", "--quantization fp8")["--tp 1"].level == "ok"


def test_groups_that_do_not_fit_are_judged_as_the_one_that_would_serve(tmp_path):
    line = f"{folder_of(tmp_path, DENSE)} --tp 2 --dp 2 --enable-dp-attention"
    *_, memory, layout = _check_start(read(line), Device(24 * GIB, 24 * GIB, 1, 2, (9, 0)))
    assert (memory.level, layout.level) == ("ok", "warning")
    assert "it serves with one attention group: weights take 32.0 GiB" in layout.fact


@pytest.mark.parametrize("text", ["8xH100", "8 x h100", "8*H100"])
def test_cards_are_named_as_people_type_them(text):
    assert Gpus.parse(text) == (8, Gpus.parse("H100").card)


@pytest.mark.parametrize("text", ["", "8", "0xH100", "2000xH100", "8xT4"])
def test_an_unknown_card_is_refused_with_the_known_ones(text):
    with pytest.raises(UsageError, match=r"such as 8xH100.* A100"):
        Gpus.parse(text)
