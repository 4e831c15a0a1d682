"""Puts LoRA together on a rank, in two halves: before its model loads, and once it can run."""

import logging
from collections.abc import Callable

import torch

from trunkline.shared.adapters import preload
from trunkline.shared.launch import WorkerLaunch
from trunkline.workers.features.interface import Feature
from trunkline.workers.features.lora.adapters import Adapters
from trunkline.workers.features.lora.backend import LoRABackend
from trunkline.workers.features.lora.host_cache import LoRAHostCache
from trunkline.workers.features.lora.pool import LoRAPool
from trunkline.workers.features.rank import Rank

log = logging.getLogger(__name__)


def build_lora_pool(launch: WorkerLaunch, backend: Callable[[int], LoRABackend]) -> LoRAPool:
    slots, device = launch.settings.lora.max_loras_per_batch, torch.device(launch.device)
    return LoRAPool(slots, launch.preloaded or preload(launch.settings), backend(slots), device)


def build_adapters(launch: WorkerLaunch, rank: Rank, lora_pool: LoRAPool) -> Feature:
    sizes = lora_pool.slots, lora_pool.preloaded.max_rank, lora_pool.nbytes >> 20
    log.info("Adapters: %d slots of rank %d, %d MiB", *sizes)
    capacity = max(launch.settings.lora.max_loaded_loras, lora_pool.slots)
    host_cache = LoRAHostCache(lora_pool, capacity, rank.rpc)
    host_cache.preload(lora_pool.preloaded.adapters)
    return Adapters(lora_pool, host_cache, rank.limits, rank.rpc)
