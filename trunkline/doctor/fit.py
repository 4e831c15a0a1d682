"""Whether a model fits the devices, and which flags would make it, by the worker's own sizing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trunkline.doctor.draft import ListedDraft
from trunkline.doctor.finding import GIB, Finding
from trunkline.doctor.model import META, LastRank, ListedModel, last_rank
from trunkline.shared.adapters import AdapterError, preload, refusal
from trunkline.shared.child import StartupError
from trunkline.shared.pages import PAGE_SIZE
from trunkline.shared.settings import Settings
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.checks import check_model, check_settings
from trunkline.workers.features.kv_offload.build import host_slots, stored_pages
from trunkline.workers.features.lora.backend import PlainLoRA
from trunkline.workers.features.lora.pool import LoRAPool
from trunkline.workers.features.lora.reader import read_factors
from trunkline.workers.features.speculation.prediction import PredictionNetwork
from trunkline.workers.models.interface import LanguageModel
from trunkline.workers.models.vision.interface import Tower
from trunkline.workers.parallel.group import Spread, Whole
from trunkline.workers.parallel.stages import Stage
from trunkline.workers.runner.interface import Network
from trunkline.workers.sizing import Memory, Sizes, size_worker

USEFUL_TOKENS = 8192


@dataclass(frozen=True)
class Device:
    """The one that has least memory for each rank, before any has started."""

    total: int
    free: int
    sharers: int
    gpus: int = 0  # how many there are
    capability: tuple[int, int] | None = None  # None: the CPU


class _Networks(NamedTuple):
    model: LanguageModel
    drafter: Network | None
    nbytes: int
    lora: LoRAPool | None
    tower: Tower | None
    spread: Spread | None  # if attention groups share its experts


class _AfterEarlierStages(LastRank):
    """Agrees with the stages that were sized before it, so the last one gets the worker's sizes."""

    def __init__(self, ranks: int, least: dict[int, NDArray[Any]]) -> None:
        super().__init__(ranks)
        self._least = least  # by call
        self._calls = 0

    def minima(self, values: NDArray[Whole]) -> NDArray[Whole]:
        self._calls += 1
        least: NDArray[Whole] = np.minimum(self._least.get(self._calls, values), values)
        self._least[self._calls] = least
        return least


class Sizer:
    """Sizes a worker under other settings. It builds the model again only if that would differ."""

    def __init__(self, listed: ListedModel, settings: Settings, device: Device) -> None:
        self._networks = lru_cache(16)(self._allocate)
        self._listed = listed
        self._capability = device.capability
        self._predicts = settings.speculation.speculative_algorithm == "NEXTN"
        self._sees = settings.media.max_images > 0
        self._slots = settings.lora.max_loras_per_batch
        self._adapters = preload(settings) if settings.lora.enabled else None
        self._draft = ListedDraft.read(settings)
        if self._draft and self._draft.listed.bare and not listed.bare:
            name = settings.speculation.speculative_draft_model_path
            raise StartupError(f"--speculative-draft-model-path: {name} has no weights.")

    def sizes(self, settings: Settings, device: Device) -> Sizes:
        check_settings(settings, device.capability)
        gpu, least = device.capability is not None, dict[int, NDArray[Any]]()
        own = settings.of_attention_group()
        for model, drafter, weights, _, tower, spread in self.stages(settings.model):
            check_model(settings, model)
            free = max(device.free - device.sharers * weights, 0)
            memory = Memory(gpu, device.total, free, weights, device.sharers)
            group = _AfterEarlierStages(own.model.tp_size, least)
            group.spread = spread
            sizes = size_worker(own, model, drafter, memory, group, tower)
            if not sizes.limits.context_length:  # which no later stage can mend
                break
        return sizes

    def stages(self, settings: ModelSettings) -> Iterator[_Networks]:
        count = settings.pp_size
        return (self._networks(settings, Stage(index, count)) for index in range(count))

    def heaviest(self, settings: ModelSettings) -> _Networks:
        return max(self.stages(settings), key=lambda stage: stage.nbytes)

    def _allocate(self, settings: ModelSettings, stage: Stage) -> _Networks:
        group, own = last_rank(settings), settings.of_attention_group()
        slots, adapters = self._slots, self._adapters
        lora = LoRAPool(slots, adapters, PlainLoRA(slots), META) if adapters else None
        model, predictor, parameters, tower = self._listed.allocate(
            own,
            group,
            self._capability,
            lora.adapt if lora else None,
            predicts=self._predicts,
            sees=self._sees,
            stage=stage,
        )
        nbytes = parameters.nbytes
        spread = group.spread if group.spread and group.spread.token_bytes else None
        if lora:
            lora.reserve(model.dtype)
            nbytes += lora.nbytes
        if self._draft is None:
            network = PredictionNetwork(predictor, model.dtype) if predictor else None
            return _Networks(model, network, nbytes, lora, tower, spread)
        drafter, more = self._draft.allocate(own, model, group.with_own_experts(), self._capability)
        return _Networks(model, drafter, nbytes + more, lora, tower, spread)


