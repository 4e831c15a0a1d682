"""`trunkline doctor --gpus`: the ways to lay a model out over some GPUs, and which of them fit."""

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
    except StartupError as error:
        yield Finding("FAILED", "layouts", str(error))
        return
    fitting, others = 0, defaultdict(list)
    for flags, model in _layouts(settings.model, gpus.number):
        try:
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


def _layouts(model: ModelSettings, gpus: int) -> Iterator[tuple[str, ModelSettings]]:
    """Those that use every GPU, with the smallest workers first."""
    for ranks in _divisors(gpus):
        for stages in (each for each in _divisors(ranks) if each <= MOST_STAGES):
            width = ranks // stages
            if width % model.ep_size == 0:
                sizes = {"tp": width, "pp": stages, "dp": gpus // ranks}
                flags = " ".join(f"--{name} {size}" for name, size in sizes.items() if size > 1)
                ep_size = 1 if model.enable_expert_parallel else model.ep_size
                yield (
                    flags or "--tp 1",
                    replace(model, tp_size=width, pp_size=stages, ep_size=ep_size),
                )


def _judge(sizer: Sizer, settings: Settings, device: Device) -> tuple[Level, str]:
    """Raises StartupError if it could not serve."""
    sizes, heaviest = sizer.sizes(settings, device), sizer.heaviest(settings.model)
    context, longest = heaviest.model.context_length, sizes.limits.context_length
    if longest < (context if settings.model.context_length else min(context, USEFUL_TOKENS)):
        raise StartupError("The weights leave too little memory for the KV cache.")
    fact = (
        f"Weights take up to {heaviest.nbytes / GIB:,.1f} GiB of a GPU, and each worker caches "
        f"about {sizes.tokens:,} tokens"
    )
    if longest < context:
        return "warning", f"{fact}; the context is cut to {longest:,}."
    return "ok", f"{fact}."


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
