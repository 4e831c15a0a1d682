"""A GPU's back end. Where the usual one chooses by the step's size, this one has one choice."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trunkline.shared.launch import WorkerLaunch
from trunkline.workers.attention.interface import AttentionBackend, Caches
from trunkline.workers.attention.latent import PagedLatentAttention
from trunkline.workers.attention.layer import AttentionLayer
from trunkline.workers.attention.paged import PagedAttention
from trunkline.workers.backend_cuda import CudaBackend
from trunkline.workers.deterministic.attention import WholeWorkList
from trunkline.workers.deterministic.operators import InvariantOperators, InvariantRunner
from trunkline.workers.deterministic.products import Products
from trunkline.workers.deterministic.recurrence import PageRecurrence
from trunkline.workers.features.lora.backend import LoRABackend
from trunkline.workers.features.lora.cuda import CudaLoRA
from trunkline.workers.kernels.cuda import CudaKernels
from trunkline.workers.kernels.interface import Activation
from trunkline.workers.kernels.libraries import Library
from trunkline.workers.kernels.quant_weight import QuantActivation, QuantWeight
from trunkline.workers.kernels.quantized.linear import CudaQuantKernels
from trunkline.workers.kv_cache.cache import LayerCache, StateCache
from trunkline.workers.parallel.group import Group
from trunkline.workers.runner.images import ImageFeed
from trunkline.workers.runner.interface import Network, Runner, Switch
from trunkline.workers.sampling.kernels import fused_sample
from trunkline.workers.sampling.sample import SampleParams
from trunkline.workers.scheduler.limits import Limits

# Every step gets the tiles of this one, which has so many pairs for each expert.
TOKENS, LOAD = 64, 40


class InvariantCudaBackend(CudaBackend):
    recurrence = PageRecurrence

    def __init__(self, launch: WorkerLaunch, group: Group) -> None:
        super().__init__(launch, group)
        self.kernels = kernels = InvariantKernels(self._device)
        self.sample = _sample
        self._operators = InvariantOperators(kernels.products.matmul)

    def lora(self, slots: int) -> LoRABackend:
        return CudaLoRA(slots, self._device, tiled_for=TOKENS)

    def runner(
        self,
        model: Network,
        caches: list[LayerCache],
        states: list[StateCache],
        limits: Limits,
        last_tokens: Tensor,
        switch: Switch,
        feed: ImageFeed,
    ) -> Runner:
        with self._operators:  # which the graphs capture
            runner = super().runner(model, caches, states, limits, last_tokens, switch, feed)
        return InvariantRunner(runner, self._operators)

    def _loads(self, library: Library) -> bool:
        return False

    def _attention(
        self, limits: Limits, dtype: torch.dtype, layers: Sequence[AttentionLayer], caches: Caches
    ) -> AttentionBackend:
        kind = PagedLatentAttention if layers[0].cache.latent else PagedAttention
        return kind(layers, caches, limits, dtype, work_list=WholeWorkList)


class InvariantKernels(CudaKernels):
    """The others have a program for each token, and one variant for all steps."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, portable=True)
        self.quant = _InvariantQuantKernels(self, self._gpu, tiled_for=TOKENS)
        self.products = Products(self._gpu)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.products.linear(x, weight, bias, gated=False)

    def gated_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation = "silu"
    ) -> Tensor:
        if activation == "silu":
            return self.products.linear(x, weight, bias, gated=True)
        return self.gate(self.linear(x, weight, bias), activation)

    def _expert_load(self, pairs: int, experts: int) -> float:
        return LOAD


class _InvariantQuantKernels(CudaQuantKernels):
    def linear(
        self, x: Tensor | QuantActivation, weight: QuantWeight, bias: Tensor | None, *, gated: bool
    ) -> Tensor:
        """The gate is apart, as it is in a step where some other request has an adapter."""
        out = super().linear(x, weight, bias, gated=False)
        return self._plain.gate(out) if gated else out


def _sample(
    logits: Tensor, params: SampleParams, masks: Tensor | None, last_tokens: Tensor
) -> Tensor:
    """Another request's penalty makes the logits float32, and each type has its own order."""
    return fused_sample(logits.float(), params, masks, last_tokens)
