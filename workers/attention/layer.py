"""What a layer declares of its attention."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trunkline.shared.child import StartupError
from trunkline.workers.kv_cache.spec import CacheSpec


@dataclass(frozen=True)
class AttentionLayer:
    index: int  # of its cache. In a network, only layers that do not store share it
    heads: int  # this rank's
    cache: CacheSpec
    scale: float
    # float32 [positions, rotated]: cosines, then sines. It rotates the halves of a head's first
    # values, or under latent attention of those that follow the latent.
    rope: Tensor | None = None
    q_norm: Tensor | None = None  # [head_dim] RMSNorm weights, applied before RoPE
    k_norm: Tensor | None = None
    norm_eps: float = 1e-6
    sinks: Tensor | None = None  # float32 [heads]: a score that joins each softmax, with no value
    # float32 [2, kv_heads]: an FP8 cache holds K and V divided by these. Others ignore them.
    kv_scales: Tensor | None = None
    v_norm: bool = False  # an RMSNorm without weights
    q_scales: Tensor | None = None  # float32 [positions]: a factor on the queries
    soft_cap: float | None = None  # a scaled score s becomes soft_cap * tanh(s / soft_cap)
    windowed: bool = False  # in the model, even if the context is too short for it to slide
    stores: bool = True  # else it has only queries, and reads what an earlier layer has stored
    attends: bool = True  # else only its K and V are wanted, and its output means nothing
    # Sparse latent attention: a token sees only so many, which the last indexer to run has chosen.
    top: int = 0
    # It runs just before this layer, and caches its keys as one more layer, whose index is ~index.
    indexer: "AttentionLayer | None" = None

    def scales_in(self, cache_dtype: torch.dtype) -> Tensor | None:
        return self.kv_scales if cache_dtype.itemsize == 1 else None

    def check_scales(self, cache_dtype: torch.dtype) -> None:
        scales = self.scales_in(cache_dtype)
        if scales is not None and not (scales.isfinite() & (scales > 0)).all():
            raise StartupError(
                f"The checkpoint's KV cache scales for layer {self.index} are not one positive "
                "number for the layer or for each head; leave out --kv-cache-dtype."
            )
