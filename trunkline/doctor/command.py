"""`trunkline doctor`: the checks in order, each printed as it ends."""

import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from trunkline.doctor import packages
from trunkline.doctor.cards import Gpus
from trunkline.doctor.driver import EXTRA, check_build, check_driver
from trunkline.doctor.finding import GIB, Finding, first_line
from trunkline.doctor.launch import check_launch, check_port
from trunkline.doctor.toolchain import check_c_compiler, check_flashinfer_tools
from trunkline.flags.read import Reading
from trunkline.shared.checkpoint import tokenizer_file
from trunkline.shared.child import StartupError
from trunkline.shared.settings import Settings
from trunkline.shared.version import release
from trunkline.supervision.drafts import with_verifier
from trunkline.supervision.fallbacks import FALLBACKS, Fallbacks
from trunkline.supervision.machine import Driver, Machine, RankPlacement, read_driver
from trunkline.supervision.roles import with_worker_count

if TYPE_CHECKING:
    from trunkline.doctor.fit import Device


def run(reading: Reading, gpus: Gpus | None = None) -> int:
    """The exit status: 1 if a server with these settings would not start, here or on `gpus`."""
    levels = []
    for finding in _lay_out(reading, gpus) if gpus else examine(reading):
        print(finding, flush=True)
        levels.append(finding.level)
    print(f"Failures: {levels.count('FAILED')}. Warnings: {levels.count('warning')}.")
    return int("FAILED" in levels)


def examine(reading: Reading) -> Iterator[Finding]:
    settings, driver = with_verifier(reading.settings), read_driver()
    machine = Machine.detect("cpu" if settings.model.device == "cpu" else "auto")
    python = f"Python {platform.python_version()}, {machine.cores} cores"
    yield Finding("ok", "trunkline", f"{release()}, {python}")
    yield from (Finding("warning", "flags", warning) for warning in reading.warnings)
    yield from packages.check_extras(settings, gpu=bool(machine.gpus))
    yield check_port(settings)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    yield check_driver(driver, machine.gpus, settings.model.device, visible)
    try:
        settings = with_worker_count(settings)
        placements = [placement for worker in machine.placements(settings) for placement in worker]
    except StartupError as error:
        yield Finding("FAILED", "flags", str(error))
        return

    advice = EXTRA if machine.gpus else "Install Trunkline again, in a new environment."
    torch_finding = packages.check_package("torch", "torch", advice)
    if driver and machine.gpus and torch_finding.level == "ok":
        torch_finding = _check_torch(driver)
    yield torch_finding
    if torch_finding.level == "FAILED":
        return
    yield packages.check_package("llguidance", "llguidance", advice)
    yield packages.check_package("xgrammar", "xgrammar", advice)
    try:
        device = _tightest(placements, machine.gpus)  # before the trial of kernels takes memory
    except RuntimeError as error:
        advice = "Another program may hold the GPU, or all its memory; see `nvidia-smi`."
        yield Finding("FAILED", "GPU", first_line(error), advice)
        return
    if machine.gpus:
        yield from _check_gpus(placements, portable=settings.engine.kernels == "portable")
    refusals = list(check_launch(settings, device.capability))
    yield from refusals
    if settings.model.model_path:
        yield from _check_start(settings, None if refusals else device)


def _lay_out(reading: Reading, gpus: Gpus) -> Iterator[Finding]:
    from trunkline.doctor.layouts import check_layouts

    yield from (Finding("warning", "flags", warning) for warning in reading.warnings)
    yield from check_layouts(with_verifier(reading.settings), gpus)


def _check_torch(driver: Driver) -> Finding:
    import torch

    return check_build(torch.__version__, torch.version.cuda, driver, torch.cuda.is_available())


def _check_gpus(placements: list[RankPlacement], *, portable: bool) -> Iterator[Finding]:
    import torch

    from trunkline.workers.device.traits import traits_of
    from trunkline.workers.device.usable import check_gpu
    from trunkline.workers.kernels.libraries import FLASHINFER, SGL_KERNEL

    for device in dict.fromkeys(placement.device for placement in placements):
        try:
            check_gpu(torch.device(device))
        except StartupError as error:
            yield Finding("FAILED", device, str(error))
            return
        gpu, traits = torch.cuda.get_device_properties(device), traits_of(torch.device(device))
        kind = gpu.gcnArchName if traits.rocm else f"sm_{gpu.major}{gpu.minor}"
        yield Finding("ok", device, f"{gpu.name}, {gpu.total_memory / GIB:.0f} GiB, {kind}")
    yield packages.check_package("triton", "triton", "Install torch again, with its own Triton.")
    libraries = () if portable else (SGL_KERNEL, FLASHINFER)
    yield from (packages.check_library(library, traits) for library in libraries)
    yield check_c_compiler(os.environ)
    if libraries and FLASHINFER.obstacle(traits) is None:
        yield from check_flashinfer_tools(str(torch.version.cuda), os.environ)
    yield packages.try_kernels(placements[0].device, portable=portable)


def _tightest(placements: list[RankPlacement], gpus: int) -> "Device":
    import torch

    from trunkline.doctor.fit import Device
    from trunkline.workers.device.memory import host_memory
    from trunkline.workers.device.traits import traits_of

    if not gpus:
        return Device(host_memory(), host_memory(), len(placements))
    found = []
    for name, sharers in {placement.device: placement.sharers for placement in placements}.items():
        free, total = torch.cuda.mem_get_info(name)
        found.append(Device(total, free, sharers, gpus, traits_of(torch.device(name)).capability))
    return min(found, key=lambda one: one.free / one.sharers)


def _check_start(
    settings: Settings, device: "Device | None", fallbacks: Fallbacks = FALLBACKS
) -> list[Finding]:
    if not fallbacks:
        return list(_check_model(settings, device))
    fall_back, *others = fallbacks
    found = _check_start(settings, device, others)
    if (failure := _failure(found)) and (fallback := fall_back(settings)):
        found = _check_start(fallback.settings, device, others)
        if not _failure(found):
            fact = f"it serves {fallback.change}: {failure.fact}"
            found.append(Finding("warning", fallback.topic, fact, failure.advice))
    return found


def _failure(findings: list[Finding]) -> Finding | None:
    return next((each for each in findings if each.level == "FAILED"), None)


def _check_model(settings: Settings, device: "Device | None") -> Iterator[Finding]:
    """Flags that are refused cannot be sized, and come without a device."""
    from trunkline.doctor.architecture import check_architecture
    from trunkline.doctor.fit import check_fit
    from trunkline.doctor.pooling import ListedPooling, check_pooling
    from trunkline.doctor.text import check_text

    own = tokenizer_file(Path(settings.model.model_path).expanduser())
    has_tokenizer = own or settings.checkpoint.tokenizer_path
    try:
        if pooling := ListedPooling.read(settings.of_attention_group()):
            yield from check_pooling(pooling, device)
            if not pooling.bare or has_tokenizer:
                yield check_text(settings)
            return
    except StartupError as error:
        yield Finding("FAILED", "architecture", str(error))
        return
    finding, model = check_architecture(settings)
    yield finding
    if model is None:
        return
    size = sum(tensor.size for tensor in model.stored.tensors.values())
    if model.bare:
        advice = "The configs are taken at their word. To serve it, add the model's other files."
        yield Finding("warning", "weights", "none in this folder", advice)
    else:
        yield Finding(
            "ok", "weights", "random" if settings.model.dummy else f"{size / GIB:,.1f} GiB"
        )
    if not model.bare or has_tokenizer:
        yield check_text(settings)
    if device:
        yield check_fit(model, settings, device)
