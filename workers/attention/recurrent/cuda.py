"""Recurrent layers on a GPU: the launches of one layer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from trunkline.shared.child import StartupError
from trunkline.workers.attention.recurrent import work
from trunkline.workers.attention.recurrent.kernels import convolution
from trunkline.workers.attention.recurrent.kernels import scan as kernels
from trunkline.workers.attention.recurrent.layer import RecurrentLayer, Scan
from trunkline.workers.device.traits import traits_of
from trunkline.workers.device.transfer import upload_into
from trunkline.workers.kernels.pdl import dependent
from trunkline.workers.kv_cache.cache import StateCache
from trunkline.workers.kv_cache.state import LINE_BYTES
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import Plan


class Tiling(NamedTuple):
    values: int  # that a program holds: channels, or cells of a matrix
    warps: int
    stages: int
    programs_per_sm: int  # at most; they loop if there are more jobs
    registers: int | None = None  # at most, for a thread


# Chosen on an H100, for heads of 128 by 128.
CONVOLVE = Tiling(values=1024, warps=4, stages=1, programs_per_sm=16)
STEP = Tiling(values=8192, warps=4, stages=1, programs_per_sm=32, registers=168)
RELATE = Tiling(values=0, warps=4, stages=1, programs_per_sm=8)
# With one stage, the scan's Hopper build (Triton 3.6) ends in an illegal access.
SCAN = Tiling(values=4096, warps=4, stages=3, programs_per_sm=4)

_LEAST_BLOCK = 16  # of a matrix product's side


class CudaRecurrence:
    def __init__(
        self, layers: Sequence[RecurrentLayer], caches: Sequence[StateCache], limits: Limits
    ) -> None:
        self._caches = {layer.index: cache for layer, cache in zip(layers, caches, strict=True)}
        for layer in layers:
            _check(layer, self._caches[layer.index])
        device = caches[0].run.device
        self._rows = limits.rows
        self._gpu = traits_of(device)
        self._work = torch.zeros(work.most_words(limits), dtype=torch.int32, device=device)

    def prepare(self, plan: Plan) -> None:
        lists = work.lay_out(plan)
        upload_into(self._work[: len(lists)], lists)

    def __call__(self, layer: RecurrentLayer, x: Tensor) -> Tensor:
        mixed = self._convolve(layer, x)
        if layer.scan is None:
            return mixed
        return self._scan(layer, layer.scan, mixed, x[:, layer.state.channels :])

    def _convolve(self, layer: RecurrentLayer, x: Tensor) -> Tensor:
        spec, (run, table, _, layout) = layer.state, self._caches[layer.index]
        out, ring, dim = x.new_empty(len(x), spec.channels), layout.inputs, spec.key_dim or 128
        blocks = triton.cdiv(spec.channels, CONVOLVE.values)
        pieces = min(len(x), self._rows + len(x) // work.PIECE)
        programs = triton.cdiv(self._programs(CONVOLVE, pieces * blocks), blocks)
        convolution.convolve[programs, blocks](
            x, out, layer.filters, layer.bias, self._work, run.view(x.dtype), table, table.shape[1],
            run.shape[1], ring.first, len(run), run.shape[2],
            X_STRIDE=x.stride(0),
            CHANNELS=spec.channels,
            TAPS=spec.taps,
            RING=ring.shape[0],
            RING_STRIDE=ring.shape[1],
            SILU=layer.scan is not None,
            UNIT=spec.key_heads * dim if layer.scan and layer.scan.delta else 0,
            LINES=CONVOLVE.values // dim,
            DIM=dim,
            **self._options(CONVOLVE),
        )  # fmt: skip
        return out

    def _scan(self, layer: RecurrentLayer, scan: Scan, mixed: Tensor, gates: Tensor) -> Tensor:
        spec, state, tokens = layer.state, self._state(layer, mixed.dtype), len(mixed)
        out = mixed.new_empty(tokens, spec.heads * spec.value_dim)
        constants = scan.rates, scan.step_bias, *scan.step_limits
        shape = spec.heads, spec.key_heads, spec.key_dim, spec.value_dim, scan.delta

        def tiles(tiling: Tiling, spans: int) -> tuple[int, int]:
            """The programs, and the rows of a matrix that each takes."""
            most = max(tiling.values // spec.key_dim, _LEAST_BLOCK)
            block = min(spec.value_dim & -spec.value_dim, most)
            return self._programs(tiling, spans * out.shape[1] // block), block

        programs, block = tiles(STEP, min(tokens, self._rows))
        kernels.step[(programs,)](
            mixed, gates, out, *constants, scan.skip, self._work, *state, gates.stride(0), *shape,
            block, **self._options(STEP),
        )  # fmt: skip
        if tokens == 1:  # which cannot be a long span
            return out

        spans = 1 + tokens // (4 * work.CHUNK)  # a guess at the long ones
        scalars = mixed.new_empty(tokens, spec.heads, 2, dtype=torch.float32)
        scores = mixed.new_empty(tokens, spec.heads, work.CHUNK)
        solved = torch.empty_like(scores) if scan.delta else None
        kernels.relate[(self._programs(RELATE, (spans + tokens // work.CHUNK) * spec.heads),)](
            mixed, gates, *constants, self._work, scalars, scores, solved, gates.stride(0), *shape,
            **self._options(RELATE),
        )  # fmt: skip
        programs, block = tiles(SCAN, spans)
        room = self._gpu.shared_memory // spec.key_dim
        stages = SCAN.stages if room >= 1024 else 2 if room > 256 else 1
        kernels.scan[(programs,)](
            mixed, out, scalars, scores, solved, scan.skip, self._work, *state, *shape, block,
            **self._options(SCAN._replace(stages=stages)),
        )  # fmt: skip
        return out

    def _state(self, layer: RecurrentLayer, dtype: torch.dtype) -> tuple[object, ...]:
        """As a scan's kernels take it."""
        run, table, _, layout = self._caches[layer.index]
        fields = layout.matrix, layout.keys, layout.updates, layout.decays
        views = run.view(torch.float32), run.view(dtype)
        state = *views, table, table.shape[1], run.shape[1], *(field.first for field in fields)
        return *state, len(run), run.shape[2]

    def _programs(self, tiling: Tiling, jobs: int) -> int:
        return min(jobs, tiling.programs_per_sm * self._gpu.multiprocessors)

    def _options(self, tiling: Tiling) -> dict[str, int]:
        options = {"PDL": self._gpu.pdl, "num_warps": tiling.warps, "num_stages": tiling.stages}
        if tiling.registers and not self._gpu.rocm:
            options["maxnreg"] = tiling.registers
        return options | dependent(self._gpu.pdl)


def _check(layer: RecurrentLayer, cache: StateCache) -> None:
    spec = layer.state
    scans = spec.key_dim in (16, 32, 64, 128, 256) and spec.value_dim % _LEAST_BLOCK == 0
    if spec.taps > convolution.MOST_TAPS or (layer.scan and not scans):
        raise StartupError(
            f"The GPU's recurrent layers take convolutions of up to {convolution.MOST_TAPS} taps, "
            "keys of a power of two from 16 to 256, and values of a multiple of 16. This model "
            f"has {spec.taps}, {spec.key_dim} and {spec.value_dim}; pass --device cpu."
        )
    if cache.run.shape[2] % LINE_BYTES:
        raise StartupError(
            "On a GPU, recurrent layers need attention heads of a multiple of 32 beside them; "
            "pass --device cpu."
        )