def check_fit(listed: ListedModel, settings: Settings, device: Device) -> Finding:
    try:
        sizer = Sizer(listed, settings, device)
        sizes = sizer.sizes(settings, device)
        model, _, weights, *_ = sizer.heaviest(settings.model)
        for lora in filter(None, (stage.lora for stage in sizer.stages(settings.model))):
            _check_adapters(lora)
        if settings.kv_offload.enabled and sizes.limits.context_length:
            host_slots(settings, sizes.limits.pages - 1, sizes.layout.page_bytes)
            if settings.kv_offload.hicache_storage_dir is not None:
                stored_pages(settings, sizes.layout.page_bytes)
    except StartupError as error:
        return Finding("FAILED", "worker", str(error))
    context, longest = model.context_length, sizes.limits.context_length
    fact = (
        f"weights take {weights / GIB:,.1f} GiB of the {device.free / device.sharers / GIB:,.1f} "
        f"GiB free for each rank, leaving a KV cache of about {sizes.tokens:,} tokens"
    )
    if pages := sizes.limits.state_pages:
        fact += f", less {pages * PAGE_SIZE:,} for each request's state or snapshot"
    if longest >= context:
        return Finding("ok", "memory", f"{fact}; the context is {context:,}")
    wanted = settings.model.context_length
    needed = context if longest or wanted else min(context, USEFUL_TOKENS)
    remedies = list(_remedies(sizer, settings, device, needed))
    if longest and wanted:
        remedies.insert(0, f"--context-length {longest // 1024 * 1024 or longest}")
    advice = "It fits with " + ", or ".join(remedies) + "." if remedies else ""
    if longest and not wanted:
        fact += f"; the context of {context:,} is cut to {longest:,}"
        return Finding("warning", "memory", fact, advice.replace("It fits", "It all fits"))
    advice = advice or "Free some memory, or choose a smaller model or larger devices."
    return Finding("FAILED", "memory", fact, advice)


def _check_adapters(lora: LoRAPool) -> None:
    for adapter in lora.preloaded.adapters:
        try:
            lora.stage(read_factors(adapter))
        except AdapterError as error:
            raise StartupError(refusal(adapter.name, error)) from None


def _remedies(sizer: Sizer, settings: Settings, device: Device, needed: int) -> Iterator[str]:
    model, engine = settings.model, settings.engine

    def fits(changed: Settings, where: Device = device) -> bool:
        try:
            return sizer.sizes(changed, where).limits.context_length >= needed
        except StartupError:  # such as more ranks than heads
            return False

    unbounded = replace(engine, max_total_tokens=None, mem_fraction_static=None)
    if fits(replace(settings, engine=unbounded)):
        yield "neither --max-total-tokens nor --mem-fraction-static"
    if engine.kv_cache_memory_bytes:
        unbounded = replace(engine, kv_cache_memory_bytes=None)
        if fits(replace(settings, engine=unbounded)):
            yield "no --kv-cache-memory-bytes"
    if not device.capability:
        if fits(replace(settings, model=replace(model, dtype="bfloat16"))):
            yield "--dtype bfloat16"
        return
    if fits(settings, replace(device, free=device.total)):
        yield "the GPU to itself"
    if fits(replace(settings, engine=replace(engine, kv_cache_dtype="fp8_e4m3"))):
        yield "--kv-cache-dtype fp8"
    elif fits(replace(settings, engine=replace(engine, kv_cache_dtype="fp8_e5m2"))):
        yield "--kv-cache-dtype fp8_e5m2"
    if fits(replace(settings, model=replace(model, quantization="fp8"))):
        yield "--quantization fp8"
    unit = math.lcm(model.ep_size, model.dp_attention_size)
    for ranks in (size for size in (2, 4, 8) if size > model.tp_size and size % unit == 0):
        ep_size = 1 if model.enable_expert_parallel else model.ep_size
        spread = replace(settings, model=replace(model, tp_size=ranks, ep_size=ep_size))
        if fits(spread, replace(device, sharers=1)):
            gpus = spread.model.ranks * settings.server.dp_size
            yield f"--tp-size {ranks}" + (f" on {gpus} such GPUs" if gpus > device.gpus else "")
            return
