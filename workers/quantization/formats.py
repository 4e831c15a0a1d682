"""From a checkpoint's `quantization_config` to the reader of its format."""

from collections.abc import Mapping

import msgspec
import torch

from workers.quantization.awq import Awq
from workers.quantization.compressed import CompressedTensors
from workers.quantization.format import Format
from workers.quantization.fp8 import Fp8
from workers.quantization.gptq import Gptq
from workers.quantization.mxfp4 import Mxfp4

FORMATS: Mapping[str, type[Format]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}


def choose_format(config: Mapping[str, object], device: torch.device) -> Format:
    """Raises ValueError, with the reason why such a checkpoint cannot be served."""
    method = str(config.get("quant_method", "an unnamed method"))
    if method not in FORMATS:
        raise ValueError(
            f"it is quantized with {method}, and the known methods are {', '.join(FORMATS)}"
        )
    if device.type != "cpu":
        raise ValueError(
            f"it is quantized with {method}, and quantized checkpoints run on the CPU only. Use "
            "the model's 16-bit weights on a GPU, or pass --device cpu"
        )
    try:
        return msgspec.convert(config, FORMATS[method], strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"this kind of {method} quantization is not supported: {error}") from error
