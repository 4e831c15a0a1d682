"""From a checkpoint's `quantization_config` to the reader of its format."""

from collections.abc import Mapping

import msgspec

from trunkline.workers.weights.quantization.awq import Awq
from trunkline.workers.weights.quantization.compressed import CompressedTensors
from trunkline.workers.weights.quantization.format import Format
from trunkline.workers.weights.quantization.gptq import Gptq
from trunkline.workers.weights.quantization.modelopt import ModelOpt
from trunkline.workers.weights.quantization.scaled import Fp8, Int8, Mxfp4, W4afp8

FORMATS: Mapping[str, type[Format]] = {
    "awq": Awq,
    "blockwise_int8": Int8,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
    "w4afp8": W4afp8,
    "w8a8_int8": Int8,
}

# Other servers' values of --quantization that name a kernel, and the methods that each reads.
_ALSO_CALLED: Mapping[str, tuple[str, ...]] = {
    "awq_marlin": ("awq",),
    "compressed_tensors": ("compressed-tensors",),
    "gptq_marlin": ("gptq",),
    "modelopt_fp4": ("modelopt",),
    "modelopt_fp8": ("modelopt",),
    "modelopt_mixed": ("modelopt",),
    "moe_wna16": ("awq", "gptq"),
    "w8a8_fp8": ("compressed-tensors", "fp8"),
    "w8a8_int8": ("blockwise_int8", "compressed-tensors", "w8a8_int8"),
}


def choose_format(config: Mapping[str, object], asked: str | None) -> Format | None:
    """None for a plain checkpoint. Raises ValueError, with the reason why it cannot be served."""
    if not config:
        if asked not in (None, "fp8"):
            raise ValueError(
                f"--quantization is {asked}, but the checkpoint is not quantized, and only fp8 is "
                "made while loading"
            )
        return None
    method = str(config.get("quant_method", "an unnamed method"))
    if method not in FORMATS:
        raise ValueError(
            f"it is quantized with {method}, and the known methods are {', '.join(FORMATS)}"
        )
    if asked is not None and method not in _ALSO_CALLED.get(asked, (asked,)):
        raise ValueError(
            f"--quantization is {asked}, but the checkpoint is quantized with {method}; leave the "
            "flag out"
        )
    try:
        return msgspec.convert(config, FORMATS[method], strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"this kind of {method} quantization is not supported: {error}") from error
