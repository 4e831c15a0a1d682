"""Each format has the logits that transformers gives for its dequantized twin."""

import json
import shutil
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.quantized import (
    awq,
    compressed,
    describe,
    fp8,
    fp8_blocks,
    gptq,
    library_nvfp4,
    modelopt,
    mxfp4,
    nvfp4,
    quantized_checkpoint,
)
from tests.harness.quantized_experts import WRITERS
from tests.harness.ranks import run_ranks
from tests.harness.reference import BRIEF, CPU, load, reference_logits, scheduled_logits, sequences
from tests.harness.weights import Unpacked, tensors_in
from tests.workers.models.test_loader import edit_weights
from tests.workers.parallel import logits_rank
from trunkline.shared.child import StartupError
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.models.loader import load_model
from trunkline.workers.parallel.group import Group

SMALL = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "intermediate_size": 96}
# Two ranks cut 96 features inside a group of 32, and 160 inside a block of 128.
MLA = {"n_routed_experts": 8, "moe_intermediate_size": 96, "q_lora_rank": 64}
BLOCKS = MLA | {"hidden_size": 192, "moe_intermediate_size": 160, "q_lora_rank": 144}
DELTA_RULE = {"num_hidden_layers": 2, "linear_key_head_dim": 128, "linear_value_head_dim": 64}
WHOLE_BLOCKS = {"head_dim": 128, "hidden_size": 256, "linear_value_head_dim": 128}
MAMBA = {"mamba_num_heads": 8, "n_groups": 2}
BY_32 = {"group_size": 32}
FLOAT_CHANNELS = {"type": "float", "strategy": "channel", "group_size": None}
MIXED = compressed(
    ("W4A16", BY_32),
    ("FP8_DYNAMIC", {}, "re:.*(q_proj|gate_proj)$"),
    ("W8A16", BY_32, "model.layers.0.self_attn.q_proj"),
    head=True,
)
EMBEDDING = compressed(("W4A16", BY_32), ("W8A16", BY_32, "Embedding"))
CASES = {
    "fp8 tensor": ("qwen2", fp8(), {}),
    "fp8 channel": ("granite_moe", fp8(per_channel=True), {}),
    "fp8 blocks": ("deepseek_v3", fp8_blocks(), BLOCKS),
    "fp8 blocks of powers of two": ("llama", fp8_blocks("ue8m0"), {"hidden_size": 192}),
    "fp8 blocks with an indexer": ("glm5", fp8_blocks(), BLOCKS),
    "int8 blocks": ("deepseek_v3", WRITERS["int8 blocks"], BLOCKS),
    "awq dense": ("qwen2", awq(), {"tie_word_embeddings": True}),
    "awq experts": ("deepseek_v2", awq(), MLA | {"q_lora_rank": None}),
    "gptq": ("granite4", gptq(), {}),
    "gptq act-order": ("mixtral", gptq(desc_act=True), {}),
    "gptq v2 mixed": ("llama", gptq(version="gptq_v2", wide=".*(v|down)_proj"), {}),
    "gptq 8 bits by channel": ("qwen2", gptq(bits=8, group_size=-1), {}),
    "mxfp4": ("gpt_oss", mxfp4, {"num_local_experts": 5}),
    "nvfp4 experts": ("deepseek_v3", modelopt(), MLA),
    "nvfp4 and fp8": ("qwen3_5_moe", WRITERS["nvfp4 and fp8"], {"num_hidden_layers": 2}),
    "compressed nvfp4": ("qwen3_moe", compressed(("NVFP4", {})), {}),
    "compressed nvfp4 and fp8": (
        "llama",
        compressed(("NVFP4A16", {}), ("FP8_DYNAMIC", {}, "re:.*(q_proj|gate_proj)$"), head=True),
        {},
    ),
    "compressed mxfp4": ("llama", compressed(("MXFP4A16", {})), {}),
    "compressed fp8 tensor": ("llama", compressed(("FP8", {})), {}),
    "compressed fp8 channel": ("qwen3_moe", compressed(("FP8_DYNAMIC", {})), {}),
    "compressed fp8 blocks": (
        "qwen2",
        compressed(("FP8_BLOCK", {})),
        {"hidden_size": 256, "intermediate_size": 384},
    ),
    "compressed int8": ("longcat_flash", compressed(("W8A8", {})), {}),
    "compressed int8 asymmetric": ("llama", compressed(("W8A8", {"symmetric": False})), {}),
    "compressed int4 asymmetric": ("deepseek_v3", compressed(("W4A16_ASYM", BY_32)), MLA),
    "compressed w4afp8": ("mixtral", compressed(("W4AFP8", BY_32)), {}),
    "delta rule in fp8 blocks": ("qwen3_5_moe", fp8_blocks(), DELTA_RULE),
    "interleaved in fp8 blocks": ("qwen3_next", fp8_blocks(), DELTA_RULE),
    "interleaved in awq": ("qwen3_next", awq(), {"num_hidden_layers": 2}),
    "mamba in modelopt": ("nemotron_h", fp8(method="modelopt"), {}),
    "mamba in gptq": ("nemotron_h", gptq(wide=r"backbone\..*_proj$"), MAMBA),
    "mamba in compressed fp8": (
        "granite4_h",
        compressed(("FP8_DYNAMIC", {})),
        {"num_hidden_layers": 2, "mamba_d_head": 48, "num_local_experts": 0},
    ),
    "convolution in compressed int4": (
        "lfm2_moe",
        compressed(("W4A16", BY_32)),
        {"num_hidden_layers": 2},
    ),
    "fused heads in gptq": ("phi3", gptq(), {}),
    "reordered heads in fp8 blocks": ("glm4", fp8_blocks(), WHOLE_BLOCKS),
    "keys as values in nvfp4": ("gemma4_moe", modelopt(), {}),
    "shared kv in awq": (
        "gemma4",
        awq(),
        {"num_hidden_layers": 4, "hidden_size_per_layer_input": 32},
    ),
    "compressed mixed": ("llama", MIXED, {"vocab_size": 500}),
    "compressed embedding": ("llama", EMBEDDING, {"vocab_size": 500}),
    "compressed tied embedding": ("llama", EMBEDDING, {"tie_word_embeddings": True}),
}
# For test_packing.py: the dense layers of what the cases above have in sparse models.
DENSE_CASES = {
    "delta rule dense": ("qwen3_5", WRITERS["fp8 blocks"], DELTA_RULE | WHOLE_BLOCKS),
    "interleaved dense": (
        "qwen3_next",
        WRITERS["fp8 blocks"],
        DELTA_RULE | WHOLE_BLOCKS | {"mlp_only_layers": [0, 1], "linear_num_key_heads": 2},
    ),
    "nvfp4 dense": ("llama", modelopt(), {"intermediate_size": 112}),
    "mamba dense": ("nemotron_h", gptq(), MAMBA | {"hybrid_override_pattern": "M*-"}),
    "int8 blocks dense": ("llama", WRITERS["int8 blocks"], {"hidden_size": 192}),
    "gptq act-order dense": ("llama", gptq(desc_act=True), {}),
    "compressed latent": (
        "deepseek_v3",
        compressed(("W4A16_ASYM", BY_32)),
        MLA | {"first_k_dense_replace": 1},
    ),
    "compressed w4afp8 dense": ("llama", compressed(("W4AFP8", BY_32)), {}),
    "compressed w4afp8 asymmetric": (
        "llama",
        compressed(("W4AFP8", BY_32 | {"symmetric": False})),
        {},
    ),
    "compressed fp8 weights only": ("llama", compressed(("W8A16", FLOAT_CHANNELS)), {}),
}
Q = "model.layers.0.self_attn.q_proj"


