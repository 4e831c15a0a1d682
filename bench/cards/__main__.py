"""Compile every Triton kernel as a worker would launch it on each card, and check that it fits.

It needs no GPU, and fails if some kernel is never launched.
"""

import argparse
import importlib
import io
import logging
import multiprocessing
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import triton

import trunkline.workers
from bench.cards.absent import CARDS, Card, Variant, absent, name_of
from bench.cards.cases import Refused, cases

HOPPER_ONLY = (
    "attention.kernels.fp8._widen",
    "kernels.skinny.",
    "kernels.packed_attention.",
    "kernels.quantized.block_experts.",
    "kernels.quantized.specialized.",
)
TENSOR_MEMORY_COLUMNS, MOST_THREADS = 512, 1024


def all_kernels() -> set[str]:
    """With the functions that they call."""
    root, names = Path(trunkline.workers.__file__).parent, set()
    for file in root.rglob("*.py"):
        if re.search(r"@(triton|gluon)\.jit", file.read_text()):
            path = file.relative_to(root).with_suffix("").parts
            module = importlib.import_module(".".join(["trunkline.workers", *path]))
            names |= {name_of(each) for each in vars(module).values() if _is_ours(each)}
    return names


def _is_ours(value: object) -> bool:
    return isinstance(value, triton.JITFunction) and value.fn.__module__.startswith("trunkline")


def _reached(kernel: Any) -> Iterator[str]:
    yield name_of(kernel)
    for name in kernel.fn.__code__.co_names:
        if _is_ours(called := kernel.fn.__globals__.get(name)):
            yield from _reached(called)


def never_launched(card: Card, variants: Iterable[Variant]) -> list[str]:
    reached = {name for kernel in {each.kernel for each in variants} for name in _reached(kernel)}
    elsewhere = () if card.arch == 90 else HOPPER_ONLY
    return sorted(name for name in all_kernels() - reached if not name.startswith(elsewhere))


def fit(card: Card, variant: Variant) -> tuple[int, str | None]:
    """The shared memory that it needs, and why it could not be launched."""
    try:
        with redirect_stdout(io.StringIO()):  # a failure prints all its assembly
            built = triton.compile(variant.source, card.target, variant.options).metadata
    except Exception as error:  # each stage of the compiler has its own kind
        while error.__cause__ and isinstance(error.__cause__, Exception):
            error = error.__cause__
        return 0, f"does not compile: {str(error).strip()[-400:]}"
    for needed, limit, what in (
        (built.shared, card.shared_memory, "bytes of shared memory"),
        (getattr(built, "tmem_size", 0) or 0, TENSOR_MEMORY_COLUMNS, "columns of tensor memory"),
        (built.num_warps * card.target.warp_size, MOST_THREADS, "threads"),
    ):
        if needed > limit:
            return built.shared, f"needs {needed:,} {what}, and the card has {limit:,}"
    return built.shared, None


def check(label: str, only_cases: str, only_kernels: str) -> int:
    """Prints what fails, and returns how many do."""
    logging.disable(logging.WARNING)
    card, failures, most, compiled = CARDS[label], 0, 0, 0
    with absent(card) as variants:
        for name, launch in cases().items():
            if not re.search(only_cases, name):
                continue
            known = len(variants)
            try:
                launch()
            except Refused as reason:
                print(f"{label}, {name}: refused at start: {reason}", flush=True)
            for variant in [*variants.values()][known:]:
                if re.search(only_kernels, name_of(variant.kernel)):
                    shared, fault = fit(card, variant)
                    most, compiled = max(most, shared), compiled + 1
                    if fault:
                        failures += 1
                        print(f"{label}, {name}: FAILED: {variant} {fault}", flush=True)
    for name in [] if only_cases else never_launched(card, variants.values()):
        failures += 1
        print(f"{label}: FAILED: no case in bench/cards/cases.py launches {name}")
    print(
        f"{label} ({card.name}): {compiled} of {len(variants)} variants compiled, with up to "
        f"{most:,} of {card.shared_memory:,} bytes of shared memory. Failures: {failures}.",
        flush=True,
    )
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cards", description=__doc__)
    parser.add_argument("cards", nargs="*", help=f"default: {' '.join(CARDS)}")
    parser.add_argument("--cases", default="", help="a regular expression for their names")
    parser.add_argument("--kernels", default="", help="the same, for those to compile")
    parser.add_argument("--quick", action="store_true", help="assemble without optimizing")
    args = parser.parse_args()
    if unknown := set(args.cards) - CARDS.keys():
        parser.error(f"there is no card {min(unknown)}; choose from {', '.join(CARDS)}")
    if args.quick:  # shared memory is laid out before either matters
        os.environ.update(DISABLE_PTXAS_OPT="1", TRITON_DISABLE_LINE_INFO="1")
    print(f"Triton {triton.__version__}", flush=True)
    jobs = [(label, args.cases, args.kernels) for label in args.cards or CARDS]
    # A process for each, since Triton keeps the FP8 conversions that it chose for its first card.
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as processes:
        sys.exit(any(processes.starmap(check, jobs, chunksize=1)))


if __name__ == "__main__":
    main()
