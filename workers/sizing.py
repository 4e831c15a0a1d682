"""How large a worker is: its rows, its step and its KV cache, from the settings and the memory."""

import logging
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from shared.child import StartupError
from shared.launch import WorkerLaunch
from shared.pages import PAGE_SIZE
from workers.attention.interface import cache_dtype_of
from workers.attention.sharing import MAX_LEVELS
from workers.models.loader import Model
from workers.parallel.group import Group
from workers.runner.graphs import TILE_TOKENS
from workers.runner.interface import Network
from workers.sampling import prompts
from workers.scheduler.rows import pages_for
from workers.scheduler.scheduler import Limits

log = logging.getLogger(__name__)

GIB = 2**30
CPU_ROWS, GPU_ROWS, GPU_ROWS_PER_GIB = 64, 512, 8
MOST_STEP_TOKENS = 32_768
STEP_TOKENS = {"cuda": 2048, "cpu": 256}
# A step of this size is still bound by reading the weights, so that drafts in it cost little.
CHEAP_TOKENS = {"cuda": 128, "cpu": 16}
CPU_CACHE_SHARE = 0.25  # of the available memory
CPU_CACHE_TOKENS = 131_072


def choose_limits(
    launch: WorkerLaunch, model: Model, drafter: Network | None, group: Group
) -> Limits:
    """Call on every rank, once the weights are loaded."""
    settings, device = launch.settings.engine, torch.device(launch.device)
    rows = settings.max_running_requests or group.minimum(_default_rows(launch, device))
    step_tokens = settings.chunked_prefill_size or max(STEP_TOKENS[device.type], rows)
    if not 0 < step_tokens <= MOST_STEP_TOKENS:
        log.warning("--chunked-prefill-size is taken as %d, the most.", MOST_STEP_TOKENS)
        step_tokens = MOST_STEP_TOKENS
    page_bytes = sum(
        PAGE_SIZE * layer.cached_values * cache_dtype_of(settings, network.dtype).itemsize
        for network in (model, drafter)
        if network
        for layer in network.attention_layers
    )
    depth = launch.settings.speculation.depth
    cheap_tokens = CHEAP_TOKENS[device.type] if depth else 0

    wanted = settings.max_total_tokens
    if device.type == "cuda":
        room = _gpu_room(
            launch, device, _step_bytes(model, drafter, max(rows, cheap_tokens), step_tokens)
        )
    else:
        share = 1.0 if wanted else CPU_CACHE_SHARE
        room = int(host_memory() * share / launch.device_sharers)
        wanted = wanted or max(CPU_CACHE_TOKENS, model.context_length)
    pages = group.minimum(room // page_bytes - 1)
    if wanted:
        if settings.max_total_tokens and pages < wanted // PAGE_SIZE:
            log.warning("Memory holds fewer tokens than --max-total-tokens asks for.")
        pages = min(pages, pages_for(wanted))

    tokens = max(pages, 0) * PAGE_SIZE
    way_out = "--max-total-tokens" if settings.max_total_tokens else "--mem-fraction-static"
    if tokens == 0:
        raise StartupError(
            f"The weights leave no room for a KV cache on {device}; free its memory, raise "
            "--mem-fraction-static or --tp-size, or lower --max-running-requests."
        )
    if tokens < model.context_length:
        if launch.settings.model.context_length:
            raise StartupError(
                f"KV cache holds {tokens:,} tokens but --context-length is "
                f"{model.context_length:,}; lower it or raise {way_out}."
            )
        log.warning(
            "The context length is cut to the %s tokens that the cache holds.", f"{tokens:,}"
        )
    log.info("KV cache: %s tokens, %.1f GiB", f"{tokens:,}", pages * page_bytes / GIB)
    return Limits(
        rows=rows,
        pages=pages + 1,
        context_length=min(tokens, model.context_length),
        step_tokens=step_tokens,
        queued_requests=settings.max_queued_requests,
        queued_tokens=settings.max_queued_tokens,
        prefix_cache=not settings.disable_radix_cache,
        tile_tokens=TILE_TOKENS if device.type == "cuda" else 1,
        draft_depth=depth,
        cheap_tokens=cheap_tokens,
    )


def _default_rows(launch: WorkerLaunch, device: torch.device) -> int:
    if device.type != "cuda":
        return CPU_ROWS
    memory = torch.cuda.get_device_properties(device).total_memory // launch.device_sharers
    return int(min(max(GPU_ROWS_PER_GIB * memory // GIB, CPU_ROWS), GPU_ROWS))


def host_memory() -> int:
    """What is available, within a container's limit if there is one."""
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no such file, or "max"
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
    return int(available)


def _step_bytes(model: Model, drafter: Network | None, samples: int, step_tokens: int) -> int:
    """A generous bound on all that is neither weights nor cache."""
    graphs_and_libraries = GIB
    widths = model.hidden_size + (drafter.hidden_size if drafter else 0)
    activations = step_tokens * widths * 160  # in a graph's pool, and once more outside
    # Latent attention's results are wider than the model, and have a part for each shared prefix.
    firsts = [network.attention_layers[0] for network in (model, drafter) if network]
    results = sum(2 * layer.heads * layer.latent for layer in firsts)
    activations += step_tokens * (MAX_LEVELS + 1) * results
    # Penalties and logprobs make several float32 copies of the logits.
    logits = (40 * samples + 12 * prompts.BLOCK) * model.vocab_size
    return graphs_and_libraries + activations + logits


def _gpu_room(launch: WorkerLaunch, device: torch.device, step_bytes: int) -> int:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    weights = torch.cuda.memory_reserved(device)
    if fraction := launch.settings.engine.mem_fraction_static:
        if fraction * launch.device_sharers > 1:
            raise StartupError(
                f"{launch.device_sharers} processes share {device}, so --mem-fraction-static, "
                f"which is for each, must be below {1 / launch.device_sharers:.2f}."
            )
        share = int(total * fraction) - weights
    else:
        share = total // launch.device_sharers - weights - step_bytes - GIB  # a CUDA context
    return min(share, free - step_bytes)