def write(folder, twin, case):
    family, writer, config = (CASES | DENSE_CASES)[case]
    quantized_checkpoint(folder, twin, family, writer, **SMALL | config)
    return folder


def assert_logits(seen, twin):
    vocab_size = json.loads((twin / "config.json").read_text())["vocab_size"]
    expected = reference_logits(twin, sequences(vocab_size, BRIEF))
    for keys, positions, logits in seen:
        torch.testing.assert_close(logits, expected[keys, positions], atol=1e-4, rtol=0)


def logits_of(folder, **settings):
    model = load(folder, **settings)
    return scheduled_logits(model, sequences(model.vocab_size, BRIEF))


@pytest.mark.parametrize("case", CASES)
def test_a_format_has_the_logits_and_the_shares_of_its_twin(tmp_path, monkeypatch, case):
    monkeypatch.setattr("trunkline.workers.weights.quantization.weight._VALUES_AT_ONCE", 2500)
    folder = write(tmp_path / "model", tmp_path / "twin", case)
    stored = load_file(folder / "model.safetensors")
    assert any(each.itemsize == 1 or each.dtype == torch.int32 for each in stored.values())
    assert ("model.embed_tokens.weight_packed" in stored) == ("embedding" in case)
    assert_logits([logits_of(folder)], tmp_path / "twin")

    for rank, size, ep_groups in [(1, 2, 1), (1, 3, 1), (2, 3, 3), (3, 4, 2)]:
        settings, group = ModelSettings(tp_size=size, ep_size=ep_groups), Group(rank, size, CPU, ())
        ours, twins = (
            list(tensors_in(load_model(each, settings, CPU, Unpacked(), group).model))
            for each in (folder, tmp_path / "twin")
        )
        assert len(ours) > 8
        # The library divides by its global scale, and the kernels multiply by the inverse.
        torch.testing.assert_close(ours, twins, atol=0, rtol=3e-7 * ("compressed nvfp4" in case))


