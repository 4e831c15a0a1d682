"""Puts a rank together on a GPU, and compiles its kernels so that no request waits for that."""

import logging

import numpy as np
import torch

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
    torch.cuda.set_device(device)
    torch.set_num_threads(1)  # the host's tensors are tiny, and idle threads spin
    model = load_model(
        launch.model_folder, launch.settings.model, device, CudaKernels(device), group
    )
    limits = choose_limits(launch, model, group)
    attention = _attention(model, limits, device)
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


def _attention(model: Model, limits: Limits, device: torch.device) -> GraphableAttention:
    layers = model.attention_layers
    if layers[0].latent:
        log.info("Loading FlashInfer's MLA kernel; the first start compiles it, for minutes")
        return LatentAttention(layers, limits, model.dtype, device)
    return PagedAttention(layers, limits, model.dtype, device, _long_prefill(model, device))


def _long_prefill(model: Model, device: torch.device) -> flashinfer.FlashInferPrefill | None:
    if not flashinfer.suits(model.attention_layers, device):
        return None
    log.info("Loading FlashInfer's prefill kernel; the first start compiles it, for minutes")
    try:
        return flashinfer.FlashInferPrefill(model.attention_layers[0], model.dtype, device)
    except (RuntimeError, OSError) as error:
        cause = str(error).strip().splitlines()[0]
        log.warning("Long prompts will be slower: FlashInfer needs nvcc and ninja (%s)", cause)
        return None
