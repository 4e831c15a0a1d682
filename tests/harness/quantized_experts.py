"""Quantized sparse checkpoints that need no quantization library, and one layer's experts."""

import json
from functools import partial

import torch
from torch.nn import functional

from tests.harness import quantized
from tests.harness.quantized import _layer_by_layer, gptq, modelopt, mxfp4
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.layers.stacking import Cut, Interleaved, OneByOne, Stacked
from trunkline.workers.models.loader import open_source
from trunkline.workers.parallel.shares import expert_share, feature_share
from trunkline.workers.weights.allocator import Allocator

FP8 = torch.float8_e4m3fn


def _scaled(weight, block, most, rounded):
    """Values, scales and what they stand for. Scales differ by far more than rounding does."""
    (rows, columns), weight = weight.shape[-2:], weight.float()
    block = block[0] or rows, block[1] or columns
    peaks = functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0].clamp(min=1e-9)
    shrink = 0.5 + torch.rand(peaks.shape, generator=torch.Generator().manual_seed(rows))
    spread = lambda grid: grid.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)  # noqa: E731
    values = rounded(weight * most / spread(peaks)[..., :rows, :columns])
    scales = peaks * shrink / most
    return values, scales, values.float() * spread(scales)[..., :rows, :columns]


def _fp8(block, suffix):
    def quantize(weight, layer):
        values, scales, plain = _scaled(weight, block, 448, lambda x: x.to(FP8))
        return {"weight": values, suffix: scales}, plain

    return quantize


def _int8(weight, layer, block=(1, None), suffix="weight_scale"):
    values, scales, plain = _scaled(weight, block, 127, lambda x: x.round().char())
    return {"weight": values, suffix: scales}, plain


def _w4afp8(weight, layer):
    """As TensorRT-LLM's quantize_mixed_precision_moe.py."""
    if ".mlp.experts." not in layer:
        return _fp8((128, 128), "weight_scale_inv")(weight, layer)
    values, scales, plain = _scaled(weight, (1, 128), 8, lambda x: x.round().clamp(max=7).char())
    return {
        "weight": values[:, 0::2] & 15 | values[:, 1::2] << 4,
        "weight_scale_inv": scales,
    }, plain


def w4afp8(tensors, folder):
    config = (folder / "config.json").read_text()
    stored, plain = _layer_by_layer({}, _w4afp8)(tensors, folder)
    (folder / "config.json").write_text(config)
    mixed = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": None}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": mixed}))
    for n in (1, 2, 3):
        stored[f"model.layers.0.mlp.experts.0.w{n}.input_scale"] = torch.tensor([0.1])
    return stored, plain


def _compressed(inputs):
    group = dict(targets=["Linear"], weights=dict(num_bits=8, type="int", strategy="channel"))
    groups = {"group_0": group | {"input_activations": inputs}}
    return dict(quant_method="compressed-tensors", format="int-quantized", config_groups=groups)


WRITERS = {
    "fp8 tensor": _layer_by_layer({"quant_method": "fp8"}, _fp8((None, None), "weight_scale")),
    "fp8 channel": _layer_by_layer({"quant_method": "fp8"}, _fp8((1, None), "weight_scale")),
    "fp8 blocks": _layer_by_layer(
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        _fp8((128, 128), "weight_scale_inv"),
    ),
    "int8": _layer_by_layer(
        _compressed(dict(num_bits=8, type="int", strategy="token", dynamic=True)), _int8
    ),
    "int8 blocks": _layer_by_layer(
        {"quant_method": "blockwise_int8", "weight_block_size": [128, 128]},
        partial(_int8, block=(128, 128), suffix="weight_scale_inv"),
    ),
    "int8 weights": _layer_by_layer(_compressed(None), _int8),
    "4 bits": gptq(group_size=128),
    "act-order": gptq(desc_act=True),
    "w4afp8": w4afp8,
    "mxfp4": mxfp4,
    "nvfp4": modelopt(),
    "nvfp4 and fp8": modelopt(in_fp8=".*(self_attn|linear_attn|shared_expert)"),
}
LAYOUTS = {
    "deepseek_v3": OneByOne("model.layers.0.mlp"),
    "granite_moe": Stacked(
        "model.layers.0.block_sparse_moe.input_linear.weight",
        "model.layers.0.block_sparse_moe.output_linear.weight",
    ),
    "nemotron_h": OneByOne("model.layers.0.mixer", gate=None),
    "gpt_oss": Interleaved("model.layers.0.mlp.experts", 1.702, 1.0, 1.5),
}
COUNT = 4


class Layer:
    """The experts of a checkpoint with one layer, and those of its plain twin."""

    def __init__(self, path, monkeypatch, scheme, hidden, size, family=None, ignored="$^"):
        """The scheme "converted" is what --quantization fp8 makes of the twin."""
        self.family = family or ("gpt_oss" if scheme == "mxfp4" else "deepseek_v3")
        self.hidden, self.size, self.converted = hidden, size, scheme == "converted"
        self.folder, self.twin = path / "model", path / "twin"
        config = dict(num_hidden_layers=1, hidden_size=hidden, intermediate_size=size)
        if self.family == "deepseek_v3":
            config |= dict(first_k_dense_replace=0, moe_intermediate_size=size)
            config |= dict(n_routed_experts=COUNT, n_group=1, topk_group=1)
        elif self.family == "nemotron_h":
            config |= dict(hybrid_override_pattern="E", n_routed_experts=COUNT)
            config |= dict(moe_intermediate_size=size, moe_latent_size=None)
        else:
            config |= dict(num_local_experts=COUNT)
        monkeypatch.setattr(quantized, "IGNORED", ignored)
        writer = (lambda tensors, _: (tensors, tensors)) if self.converted else WRITERS[scheme]
        quantized.quantized_checkpoint(self.folder, self.twin, self.family, writer, **config)

    def read(self, dtype, device, rank=0, ranks=1, ep_groups=1):
        """A rank's share: quantized as on a GPU, and in float32."""
        own = expert_share(COUNT, rank, ranks, ep_groups)
        features = feature_share(self.size, own.member, own.members)
        shared = int(self.family == "deepseek_v3")
        cut = Cut(COUNT, self.size, self.hidden, shared, own.experts, features)
        converted = ModelSettings(quantization="fp8" if self.converted else None)

        def experts(folder, dtype, quant):
            kernels = PlainKernels()
            kernels.quant = quant
            with open_source(folder, converted, device) as source:
                weights = Allocator(source, kernels, dtype, device, ignores=lambda _: True)
                held = LAYOUTS[self.family].allocate(weights, cut)
                weights.parameters.fill(source)
            return held

        return experts(self.folder, dtype, object()), experts(self.twin, torch.float32, None)
