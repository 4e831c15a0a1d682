"""Settings of a worker's scheduler, cache and device."""

from dataclasses import dataclass
from typing import Literal

from trunkline.shared.settings.declare import setting


@dataclass(frozen=True)
class EngineSettings:
    mem_fraction_static: float | None = setting(
        None,
        "The share of a GPU's memory for each worker's weights and KV cache. Default: an equal "
        "share for each worker on that GPU, less room for a step, and no more than is free.",
        aliases=("--gpu-memory-utilization",),
        minimum=0.01,
        maximum=1.0,
    )
    max_total_tokens: int | None = setting(
        None, "The most tokens in each worker's KV cache. Default: what memory allows.", minimum=32
    )
    kv_cache_memory_bytes: int | None = setting(
        None,
        "The size of each rank's KV cache, such as `20G`. It overrides --mem-fraction-static.",
        aliases=("--kv-cache-memory",),
        minimum=1,
    )
    kv_cache_dtype: Literal["auto", "fp8_e4m3", "fp8", "fp8_e5m2", "bfloat16", "bf16"] = setting(
        "auto",
        "What the KV cache holds: `auto` is `--dtype`, and `fp8` is `fp8_e4m3`. An FP8 cache holds "
        "twice the tokens of a 16-bit one, and uses any scales that the checkpoint has for K and V "
        "(not for latent attention).",
    )
    max_running_requests: int | None = setting(
        None,
        "Requests that each worker runs at once, and no more than a step's tokens. Default: 8 for "
        "each GiB of a GPU, from 64 to 512; 64 on the CPU.",
        aliases=("--max-num-seqs",),
        minimum=1,
        maximum=4096,
    )
    max_queued_requests: int = setting(
        4096, "Requests that may wait in each worker before new ones get a 429.", minimum=0
    )
    max_queued_tokens: int = setting(
        16_000_000, "Prompt tokens that may wait in each worker before a 429.", minimum=0
    )
    chunked_prefill_size: int | None = setting(
        None,
        "The most tokens in one step, which bounds how long a prompt pauses other streams. "
        "Default: 2,048 on a GPU, 256 on the CPU. -1, or anything above it, means 32,768.",
        aliases=("--max-num-batched-tokens",),
        minimum=-1,
    )
    disable_radix_cache: bool = setting(
        False,
        "Do not reuse the KV cache of shared prefixes.",
        aliases=("--no-enable-prefix-caching",),
    )
    kernels: Literal["auto", "portable"] = setting(
        "auto",
        "On a GPU, `auto` uses FlashInfer and sgl-kernel where they load, and `portable` only "
        "[torch and Triton](hardware.md).",
    )
    disable_cuda_graph: bool = setting(
        False, "Launch every kernel from Python.", aliases=("--enforce-eager",)
    )
    enable_sleep_mode: bool = setting(
        False,
        "Let a GPU's workers [give their memory back](rollouts.md#sleep) on request.",
        aliases=("--enable-memory-saver",),
    )

    @property
    def cache_type(self) -> str:
        """`kv_cache_dtype`, with one spelling for each type."""
        return {"fp8": "fp8_e4m3", "bf16": "bfloat16"}.get(self.kv_cache_dtype, self.kv_cache_dtype)
