"""Quantizes a checkpoint's tensors as its configs declare, without the server's own readers."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from bench.rounded import E2M1, FP8, SCHEMES, Block, Stored, in_8_bits, nibbles, scaled, spread
from trunkline.bench.client import Json

Pack: TypeAlias = Callable[[Tensor], tuple[Stored, Tensor]]  # and what the stored tensors stand for

_LISTS = ("exclude_modules", "ignore", "ignored_layers", "modules_to_not_convert")
# What no tool quantizes, whether or not it says so.
_NEVER = re.compile(
    r"embed|vis(ual|ion)|projector|router|\.(gate|shared_expert_gate|in_proj_[ab]|weights_proj)$"
)


def fp8(weight: Tensor, block: Block, suffix: str) -> tuple[Stored, Tensor]:
    values, scales = in_8_bits(weight, FP8, block)
    stored = {".weight": values, suffix: scales if any(block) else scales.view(())}
    return stored, values.float() * spread(scales, block, weight)


def nvfp4(weight: Tensor) -> tuple[Stored, Tensor]:
    """As ModelOpt stores it."""
    scales = scaled(weight, (1, 16), max(E2M1))[1]
    factor = scales.max() / 448
    scales = (scales / factor).clamp(2**-9, 448).to(FP8)
    steps, sizes = spread(scales.float() * factor, (1, 16), weight), torch.tensor(E2M1)
    nearest = torch.bucketize((weight / steps).abs(), (sizes[1:] + sizes[:-1]) / 2)
    stored = {".weight": nibbles(nearest + 8 * (weight < 0)), ".weight_scale": scales}
    stored |= {".weight_scale_2": factor, ".input_scale": torch.tensor(0.1)}
    return stored, sizes[nearest].copysign(weight) * steps


def _int4(weight: Tensor, group: int) -> tuple[Stored, Tensor]:
    """compressed-tensors' `pack-quantized`."""
    values, scales = scaled(weight, (1, group), 7)
    words = nibbles(values.round() + 8).contiguous().view(torch.int32)
    stored = {".weight_packed": words, ".weight_scale": scales}
    plain = values.round() * spread(scales, (1, group), weight)
    return stored | {".weight_shape": torch.tensor(weight.shape)}, plain


def quantized(tensors: dict[str, Tensor], declared: Json) -> dict[str, Tensor]:
    """Returns what to store, and leaves in `tensors` what that stands for. Raises ValueError."""
    stored: Stored = {}
    for name, tensor in tensors.items():
        layer, pieces = name.removesuffix(".weight"), dict[str, Tensor]()
        stack = tensor.ndim == 3 and ".experts." in name
        if declared.get("quant_method") == "mxfp4":
            if stack:
                pieces = _mxfp4(name, tensor)
        elif (stack or (tensor.ndim == 2 and layer != name)) and (pack := _pack(layer, declared)):
            for own, matrix in _one_by_one(name, tensor) if stack else [(layer, tensor)]:
                packed, numbers = pack(matrix)
                pieces |= {own + suffix: piece for suffix, piece in packed.items()}
                matrix.copy_(numbers)
        stored |= pieces or {name: tensor.bfloat16()}
    return stored


def _mxfp4(name: str, stack: Tensor) -> dict[str, Tensor]:
    """gpt-oss's experts stay a stack, [experts, inputs, outputs], which this overwrites."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    each = [SCHEMES["mxfp4"].store(matrix.T.contiguous()) for matrix in stack]
    pieces = {name + suffix: torch.stack([one[suffix] for one in each]) for suffix in each[0]}
    stack.copy_(convert_moe_packed_tensors(*pieces.values(), dtype=torch.float32))
    return pieces


def _one_by_one(name: str, stack: Tensor) -> list[tuple[str, Tensor]]:
    """Quantizing tools make a linear layer of each expert's projections."""
    experts, _, last = name.rpartition(".")
    layers = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
    return [
        (f"{experts}.{index}.{layer}", part)
        for index, matrix in enumerate(stack)
        for layer, part in zip(layers, matrix.chunk(len(layers)), strict=True)
    ]


def _pack(layer: str, declared: Json) -> Pack | None:
    algorithm = declared.get("quant_algo")
    if listed := declared.get("quantized_layers"):
        found = (each["quant_algo"] for name, each in listed.items() if _names(name, layer))
        if not (algorithm := next(found, None)):
            return None
    elif not declared or ".layers." not in layer or _NEVER.search(layer):
        return None
    if any(_names(each, layer) for key in _LISTS for each in declared.get(key) or ()):
        return None
    match algorithm or declared:
        case "NVFP4" | "W4A16_NVFP4":
            return nvfp4
        case "FP8":
            return partial(fp8, block=(0, 0), suffix=".weight_scale")
        case {"quant_method": "fp8", "weight_block_size": [rows, columns]}:
            return partial(fp8, block=(rows, columns), suffix=".weight_scale_inv")
        case {"config_groups": {"group_0": {"weights": {"type": "int", "num_bits": 4} as scheme}}}:
            return partial(_int4, group=scheme["group_size"])
    raise ValueError(f"there is no packer for {algorithm or declared.get('quant_method')}")


def _names(entry: str, layer: str) -> bool:
    """Whether an entry of a config's list means this layer, or one that holds it."""
    if entry.startswith("re:"):
        return re.match(entry[3:], layer) is not None
    return fnmatchcase(layer, entry) if "*" in entry else f".{entry}." in f".{layer}."
