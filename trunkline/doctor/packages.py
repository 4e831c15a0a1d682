"""The installed packages: whether they import, are the tested versions, and run on the GPU."""

import importlib
import importlib.util
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from typing import TYPE_CHECKING

from trunkline.doctor.driver import EXTRA
from trunkline.doctor.finding import Finding, first_line
from trunkline.shared.settings import Settings

if TYPE_CHECKING:
    from trunkline.workers.device.traits import Traits
    from trunkline.workers.kernels.libraries import Library

_KERNEL_PACKAGES = "triton", "sgl_kernel", "flashinfer"


def check_package(module: str, distribution: str, advice: str) -> Finding:
    """A kernel package's binaries fit one version of torch, so versions matter."""
    try:
        importlib.import_module(module)
    except Exception as error:  # a broken binary raises anything
        if library := re.search(r"(lib[\w+-]+)\.so[\d.]*: cannot open", str(error)):
            advice = f"Install the system's {library[1]}, or add it to LD_LIBRARY_PATH."
        return Finding("FAILED", module, f"does not import: {first_line(error)}", advice)
    version, tested = "of unknown version", _pins().get(distribution)
    with suppress(metadata.PackageNotFoundError):
        version = metadata.version(distribution)
    if module in _KERNEL_PACKAGES and tested and version.partition("+")[0] != tested:
        return Finding("warning", module, f"{version}, and {tested} is the tested one", advice)
    return Finding("ok", module, version)


def check_library(library: "Library", gpu: "Traits") -> Finding:
    if obstacle := library.obstacle(gpu):
        advice = f"A GPU serves without it. It speeds up {library.speeds_up}."
        return Finding("warning", library.module, obstacle, advice)
    return check_package(library.module, library.distribution, EXTRA)


def check_extras(settings: Settings, *, gpu: bool = False) -> Iterator[Finding]:
    """The packages that only some flags need."""
    sleeps = settings.engine.enable_sleep_mode and gpu
    for wanted, flag, module, extra in (
        (settings.server.ray_address, "--ray-address", "ray", "ray"),
        (settings.server.otlp_traces_endpoint, "--otlp-traces-endpoint", "opentelemetry", "otel"),
        (settings.store.store, "--store", "redis", "redis"),
        (settings.tools.tool_server, "--tool-server", "mcp", "mcp"),
        (sleeps, "--enable-sleep-mode", "torch_memory_saver", "sleep"),
    ):
        if wanted and not importlib.util.find_spec(module):
            advice = f"pip install 'trunkline[{extra}]'"
            yield Finding("FAILED", extra, f"{flag} needs the package {module}", advice)


def try_kernels(device: str, *, portable: bool) -> Finding:
    """Run a norm, which is sgl-kernel's if that loads, and a kernel that Triton has to compile."""
    import torch

    try:
        from trunkline.workers.kernels.cuda import CudaKernels
        from trunkline.workers.kernels.interface import Routing

        torch.cuda.set_device(device)
        kernels = CudaKernels(torch.device(device), portable=portable)
        x = torch.randn(4, 256, dtype=torch.bfloat16, device=device)
        normed = kernels.norm(x, torch.ones_like(x[0]), 1e-6)
        torch.testing.assert_close(normed, torch.rms_norm(x, [256], eps=1e-6), atol=0.05, rtol=0.02)
        logits = torch.arange(8.0, device=device)[None]
        chosen, _ = kernels.route(logits, Routing(top_k=1), None)
        torch.testing.assert_close(chosen.item(), 7)
    except Exception as error:
        advice = "Mend what is named above. If nothing is, try --kernels portable."
        return Finding("FAILED", "kernels", f"fail on {device}: {first_line(error)}", advice)
    return Finding("ok", "kernels", f"give right results on {device}")


def _pins() -> dict[str, str]:
    try:
        requirements = metadata.requires("trunkline") or []
    except metadata.PackageNotFoundError:  # a checkout that is not installed
        return {}
    matches = (re.match(r"([\w-]+)==([\w.]+)", line) for line in requirements)
    return {match[1]: match[2] for match in matches if match}
