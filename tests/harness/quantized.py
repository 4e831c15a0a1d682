"""Quantized checkpoints laid out as their tools write them, each with a plain twin.

A writer takes a checkpoint's tensors and the new folder. It returns the tensors to store, and the
plain ones that they stand for, according to code that is not ours wherever there is some.
"""

import json
import re
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

from bench.packed import nvfp4 as pack_nvfp4
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.sparse_checkpoints import ROUTER

# Left plain beside quantized neighbours, in a fused projection and in a stack of experts.
IGNORED = r".*(layers\.0\.self_attn\.k_proj|experts\.1\.(up_proj|down_proj|w2)|in_proj_b?a?)$"
NO_PRODUCT = ("conv1d.weight", "conv.weight", "shared_expert_gate.weight")
E4M3_MAX = 448


def quantized_checkpoint(folder, twin, family, writer, **config):
    tiny_checkpoint(twin, family, tokenizer=None, **config)
    tensors = {name: each.clone() for name, each in load_file(twin / "model.safetensors").items()}
    rng = torch.Generator().manual_seed(1)
    for layer in _layers(tensors):  # so that no two parts of a fused projection have like scales
        tensors[f"{layer}.weight"] *= 0.4 + torch.rand((), generator=rng)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text((twin / "config.json").read_text())
    for target, written in zip((folder, twin), writer(tensors, folder), strict=True):
        written = {name: each.contiguous() for name, each in written.items()}
        save_file(written, target / "model.safetensors", metadata={"format": "pt"})


def describe(folder, quantization):
    file = folder / "config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"quantization_config": quantization})
    )


def _layers(tensors):
    """Those that tools quantize by default."""
    return [
        name.removesuffix(".weight")
        for name, tensor in tensors.items()
        if name.endswith(".weight") and ".layers." in name and tensor.ndim > 1
        if not name.endswith(NO_PRODUCT)
        if not ROUTER.search(name) and not re.match(IGNORED, name.removesuffix(".weight"))
    ]


def _layer_by_layer(quantization, quantize):
    """`quantize` maps a matrix to its stored tensors by suffix, and to what they stand for."""

    def write(tensors, folder):
        describe(folder, quantization)
        stored, plain = dict(tensors), dict(tensors)
        for layer in _layers(tensors):
            pieces, plain[f"{layer}.weight"] = quantize(stored.pop(f"{layer}.weight"), layer)
            stored = {f"{layer}.{suffix}": each for suffix, each in pieces.items()} | stored
        return stored, plain

    return write


def _transformers_fp8(values, scales):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)


def fp8_blocks(scale_fmt="float"):
    """As DeepSeek-V3 ships. A block at the edge is cut short, which transformers cannot do."""

    def quantize(weight, layer):
        from transformers import FineGrainedFP8Config
        from transformers.integrations.finegrained_fp8 import Fp8Quantize

        rows, columns = weight.shape
        padded = functional.pad(weight, (0, -columns % 128, 0, -rows % 128))
        owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(scale_fmt=scale_fmt))
        values, scales = Fp8Quantize(owner).convert({"layer.weight": padded}).values()
        stored = {"weight": values[:rows, :columns], "weight_scale_inv": scales}
        return stored, _transformers_fp8(values, scales)[:rows, :columns]

    config = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", scale_fmt=scale_fmt)
    return _layer_by_layer(config | {"weight_block_size": [128, 128]}, quantize)


def fp8_matrix(weight, layer, per_channel=False):
    peak = weight.abs().amax(-1, keepdim=True) if per_channel else weight.abs().max()
    scales = peak / E4M3_MAX
    values = (weight / scales).to(torch.float8_e4m3fn)
    stored = {"weight": values, "weight_scale": scales, "input_scale": torch.tensor(0.1)}
    if layer.endswith("v_proj"):
        stored["output_scale"] = torch.tensor(0.2)
    return stored, _transformers_fp8(values, scales)


def fp8(per_channel=False, method="fp8"):
    """As AutoFP8 writes it, with static scales for activations and the KV cache."""
    config = {"quant_method": method, "activation_scheme": "static"}
    return _layer_by_layer(config, partial(fp8_matrix, per_channel=per_channel))


def eight_bits(kind, block=(1, None)):
    """W8A8 in compressed-tensors' layout, for a machine that lacks the library."""
    most, dtype = (E4M3_MAX, torch.float8_e4m3fn) if kind == "float" else (127, torch.int8)

    def quantize(weight, layer):
        height, width = block[0], block[1] or weight.shape[1]
        blocks = weight.float().unflatten(1, (-1, width)).unflatten(0, (-1, height))
        scales = blocks.abs().amax((1, 3), keepdim=True) / most
        values = (blocks / scales if kind == "float" else (blocks / scales).round()).to(dtype)
        stored = {"weight": values.view_as(weight), "weight_scale": scales[:, 0, :, 0]}
        return stored, (values.float() * scales).view_as(weight)

    weights = {"strategy": "block", "block_structure": block} if block[1] else {}
    group = {"targets": ["Linear"], "weights": {"type": kind, "strategy": "channel"} | weights}
    group["input_activations"] = {"type": kind, "strategy": "token", "dynamic": True}
    config = {"quant_method": "compressed-tensors", "format": f"{kind}-quantized"}
    return _layer_by_layer(config | {"config_groups": {"group_0": group}}, quantize)


