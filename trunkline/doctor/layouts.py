"""`trunkline doctor --gpus`: the ways to lay a model out over some GPUs, and which of them fit."""

import gc
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from trunkline.doctor.architecture import check_architecture
from trunkline.doctor.cards import Gpus
from trunkline.doctor.finding import GIB, Finding, Level
from trunkline.doctor.fit import USEFUL_TOKENS, Device, Sizer
from trunkline.doctor.pooling import ListedPooling
from trunkline.shared.child import StartupError
from trunkline.shared.settings import Settings
from trunkline.shared.settings.model import ModelSettings

MOST_STAGES = 8


def check_layouts(settings: Settings, gpus: Gpus) -> Iterator[Finding]:
    """The other flags count, but not those that are being chosen."""
    gc.set_threshold(200_000)  # or collecting takes longer than building the models
    size = int(gpus.card.gib * GIB)
    device = Device(size, size - GIB // 2, 1, gpus.number, gpus.card.capability)  # less a context
    try:
        if ListedPooling.read(settings):
            raise StartupError("--gpus is for models that generate text")
        finding, listed = check_architecture(settings)
        yield finding
        if listed is None:
            return
        sizer = Sizer(listed, settings, device)
        single = replace(settings.model.on_ranks(1), enable_deterministic_inference=False)
        whole = sizer.heaviest(single).nbytes
        sparse = sizer.heaviest(replace(single, tp_size=2, dp_attention_size=2)).spread is not None
    except StartupError as error:
        yield Finding("FAILED", "layouts", str(error))
        return
    fitting, others = 0, defaultdict(list)
    for flags, model in _layouts(settings.model, gpus.number, sparse):
        try:
            if whole > model.ranks * size:  # and sizing a large model takes seconds
                raise StartupError(f"The weights alone take {whole / GIB:,.0f} GiB.")
            level, fact = _judge(sizer, replace(settings, model=model), device)
        except StartupError as error:
            others[str(error)].append(flags)
            continue
        fitting += 1
        yield Finding(level, "layout", flags, fact)
    for reason, all_flags in others.items():
        yield Finding("no", "layout", ", ".join(all_flags), reason)
    if not fitting:
        advice = "Try more GPUs, --quantization fp8, --kv-cache-dtype fp8 or --context-length."
        yield Finding("FAILED", "layouts", f"none fits {gpus.number} x {gpus.card.name}", advice)


def _layouts(model: ModelSettings, gpus: int, sparse: bool) -> Iterator[tuple[str, ModelSettings]]:
    """Those that use every GPU, with the smallest workers first."""
    ep_size = 1 if model.enable_expert_parallel else model.ep_size
    for ranks in _divisors(gpus):
        shapes = [(stages, 1) for stages in _divisors(ranks) if stages <= MOST_STAGES]
        if sparse and ranks > 1 and not model.enable_deterministic_inference:
            shapes.append((1, ranks))
        for stages, groups in shapes:
            if (width := ranks // stages) % model.ep_size:
                continue
            sizes = {"tp": width, "pp": stages, "dp-attention-size": groups, "dp": gpus // ranks}
            flags = " ".join(f"--{name} {size}" for name, size in sizes.items() if size > 1)
            laid_out = replace(
                model, tp_size=width, pp_size=stages, ep_size=ep_size, dp_attention_size=groups
            )
            yield flags or "--tp 1", laid_out


def _judge(sizer: Sizer, settings: Settings, device: Device) -> tuple[Level, str]:
    """Raises StartupError if it could not serve."""
    sizes, heaviest = sizer.sizes(settings, device), sizer.heaviest(settings.model)
    context, longest = heaviest.model.context_length, sizes.limits.context_length
    if longest < (context if settings.model.context_length else min(context, USEFUL_TOKENS)):
        raise StartupError("The weights leave too little memory for the KV cache.")
    fact = (
        f"Weights take up to {heaviest.nbytes / GIB:,.1f} GiB of a GPU, and each worker caches "
        f"about {sizes.tokens * settings.model.dp_attention_size:,} tokens"
    )
    if longest < context:
        return "warning", f"{fact}; the context is cut to {longest:,}."
    return "ok", f"{fact}."


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
