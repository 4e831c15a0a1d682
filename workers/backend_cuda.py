"""What a GPU provides to a rank: kernels, attention for the model's kind of cache, and graphs."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from shared.launch import WorkerLaunch
from workers.attention import flashinfer, flashinfer_latent
from workers.attention.flashinfer import FlashInferPrefill
from workers.attention.flashinfer_latent import FlashInferLatent
from workers.attention.interface import GraphableAttention, cache_dtype_of
from workers.attention.latent import LatentAttention
from workers.attention.paged import PagedAttention
from workers.kernels.cuda import CudaKernels
from workers.kernels.draw import fused_draw
from workers.kernels.interface import Kernels
from workers.parallel.group import Group
from workers.runner.cuda import CudaRunner
from workers.runner.interface import Network, Runner, Switch
from workers.sampling.draw import DRAW, NO_MASK, Draw
from workers.scheduler.scheduler import Limits

T = TypeVar("T")

log = logging.getLogger(__name__)


class CudaBackend:
    def __init__(self, launch: WorkerLaunch, group: Group) -> None:
        self._device = torch.device(launch.device)
        self._settings = launch.settings.engine
        self._group = group
        torch.cuda.set_device(self._device)
        torch.set_num_threads(1)  # the host's tensors are tiny, and idle threads spin
        self.kernels: Kernels = CudaKernels(self._device)
        self.draw: Draw = fused_draw

    def runner(self, model: Network, limits: Limits, last_tokens: Tensor, switch: Switch) -> Runner:
        runner = CudaRunner(model, self._attention(model, limits), limits, last_tokens, switch)
        log.info("Compiling kernels")
        runner.compile()
        draws = np.zeros(1, DRAW)
        draws["mask"] = NO_MASK
        logits = runner.logits(np.zeros(1, np.int32))
        for variant in (logits, logits.float()):  # adjusted logits are float32
            fused_draw(variant, draws, None, last_tokens)
        if self._group.graphable and not self._settings.disable_cuda_graph:
            runner.capture(show_progress=self._group.rank == 0)
        torch.cuda.synchronize()
        return runner

    def _attention(self, model: Network, limits: Limits) -> GraphableAttention:
        layers, cached = model.attention_layers, cache_dtype_of(self._settings, model.dtype)
        if layers[0].latent:
            fastest = self._fastest_latent(model, limits) if cached == model.dtype else None
            return fastest or LatentAttention(layers, limits, model.dtype, self._device, cached)
        prefill = self._long_prefill(model, limits) if cached == model.dtype else None
        return PagedAttention(layers, limits, model.dtype, self._device, prefill, cached)

    def _fastest_latent(self, model: Network, limits: Limits) -> FlashInferLatent | None:
        layers = model.attention_layers
        if not self._group.minimum(int(flashinfer_latent.suits(layers[0], limits))):
            log.warning(
                "Attention is slower: FlashInfer's MLA kernel does not take this model's sizes, "
                "with this --tp-size and --chunked-prefill-size."
            )
            return None
        build = partial(FlashInferLatent, layers, limits, model.dtype, self._device)
        return self._load_flashinfer(build, "MLA", "Attention is slower")

    def _long_prefill(self, model: Network, limits: Limits) -> FlashInferPrefill | None:
        layer = model.attention_layers[0]
        min_pairs = flashinfer.MIN_FLOPS / (4 * self._group.minimum(layer.heads) * layer.head_dim)
        reachable = limits.step_tokens * limits.context_length > min_pairs  # else, why compile it
        suits = reachable and flashinfer.suits(model.attention_layers, self._device)
        if not self._group.minimum(int(suits)):
            return None
        build = partial(FlashInferPrefill, layer, model.dtype, self._device, min_pairs)
        return self._load_flashinfer(build, "prefill", "Long prompts are slower")

    def _load_flashinfer(self, build: Callable[[], T], name: str, loss: str) -> T | None:
        """On all ranks or on none: an eager step's collectives do not match a padded graph's."""
        log.info("Loading FlashInfer's %s kernel; a first start compiles it, for minutes", name)
        built = None
        try:
            built = build()
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, OSError) as error:
            cause = str(error).strip().partition("\n")[0]
            log.warning("%s: FlashInfer needs nvcc and ninja (%s)", loss, cause)
        return built if self._group.minimum(int(built is not None)) else None