def _round_in_groups(weight, bits, groups):
    """Values [inputs, outputs], then scales and zero points [groups, outputs]."""
    weight = weight.float()
    members = [weight.T[groups == group] for group in range(groups.max() + 1)]
    low = torch.stack([each.amin(0) for each in members]).clamp(max=0)
    high = torch.stack([each.amax(0) for each in members]).clamp(min=0)
    scales = ((high - low) / (2**bits - 1)).clamp(min=2**-14).half()
    zeros = (-low / scales).round().clamp(0, 2**bits - 1)
    zeros[0, :2] = torch.tensor([0, 2**bits - 1])
    values = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, 2**bits - 1)
    return values, scales, zeros


def _round_symmetrically(weight, bits, groups):
    """The same, about the middle code."""
    weight, middle = weight.float().T, 2 ** (bits - 1)
    peaks = [weight[groups == group].abs().amax(0) for group in range(groups.max() + 1)]
    scales = (torch.stack(peaks) / (middle - 1)).half()
    values = (weight / scales[groups]).round() + middle
    return values.clamp(0, 2**bits - 1), scales, torch.full(scales.shape, float(middle))


def _pack_columns(values, bits, order):
    """A word's fields, from its low bits up, hold these of a run of columns."""
    values = values.numpy().astype(np.uint32)
    packed = sum(values[:, at :: len(order)] << (bits * field) for field, at in enumerate(order))
    return torch.from_numpy(packed.view(np.int32)).contiguous()


def awq(group_size=32, library=True, sym=False):
    """AutoAWQ's WQLinear_GEMM. The twin comes from compressed-tensors' reader of that layout."""
    config = dict(quant_method="awq", bits=4, group_size=group_size, zero_point=not sym)
    config |= dict(version="gemm", modules_to_not_convert=None)

    def quantize(weight, layer):
        groups, order = torch.arange(weight.shape[1]) // group_size, [0, 2, 4, 6, 1, 3, 5, 7]
        rounded = _round_symmetrically if sym else _round_in_groups
        values, scales, zeros = rounded(weight, 4, groups)
        stored = {"qweight": _pack_columns(values, 4, order), "scales": scales}
        stored["qzeros"] = _pack_columns(zeros, 4, order)
        if not library:
            return stored, (scales[groups] * (values - zeros[groups])).T
        from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

        reader = AutoAWQConverter.from_autoawq_config(config)
        values, scales, zeros = reader._convert_gemm_module(**stored)
        return stored, (values.float() - zeros[:, groups]) * scales[:, groups]

    return _layer_by_layer(config, quantize)


