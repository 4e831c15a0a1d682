"""Runs the worker's GPU code with no GPU: tensors have no data, and launches are only listed."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch import Tensor
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

from trunkline.workers.device.traits import traits_of

DEVICE, META = torch.device("cuda:0"), torch.device("meta")
_MEMORY = 80 << 30


class Card(NamedTuple):
    name: str
    arch: int | str  # Triton's
    capability: tuple[int, int]  # as torch reports it
    multiprocessors: int
    shared_memory: int  # bytes for one program

    @property
    def rocm(self) -> bool:
        return isinstance(self.arch, str)

    @property
    def target(self) -> Any:
        return GPUTarget("hip", self.arch, 64) if self.rocm else GPUTarget("cuda", self.arch, 32)


CARDS = {
    "sm80": Card("NVIDIA A100-SXM4-80GB", 80, (8, 0), 108, 163 << 10),
    "sm86": Card("NVIDIA A10", 86, (8, 6), 72, 99 << 10),
    "sm89": Card("NVIDIA L40S", 89, (8, 9), 142, 99 << 10),
    "sm90": Card("NVIDIA H100 80GB HBM3", 90, (9, 0), 132, 227 << 10),
    "sm100": Card("NVIDIA B200", 100, (10, 0), 148, 227 << 10),
    "sm120": Card("NVIDIA GeForce RTX 5090", 120, (12, 0), 170, 99 << 10),
    "gfx942": Card("AMD Instinct MI300X", "gfx942", (9, 4), 304, 64 << 10),
}


@dataclass(frozen=True)
class Variant:
    """A kernel with the types, constants and options of a launch."""

    kernel: Any
    source: Any
    options: dict[str, Any]

    def __str__(self) -> str:
        names, constants = self.kernel.arg_names, self.source.constants
        values = [f"{names[at[0]]}={each}" for at, each in constants.items() if each is not None]
        values += [f"{key}={self.options[key]}" for key in ("num_warps", "num_stages")]
        return f"{name_of(self.kernel)}({', '.join(values)})"


def name_of(kernel: Any) -> str:
    return f"{kernel.fn.__module__.removeprefix('trunkline.workers.')}.{kernel.fn.__name__}"


class NoData(TorchFunctionMode):
    """Tensors for the GPU go to torch's meta device, and say that they are on the GPU."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = {key: _meta(each) for key, each in (kwargs or {}).items() if key != "pin_memory"}
        if function is torch.device:
            return function(*args, **kwargs)
        if function is Tensor.pin_memory:
            return args[0]
        if args and isinstance(args[0], Tensor) and args[0].is_meta:
            if function == Tensor.device.__get__:
                return DEVICE
            if function == Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
                return True
            if function is Tensor.data_ptr:  # Triton compiles for each alignment
                return args[0].storage_offset() * args[0].itemsize
        return function(*map(_meta, args), **kwargs)


def _meta(argument: object) -> object:
    named = isinstance(argument, torch.device | str) and str(argument).startswith("cuda")
    return META if named else argument


@contextmanager
def absent(card: Card) -> Iterator[dict[str, Variant]]:
    """Gives the variants that have been launched so far."""
    variants: dict[str, Variant] = {}

    def note(*, key: str, fn: Any, compile: dict[str, Any], **_: object) -> bool:  # noqa: A002
        kernel = fn.jit_function
        if (key := name_of(kernel) + key) not in variants:
            types, constants, [hints] = (compile[k] for k in ("signature", "constants", "configs"))
            written = json.loads(compile["specialization_data"])["options"]
            options = {k: tuple(v) if isinstance(v, list) else v for k, v in written.items()}
            source = GluonASTSource if kernel.is_gluon() else ASTSource
            variants[key] = Variant(kernel, source(kernel, types, constants, hints), options)
        return True  # so that it is neither compiled nor launched

    properties = SimpleNamespace(
        name=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        multi_processor_count=card.multiprocessors,
    )
    if not card.rocm:
        properties.shared_memory_per_block_optin = card.shared_memory
    driver = SimpleNamespace(
        get_current_device=lambda: card.name,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: card.target,
    )
    cuda = mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        get_device_properties=lambda _: properties,
        mem_get_info=lambda _: (_MEMORY, _MEMORY),
        memory_reserved=lambda _: 0,
        **dict.fromkeys(_IDLE, mock.DEFAULT),
    )
    with ExitStack() as stack:
        stack.callback(traits_of.cache_clear)
        stack.enter_context(cuda)
        stack.enter_context(mock.patch.object(torch, "Event"))
        stack.enter_context(mock.patch.object(torch.version, "hip", "7" if card.rocm else None))
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        stack.enter_context(mock.patch.object(triton.knobs.runtime, "jit_cache_hook", note))
        stack.enter_context(torch.inference_mode())
        stack.enter_context(NoData())
        yield variants


_IDLE = "Event", "Stream", "current_stream", "empty_cache", "set_device", "stream", "synchronize"
