"""The count of served configs, on configs that are written here."""

import json

import pytest

from bench import published
from tests.harness.checkpoints import COMMON, FAMILIES

LARGE = COMMON | dict(hidden_size=1024, num_attention_heads=32, num_hidden_layers=12, head_dim=32)
SPARSE = LARGE | FAMILIES["qwen3_moe"] | dict(num_experts=64, moe_intermediate_size=512)
CONFIGS = {
    "sparse": SPARSE | {"quantization_config": {"quant_algo": "NVFP4", "ignore": ["*self_attn*"]}},
    "unknown": SPARSE | {"quantization_config": {"quant_method": "quark"}},
}


@pytest.mark.parametrize("honest", [True, False])
def test_a_model_counts_only_if_it_has_the_reference_s_text(tmp_path, monkeypatch, capsys, honest):
    for name, config in CONFIGS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    quantized = published.quantized

    def with_one_wrong_layer(tensors, declared):
        stored = quantized(tensors, declared)
        for expert in range(16):
            stored[f"model.layers.7.mlp.experts.{expert}.down_proj.weight_scale_2"] *= 2 - honest
        return stored

    monkeypatch.setattr(published, "quantized", with_one_wrong_layer)
    monkeypatch.setattr("sys.argv", ["published", str(tmp_path)])
    with pytest.raises(SystemExit) as ended:
        published.main()
    report = capsys.readouterr().out
    assert "FAILED  architecture  It cannot be served: it is quantized with quark" in report
    assert f"Of 2 configs, 1 are ok, and {int(honest)} of those" in report
    assert ended.value.code == (not honest)
