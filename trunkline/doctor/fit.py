"""Whether a model fits the devices, and which flags would make it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from shared.settings import Settings
from trunkline.doctor.finding import GIB, Finding
from trunkline.doctor.footprint import Footprint
from workers.sizing import CPU_CACHE_SHARE

_STEP_SHARE, _STEP_LEAST = 0.08, 3 * GIB  # of a GPU: graphs, activations, logits, its context
_USEFUL_TOKENS = 8192


@dataclass(frozen=True)
class Memory:
    """Of the device that has least for each rank."""

    total: int
    free: int
    sharers: int
    gpus: int  # how many there are; none for the CPU


@dataclass(frozen=True)
class _Plan:
    ranks: int
    width: int  # bytes of a value
    cache_width: int
    to_8_bits: bool


def check_fit(model: Footprint, settings: Settings, memory: Memory) -> Finding:
    wanted, rope = settings.model.context_length, model.family.rope
    if wanted and wanted > rope.max_length():
        fact = f"--context-length is {wanted:,}, but its positions end at {rope.max_length():,}"
        advice = "Lower it, or give a `rope_scaling` with --json-model-override-args."
        return Finding("FAILED", "memory", fact, advice)
    if settings.model.tp_size > (heads := model.family.heads.query):
        return Finding("FAILED", "memory", f"it has only {heads} heads", "Lower --tp-size.")

    plan, context = _plan(settings, memory), wanted or rope.default_length()
    weights, tokens = _estimate(model, settings, memory, plan)
    fact = (
        f"weights take {weights / GIB:,.1f} GiB of the {memory.free / memory.sharers / GIB:,.1f} "
        f"GiB free for each rank, leaving a KV cache of about {tokens:,} tokens"
    )
    if tokens >= context:
        return Finding("ok", "memory", f"{fact}; the context is {context:,}")
    needed = context if tokens or wanted else min(context, _USEFUL_TOKENS)
    remedies = list(_remedies(model, settings, memory, plan, needed))
    if tokens and wanted:
        remedies.insert(0, f"--context-length {tokens // 1024 * 1024 or tokens}")
    advice = "It fits with " + ", or ".join(remedies) + "." if remedies else ""
    if tokens and not wanted:
        fact += f", to which the context of {context:,} is cut"
        return Finding("warning", "memory", fact, advice.replace("It fits", "It all fits"))
    advice = advice or "Free some memory, or choose a smaller model or larger devices."
    return Finding("FAILED", "memory", fact, advice)


def _plan(settings: Settings, memory: Memory) -> _Plan:
    dtype, cache = settings.model.dtype, settings.engine.cache_type
    width = 4 if dtype == "float32" or (dtype == "auto" and not memory.gpus) else 2
    cache_width = width if cache == "auto" else 1 if cache.startswith("fp8") else 2
    return _Plan(settings.model.tp_size, width, cache_width, bool(settings.model.quantization))


def _estimate(model: Footprint, settings: Settings, memory: Memory, plan: _Plan) -> tuple[int, int]:
    """Each rank's bytes of weights, and tokens of cache, roughly as `workers/sizing.py` finds."""
    engine = settings.engine
    weights = model.weight_bytes(plan.width, packed=bool(memory.gpus), to_8_bits=plan.to_8_bits)
    weights //= plan.ranks
    room = memory.free / memory.sharers - weights
    if memory.gpus:
        room -= max(_STEP_SHARE * memory.total / memory.sharers, _STEP_LEAST)
        if engine.mem_fraction_static:
            room = min(room, engine.mem_fraction_static * memory.total - weights)
    elif not engine.max_total_tokens:
        room *= CPU_CACHE_SHARE
    tokens = max(0, int(room / (model.cached_values(plan.ranks) * plan.cache_width)))
    return weights, min(tokens, engine.max_total_tokens or tokens)


def _remedies(
    model: Footprint, settings: Settings, memory: Memory, plan: _Plan, needed: int
) -> Iterator[str]:
    def fits(changed: _Plan, where: Memory = memory, under: Settings = settings) -> bool:
        return _estimate(model, under, where, changed)[1] >= needed

    unbounded = replace(settings.engine, max_total_tokens=None, mem_fraction_static=None)
    if fits(plan, under=replace(settings, engine=unbounded)):
        yield "neither --max-total-tokens nor --mem-fraction-static"
    if fits(plan, where=replace(memory, free=memory.total)) and memory.gpus:
        yield "the GPU to itself"
    if not memory.gpus:
        if fits(replace(plan, width=2, cache_width=min(2, plan.cache_width))):
            yield "--dtype bfloat16"
        return
    if fits(replace(plan, cache_width=1)):
        yield "--kv-cache-dtype fp8"
    if fits(replace(plan, to_8_bits=True)):
        yield "--quantization fp8"
    for ranks in (size for size in (2, 4, 8) if plan.ranks < size <= model.family.heads.query):
        if fits(replace(plan, ranks=ranks), replace(memory, sharers=1)):
            gpus = ranks * settings.server.dp_size
            yield f"--tp-size {ranks}" + (f" on {gpus} such GPUs" if gpus > memory.gpus else "")
            return