def test_compressed_tensors_reads_the_same_numbers_from_the_tests_nvfp4():
    stored, plain = nvfp4(torch.randn(8, 64, generator=torch.Generator().manual_seed(0)), Q)
    theirs = library_nvfp4(stored["weight"], stored["weight_scale"], 1 / stored["weight_scale_2"])
    torch.testing.assert_close(theirs, plain, atol=0, rtol=3e-7)


def test_experts_in_fp8_blocks_may_be_stacked(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.harness.quantized.IGNORED", "$^")
    folder, sizes = tmp_path / "model", dict(moe_intermediate_size=128, hidden_size=256)
    quantized_checkpoint(folder, tmp_path / "twin", "qwen3_5_moe", fp8_blocks(), **sizes)
    tensors = load_file(folder / "model.safetensors")
    stacks = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
    for index, (stack, layers), suffix in product(range(2), stacks.items(), ["", "_scale_inv"]):
        name = f"model.layers.{index}.mlp.experts"
        parts = [tensors.pop(f"{name}.{n}.{x}.weight{suffix}") for n in range(5) for x in layers]
        tensors[f"{name}.{stack}{suffix}"] = torch.cat(parts).unflatten(0, (5, -1))
    save_file(tensors, folder / "model.safetensors")
    assert_logits([logits_of(folder)], tmp_path / "twin")


@pytest.mark.parametrize("family", ["llama4", "gemma4_moe"])
def test_stacked_experts_are_quantized_in_place_or_one_by_one(tmp_path, family):
    """Llama 4's stacks are transposed, as Qwen3-VL's are."""
    sizes = dict(hidden_size=256, intermediate_size=256, moe_intermediate_size=256)
    twin = tiny_checkpoint(tmp_path / "twin", family, tokenizer=None, **SMALL | sizes)
    plain, rng = load_file(twin / "model.safetensors"), torch.Generator().manual_seed(0)
    stacked, apart = dict(plain), dict(plain)
    for name in [name for name in plain if ".experts." in name]:
        values = stacked[name] = (4 * apart.pop(name)).to(torch.float8_e4m3fn)
        scales = 0.1 + 0.3 * torch.rand(values[:, ::128, ::128].shape, generator=rng)
        stacked[f"{name}_scale_inv"] = scales
        plain[name] = values.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
        experts, _, stack = name.rpartition(".")
        layers = stack.split("_")[:-1]
        for suffix, each in {"weight": values, "weight_scale_inv": scales}.items():
            for n, matrix in enumerate(each.mT if family == "llama4" else each):
                for layer, rows in zip(layers, matrix.chunk(len(layers)), strict=True):
                    apart[f"{experts}.{n}.{layer}_proj.{suffix}"] = rows.contiguous().clone()
    save_file(plain, twin / "model.safetensors", metadata={"format": "pt"})
    folder = shutil.copytree(twin, tmp_path / "model")
    describe(folder, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    for tensors in (stacked, apart):
        save_file(tensors, folder / "model.safetensors")
        assert_logits([logits_of(folder)], twin)


def test_two_real_ranks_may_divide_a_block(tmp_path):
    write(tmp_path / "models" / "model", tmp_path / "twin", "fp8 blocks")
    ranks = run_ranks(logits_rank, 2, tmp_path, 1)
    assert_logits([seen["model", 1] for seen in ranks], tmp_path / "twin")


def test_sixteen_bits_round_each_weight_once(tmp_path):
    folder = write(tmp_path / "model", tmp_path / "twin", "awq dense")
    ours, twins = (logits_of(each, dtype="bfloat16")[2] for each in (folder, tmp_path / "twin"))
    assert ours.dtype == torch.bfloat16 and ours.equal(twins)


def test_act_order_is_read_from_older_compressed_tensors(tmp_path):
    """Up to its removal of `actorder: group`, it stored each input's group as GPTQ does."""
    folder = write(tmp_path / "model", tmp_path / "twin", "compressed mixed")
    expected, name = logits_of(folder)[2], "model.layers.0.mlp.down_proj"

    def rotate_groups(tensors):
        tensors[f"{name}.weight_scale"] = tensors[f"{name}.weight_scale"].roll(1, 1)
        tensors[f"{name}.weight_g_idx"] = (torch.arange(96, dtype=torch.int32) // 32 + 1) % 3

    edit_weights(folder, rotate_groups)
    assert logits_of(folder)[2].equal(expected)


def redeclare(folder, beside=None, **fields):
    """Puts these in the place of `quantization_config`."""
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(config | fields))
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": beside}))


def test_compressed_tensors_is_found_under_its_first_name(tmp_path):
    folder = write(tmp_path / "model", tmp_path / "twin", "compressed fp8 tensor")
    declared = json.loads((folder / "config.json").read_text())["quantization_config"]
    redeclare(folder, compression_config=declared)
    assert_logits([logits_of(folder)], tmp_path / "twin")


def test_modelopt_is_found_wherever_its_versions_declare_it(tmp_path):
    folder, fp8 = write(tmp_path / "model", tmp_path / "twin", "fp8 tensor"), {"quant_algo": "FP8"}
    seen = []
    for place in (
        {"beside": fp8 | {"kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}},
        {"quantization_config": fp8 | {"quant_library": "modelopt"}},
        {"quantization_config": fp8 | {"quant_method": "modelopt"}},
        {"quantization_config": fp8 | {"kv_cache_scheme": "FP8"}},
    ):
        redeclare(folder, **place)
        seen.append(logits_of(folder, quantization="modelopt_fp8"))
    assert_logits(seen, tmp_path / "twin")


def test_a_mixture_of_modelopt_is_read_however_it_is_declared(tmp_path):
    folder, seen = write(tmp_path / "model", tmp_path / "twin", "nvfp4 and fp8"), []
    mixed = json.loads((folder / "config.json").read_text())["quantization_config"]
    for place in (
        {"beside": mixed},
        {"beside": {"quant_algo": "NVFP4"}},
        {"quantization_config": mixed | {"quant_method": "fp8"}},
    ):
        redeclare(folder, **place)
        seen.append(logits_of(folder, quantization="modelopt_fp4"))
    assert_logits(seen, tmp_path / "twin")


def test_a_mixture_of_modelopt_is_refused_by_what_it_holds(tmp_path):
    folder = write(tmp_path / "model", tmp_path / "twin", "fp8 tensor")
    layers = {Q: {"quant_algo": "FP8"}, "lm_head": {"quant_algo": "INT8_SQ"}}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    for place in ({"beside": mixed}, {"quantization_config": mixed | {"quant_method": "modelopt"}}):
        redeclare(folder, **place)
        with pytest.raises(StartupError, match=r"not supported.*INT8_SQ"):
            load(folder)


def test_fp8_by_channel_is_known_by_other_tools_names(tmp_path):
    folder, seen = write(tmp_path / "model", tmp_path / "twin", "fp8 channel"), []
    for declared in (
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    ):
        describe(folder, declared)
        seen.append(logits_of(folder))
    assert_logits(seen, tmp_path / "twin")


def test_modelopt_may_scale_only_the_cache(tmp_path):
    scales = {"k_proj.k_scale": 0.5, "v_proj.v_scale": 2.0}
    stored = {f"model.layers.0.self_attn.{name}": torch.tensor(x) for name, x in scales.items()}
    edit_weights(tiny_checkpoint(tmp_path, tokenizer=None, **SMALL), lambda t: t.update(stored))
    for place in (
        {"beside": {"kv_cache_quant_algo": "FP8"}},
        {"quantization_config": {"quant_method": "modelopt", "kv_cache_scheme": {"num_bits": 8}}},
    ):
        redeclare(tmp_path, **place)
        assert load(tmp_path).attention_layers[0].kv_scales[:, 0].tolist() == [0.5, 2.0]


def test_int8_without_a_config_is_named_by_the_flag(tmp_path):
    folder = write(tmp_path / "model", tmp_path / "twin", "compressed int8")
    redeclare(folder)
    assert_logits([logits_of(folder, quantization="w8a8_int8")], tmp_path / "twin")


@pytest.mark.parametrize(
    ("case", "file", "described"),
    [
        ("gptq act-order", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True}),
        ("awq dense", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_gptq_and_awq_are_found_in_their_tools_own_files(tmp_path, case, file, described):
    folder, twin = write(tmp_path / "model", tmp_path / "twin", case), tmp_path / "twin"
    redeclare(folder)
    (folder / file).write_text(json.dumps(described))
    (twin / file).write_text(json.dumps(described | {"quant_method": "left behind"}))
    assert_logits([logits_of(folder), logits_of(twin)], twin)


def test_plain_weights_ignore_what_an_older_tool_left_beside_them(tmp_path):
    expected = logits_of(tiny_checkpoint(tmp_path, tokenizer=None, **SMALL))[2]
    for left in (None, compressed_config("marlin-24")):
        redeclare(tmp_path, {"quant_algo": "NVFP4"}, compression_config=left)
        assert logits_of(tmp_path)[2].equal(expected)


def compressed_config(storage="pack-quantized", target="Linear", **weights):
    groups = {"group_0": {"targets": [target], "weights": {"strategy": "channel"} | weights}}
    return {"quant_method": "compressed-tensors", "format": storage, "config_groups": groups}


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantized with bitsandbytes.*known methods are awq"),
        ({"quant_method": "auto-round"}, "quantized with auto-round"),
        ({"quant_method": ["awq"]}, "known methods"),
        ({"bits": 4}, "an unnamed method"),
        ({"quant_method": "awq", "version": "gemv"}, "awq.*gemv.*version"),
        ({"quant_method": "awq", "rotation": "random"}, "awq.*random rotation"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "gptq.*hadamard rotation"),
        ({"quant_method": "gptq", "bits": 3}, "gptq.*3.*bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:(": {}}}, "regular expression"),
        ({"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4_AWQ"}}, "NVFP4_AWQ"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "modelopt.*group_size must be 16"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fp8.*e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        (compressed_config("marlin-24"), "marlin-24"),
        (compressed_config(strategy="tensor_group"), "tensor_group"),
        (compressed_config(strategy="block"), "block_structure"),
        (compressed_config(type="float", num_bits=4), "float weights"),
        (compressed_config(target="re:("), "regular expression"),
        (compressed_config() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (compressed_config() | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_an_unknown_scheme_is_refused_by_name(tmp_path, quantization, message):
    describe(tiny_checkpoint(tmp_path, tokenizer=None), quantization)
    with pytest.raises(StartupError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("case", "edit", "message"),
    [
        ("fp8 tensor", lambda t: t.pop(f"{Q}.weight_scale"), f"{Q}.weight is stored as F8_E4M3"),
        ("fp8 tensor", lambda t: t.update({f"{Q}.weight": torch.ones(64, 64)}), "not as F8_E4M3"),
        ("fp8 tensor", lambda t: t.update({f"{Q}.weight_scale": torch.ones(3)}), r"shape \[3\]"),
        ("nvfp4 dense", lambda t: t.pop(f"{Q}.weight_scale_2"), f"no tensor {Q}.weight_scale_2"),
        ("awq dense", lambda t: t.pop(f"{Q}.qzeros"), f"no tensor {Q}.qzeros"),
        ("awq dense", lambda t: t.update({"model.x.qweight": torch.ones(1)}), "no use for"),
        ("gptq act-order", lambda t: t.pop(f"{Q}.g_idx"), f"no tensor {Q}.g_idx"),
        ("gptq act-order", lambda t: t[f"{Q}.g_idx"].add_(1), "g_idx names a group"),
        ("gptq act-order", lambda t: t[f"{Q}.bias"].add_(1), f"no use for, such as {Q}.bias"),
    ],
)
def test_a_wrong_tensor_is_refused(tmp_path, case, edit, message):
    edit_weights(write(tmp_path / "model", tmp_path / "twin", case), edit)
    with pytest.raises(StartupError, match=message):
        load(tmp_path / "model")


@pytest.mark.parametrize(
    ("case", "quantization", "message"),
    [
        ("awq dense", {"quant_method": "awq", "group_size": 16}, "scales has shape"),
        ("awq dense", {"quant_method": "gptq", "bits": 4}, "qweight has shape"),
        ("compressed mixed", compressed_config(target="Embedding"), "lm_head .* no target"),
    ],
)
def test_a_config_that_belies_the_tensors_is_refused(tmp_path, case, quantization, message):
    describe(write(tmp_path / "model", tmp_path / "twin", case), quantization)
    with pytest.raises(StartupError, match=message):
        load(tmp_path / "model")
