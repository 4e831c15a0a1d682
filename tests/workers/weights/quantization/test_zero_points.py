"""The ways in which GPTQ's and AWQ's tools store zero points, and how their configs say so."""

import json

import pytest
import torch

from tests.harness.quantized import awq, describe, gptq, quantized_checkpoint
from tests.workers.weights.quantization.test_formats import SMALL, logits_of


def assert_reads_exactly(path, writer, **changes):
    """With these changes to the `quantization_config` that the writer gives."""
    folder, twin = path / "model", path / "twin"
    quantized_checkpoint(folder, twin, "llama", writer, **SMALL)
    config = json.loads((folder / "config.json").read_text())
    describe(folder, config["quantization_config"] | changes)
    torch.testing.assert_close(logits_of(folder), logits_of(twin), atol=1e-4, rtol=0)


@pytest.mark.parametrize("named", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("stored", ["gptq", "gptq_v2"])
def test_symmetric_gptq_is_read_whichever_version_it_names(tmp_path, stored, named):
    writer = gptq(version=stored, wide=".*down_proj", sym=True)
    assert_reads_exactly(tmp_path, writer, checkpoint_format=named)


def test_an_override_may_make_layers_symmetric(tmp_path):
    changes = dict(checkpoint_format="gptq", sym=False, dynamic={"+:.*": {"sym": True}})
    assert_reads_exactly(tmp_path, gptq(version="gptq_v2", sym=True), **changes)


def test_other_zero_points_count_although_the_config_says_symmetric(tmp_path):
    assert_reads_exactly(tmp_path, gptq(), sym=True)


@pytest.mark.parametrize(
    ("version", "meta", "borrows"),
    [
        ("gptq", {"quantizer": "gptqmodel:0.9.10-dev0"}, True),
        ("gptq", {"quantizer": ["optimum:2.0.0", "gptqmodel:7.7.0"]}, True),
        ("gptq", {"quantizer": ["gptqmodel:7.10.0"]}, False),
        ("gptq", {"quantizer": ["another:1.0.0"]}, False),
        ("gptq", "a remark", False),
        ("gptq_v2", {"quantizer": ["gptqmodel:7.7.0"]}, False),
    ],
)
def test_a_zero_point_of_0_is_read_as_its_tool_wrote_it(tmp_path, version, meta, borrows):
    writer = gptq(version=version, wide=".*down_proj", borrows=borrows)
    assert_reads_exactly(tmp_path, writer, meta=meta)


def test_symmetric_awq_stores_zero_points_like_any_other(tmp_path):
    assert_reads_exactly(tmp_path, awq(library=False, sym=True))
