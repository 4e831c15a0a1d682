"""Rounds a dense checkpoint's projections to the nearest value of a format, with no calibration."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

Block: TypeAlias = tuple[int, int]  # the rows and columns that share a scale; 0 for all
Stored: TypeAlias = dict[str, Tensor]  # by the suffix to the layer's name

FP8 = torch.float8_e4m3fn
MOST = {FP8: 448, torch.int8: 127}
GROUP = 64  # the largest usual one that divides SmolLM2-360M's 960 features
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Scheme(NamedTuple):
    config: Mapping[str, object]
    store: Callable[[Tensor], Stored]


def scaled(x: Tensor, block: Block, most: float) -> tuple[Tensor, Tensor]:
    """`x` with each block's peak brought to `most`, and the scales that undo that."""
    rows, columns = block[0] or len(x), block[1] or x.shape[1]
    peaks = functional.max_pool2d(x.abs()[None], (rows, columns), ceil_mode=True)[0]
    scales = peaks.clamp(min=1e-20) / most
    return x / spread(scales, block, x), scales


def spread(scales: Tensor, block: Block, like: Tensor) -> Tensor:
    rows, columns = block[0] or len(like), block[1] or like.shape[1]
    each = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return each[: len(like), : like.shape[1]]


def in_8_bits(x: Tensor, dtype: torch.dtype, block: Block) -> tuple[Tensor, Tensor]:
    values, scales = scaled(x, block, MOST[dtype])
    return (values if dtype == FP8 else values.round()).to(dtype), scales


def _bytes(weight: Tensor, dtype: torch.dtype, block: Block) -> Stored:
    values, scales = in_8_bits(weight, dtype, block)
    return {".weight": values, ".weight_scale": scales}


def nibbles(codes: Tensor) -> Tensor:
    codes = codes.byte()
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _words(codes: Tensor) -> Tensor:
    return nibbles(codes).contiguous().view(torch.int32)


def _compressed(weight: Tensor, group: int) -> Stored:
    values, scales = scaled(weight, (1, group), 7.5)
    return {".weight_packed": _words(values.round().clamp(-8, 7) + 8), ".weight_scale": scales}


def _with_zero_points(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes [inputs, outputs], then zero points and scales [groups, outputs]."""
    groups = weight.T.unflatten(0, (-1, GROUP))
    low, high = groups.aminmax(dim=1, keepdim=True)
    scales = ((high - low) / 15).half()
    zeros = (-low / scales).round().clamp(0, 15)
    return (groups / scales + zeros).round().clamp(0, 15).flatten(0, 1), zeros[:, 0], scales[:, 0]


def _gptq(weight: Tensor) -> Stored:
    codes, zeros, scales = _with_zero_points(weight)
    return {".qweight": _words(codes.T).T, ".qzeros": _words(zeros), ".scales": scales}


def _awq(weight: Tensor) -> Stored:
    *codes, scales = _with_zero_points(weight)
    values, zeros = (_words(each.unflatten(1, (-1, 4, 2)).mT.flatten(1)) for each in codes)
    return {".qweight": values, ".qzeros": zeros, ".scales": scales}


def _w4afp8(weight: Tensor) -> Stored:
    values, scales = scaled(weight, (1, GROUP), 7)
    return {".weight": nibbles(values.round() % 16).view(torch.int8), ".weight_scale_inv": scales}


def _mxfp4(weight: Tensor) -> Stored:
    groups, magnitudes = weight.unflatten(1, (-1, 32)), torch.tensor(E2M1)
    exponents = groups.abs().amax(2).clamp(min=2**-100).log2().floor() - 2
    values = (groups / exponents.exp2()[..., None]).flatten(1)
    codes = torch.bucketize(values.abs(), (magnitudes[1:] + magnitudes[:-1]) / 2) + 8 * (values < 0)
    return {"_blocks": nibbles(codes).unflatten(1, (-1, 16)), "_scales": (exponents + 127).byte()}


def _compressed_config(storage: str, **weights: object) -> Mapping[str, object]:
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": storage, "config_groups": groups}


SCHEMES: Mapping[str, Scheme] = {
    "fp8-tensor": Scheme({"quant_method": "fp8"}, partial(_bytes, dtype=FP8, block=(0, 0))),
    "fp8-blocks": Scheme(
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        partial(_bytes, dtype=FP8, block=(128, 128)),
    ),
    "int8": Scheme(
        _compressed_config("int-quantized", num_bits=8, strategy="channel"),
        partial(_bytes, dtype=torch.int8, block=(1, 0)),
    ),
    "int4": Scheme(
        _compressed_config("pack-quantized", num_bits=4, strategy="group", group_size=32),
        partial(_compressed, group=32),
    ),
    "awq": Scheme({"quant_method": "awq", "group_size": GROUP}, _awq),
    "gptq": Scheme(
        {"quant_method": "gptq", "format": "gptq_v2", "bits": 4, "group_size": GROUP}, _gptq
    ),
    "w4afp8": Scheme({"quant_method": "w4afp8", "group_size": GROUP}, _w4afp8),
    "mxfp4": Scheme({"quant_method": "mxfp4"}, _mxfp4),
}


def write_rounded(source: Path, scheme: Scheme, out: Path) -> None:
    tensors: Stored = {}
    for file in source.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            if name.endswith("_proj.weight"):
                stored, layer = scheme.store(tensor.float()), name.removesuffix(".weight")
                tensors |= {layer + suffix: each.contiguous() for suffix, each in stored.items()}
            else:
                tensors[name] = tensor
    save_file(tensors, out / "model.safetensors")
    config = json.loads((source / "config.json").read_bytes())
    (out / "config.json").write_text(json.dumps(config | {"quantization_config": scheme.config}))