def gptq(
    bits=4, group_size=32, desc_act=False, version="gptq", wide=None, sym=False, borrows=False
):
    """GPTQ's layout, with AutoGPTQ's idle biases. Layers that match `wide` have 8 bits.

    In the first version a zero point of 0 wraps within its field, or else `borrows` from the next.
    """

    def quantize(weight, layer):
        own_bits = 8 if wide and re.match(wide, layer) else bits
        outputs, inputs = weight.shape
        groups = torch.arange(inputs) // (group_size if group_size > 0 else inputs)
        if desc_act:
            groups = groups[weight[0].argsort()]
        rounded = _round_symmetrically if sym else _round_in_groups
        values, scales, zeros = rounded(weight, own_bits, groups)
        order = range(32 // own_bits)
        less = torch.full_like(zeros, version == "gptq")
        if borrows:
            qzeros = _pack_columns(zeros, own_bits, order) - _pack_columns(less, own_bits, order)
        else:
            qzeros = _pack_columns((zeros - less) % 2**own_bits, own_bits, order)
        stored = {
            "qweight": _pack_columns(values.T, own_bits, order).T,
            "qzeros": qzeros,
            "scales": scales,
            "g_idx": groups.int(),
            "bias": torch.zeros(outputs, dtype=torch.float16),
        }
        return stored, (scales[groups] * (values - zeros[groups])).T

    config = dict(quant_method="gptq", bits=bits, group_size=group_size, desc_act=desc_act)
    config |= dict(sym=sym, checkpoint_format=version, dynamic=wide and {f"+:{wide}": {"bits": 8}})
    return _layer_by_layer(config, quantize)


def mxfp4(tensors, folder):
    """As gpt-oss ships, with every code equally likely."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain_layers = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    describe(folder, {"quant_method": "mxfp4", "modules_to_not_convert": plain_layers})
    stored, plain, rng = dict(tensors), dict(tensors), torch.Generator().manual_seed(2)
    for name in (name for name in tensors if name.endswith("_proj")):
        count, inputs, outputs = stored.pop(name).shape
        grid = (count, outputs, inputs // 32)
        blocks = torch.randint(256, (*grid, 16), generator=rng, dtype=torch.uint8)
        scales = torch.randint(120, 124, grid, generator=rng, dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return stored, plain


def nvfp4(weight, layer):
    """test_formats.py holds this packer against compressed-tensors."""
    stored, plain = pack_nvfp4(weight.float())
    return {suffix.removeprefix("."): each for suffix, each in stored.items()}, plain


def modelopt(in_fp8=None):
    """NVFP4. With a pattern of layers that have FP8 instead, a mixture that lists each layer."""

    def write(tensors, folder):
        schemes = {}

        def quantize(weight, layer):
            wide = in_fp8 and re.match(in_fp8, layer)
            listed = re.sub(r"(\.experts)\..*", r"\1", layer)  # a layer's experts have one entry
            schemes[listed] = {"quant_algo": "FP8" if wide else "W4A16_NVFP4"}
            return (fp8_matrix if wide else nvfp4)(weight, layer)

        written = _layer_by_layer({}, quantize)(tensors, folder)
        mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": schemes}
        declared = mixed if in_fp8 else {"quant_algo": "NVFP4", "group_size": 16}
        describe(folder, declared | {"quant_method": "modelopt"})
        return written

    return write


def compressed(*groups, head=False):
    """compressed-tensors writes the tensors and the config, and then reads them back.

    A group is a preset's name, the fields of its weights to change, and optionally its targets.
    """

    def write(tensors, folder):
        from compressed_tensors import ModelCompressor, quantization
        from compressed_tensors.quantization.utils import is_module_quantized

        schemes = {}
        for preset, changes, *targets in groups:
            scheme = quantization.preset_name_to_scheme(preset, targets or ["Linear"])
            scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
            schemes[f"group_{len(schemes)}"] = scheme
        model = _module_tree(tensors)
        ignore = [
            f"re:{IGNORED}",
            r"re:.*\.(gate|shared_expert_gate|router|classifier)$",
            *["lm_head"][head:],
        ]
        config = quantization.QuantizationConfig(config_groups=schemes, ignore=ignore)
        quantization.apply_quantization_config(model, config)
        for module in filter(is_module_quantized, model.modules()):
            _calibrate(module)

        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        compressor.update_config(folder)
        stored = {name: each.clone() for name, each in model.state_dict().items()}
        compressor.decompress_model(model)
        plain = model.state_dict()
        for layer in (name.rpartition(".")[0] for name in stored if "weight_global_scale" in name):
            suffixes = ".weight_packed", ".weight_scale", ".weight_global_scale"
            plain[f"{layer}.weight"] = library_nvfp4(*(stored[layer + each] for each in suffixes))
        return stored, {name: plain[name].to(each.dtype) for name, each in tensors.items()}

    return write


def library_nvfp4(packed, scales, divisor):
    """compressed-tensors' own steps, but in float32: its decompressor rounds to 16 bits."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], dtype=torch.float32)
    args = preset_name_to_scheme("NVFP4A16", []).weights
    return dequantize(values, scales.float(), args=args, global_scale=divisor, dtype=torch.float32)


def _module_tree(tensors):
    """Modules with the checkpoint's names: transformers would stack the experts."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        is_matrix = tensors.get(".".join([*path, "weight"]), tensor).ndim == 2
        module = root
        for depth, step in enumerate(path, 1):
            if not hasattr(module, step):
                layer = nn.Embedding(1, 1) if "embed" in name else nn.Linear(1, 1, bias=False)
                module.add_module(step, layer if is_matrix and depth == len(path) else nn.Module())
            module = getattr(module, step)
        setattr(module, leaf, nn.Parameter(tensor.clone(), requires_grad=False))
    return root


def _calibrate(module):
    """Scales from each block's extremes, as llm-compressor's simplest observer finds them."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args, weight = module.quantization_scheme.weights, module.weight.data
    rows, columns = weight.shape
    block = args.block_structure or (
        rows if args.strategy == "tensor" else 1,
        args.group_size or columns,
    )
    low, high = (
        sign * functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    divisor = None
    if args.strategy == "tensor_group":
        divisor = module.weight_global_scale.data.copy_(generate_gparam(low.min(), high.max()))
    scales, zeros = calculate_qparams(low, high, args, divisor)
    module.weight_scale.data.copy_(scales.view_as(module.weight_scale))
    module.weight_zero_point.data.copy_(zeros.view_as(module.weight_zero_point))
    if hasattr(module, "input_scale"):
        module.input_scale.data.fill_(0.1)
