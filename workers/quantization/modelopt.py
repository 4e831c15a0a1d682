"""`modelopt`, as NVIDIA's Model Optimizer exports FP8: the tensors of `fp8`, under another name."""

from typing import Literal

from workers.quantization.fp8 import Fp8


class ModelOpt(Fp8, kw_only=True):
    # None: only the KV cache has scales
    quant_algo: Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN"] | None = None
