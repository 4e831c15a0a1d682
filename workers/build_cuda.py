"""Puts a rank together on a GPU, and compiles its kernels so that no request waits for that."""

import logging

import numpy as np
import torch

from shared.child import StartupError
from shared.launch import WorkerLaunch
from workers.attention import flashinfer
from workers.attention.interface import GraphableAttention
from workers.attention.latent import LatentAttention
from workers.attention.paged import PagedAttention
from workers.kernels.cuda import CudaKernels
from workers.kernels.draw import fused_draw
from workers.models.loader import Model, load_model
from workers.parallel.group import Group
from workers.rank import Rank
from workers.runner.cuda import CudaRunner
from workers.sampling.draw import DRAW, NO_MASK
from workers.scheduler.scheduler import Limits
from workers.sizing import choose_limits

log = logging.getLogger(__name__)


def build_cuda_rank(launch: WorkerLaunch, group: Group, device: torch.device) -> Rank:
    try:
        return _build(launch, group, device)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"{device} ran out of memory while the worker started, perhaps to another program; "
            "lower --mem-fraction-static or --max-total-tokens."
        ) from error


def _build(launch: WorkerLaunch, group: Group, device: torch.device) -> Rank:
    torch.cuda.set_device(device)
    torch.set_num_threads(1)  # the host's tensors are tiny, and idle threads spin
    model = load_model(
        launch.model_folder, launch.settings.model, device, CudaKernels(device), group
    )
    limits = choose_limits(launch, model, group)
    attention = _attention(model, limits, group, device)
    runner = CudaRunner(model, attention, limits, device)

    log.info("Compiling kernels")
    runner.compile()
    draws = np.zeros(1, DRAW)
    draws["mask"] = NO_MASK
    logits = runner.logits(np.zeros(1, np.int32))
    for variant in (logits, logits.float()):  # adjusted logits are float32
        fused_draw(variant, draws, None, runner.last_tokens)
    if group.graphable and not launch.settings.engine.disable_cuda_graph:
        runner.capture(show_progress=group.rank == 0)
    torch.cuda.synchronize()
    return Rank(runner, fused_draw, limits, model.vocab_size)


def _attention(
    model: Model, limits: Limits, group: Group, device: torch.device
) -> GraphableAttention:
    layers = model.attention_layers
    if layers[0].latent:
        log.info("Loading FlashInfer's MLA kernel; the first start compiles it, for minutes")
        return LatentAttention(layers, limits, model.dtype, device)
    return PagedAttention(
        layers, limits, model.dtype, device, _long_prefill(model, limits, group, device)
    )


def _long_prefill(
    model: Model, limits: Limits, group: Group, device: torch.device
) -> flashinfer.FlashInferPrefill | None:
    """Alike on all ranks: an eager step's collectives do not match a padded graph's."""
    layer, prefill = model.attention_layers[0], None
    min_pairs = flashinfer.MIN_FLOPS / (4 * group.minimum(layer.heads) * layer.head_dim)
    reachable = limits.step_tokens * limits.context_length > min_pairs  # else, why compile it
    if reachable and flashinfer.suits(model.attention_layers, device):
        log.info("Loading FlashInfer's prefill kernel; the first start compiles it, for minutes")
        try:
            prefill = flashinfer.FlashInferPrefill(layer, model.dtype, device, min_pairs)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, OSError) as error:
            cause = str(error).strip().partition("\n")[0]
            log.warning("Long prompts will be slower: FlashInfer needs nvcc and ninja (%s)", cause)
    return prefill if group.minimum(int(prefill is not None)) else None
