"""Puts a worker's parts together for its device."""

import torch

from shared.child import StartupError
from shared.launch import WorkerLaunch
from workers.engine import Engine
from workers.grammar.grammars import Grammars
from workers.kernels.plain import PlainKernels
from workers.models.loader import load_model
from workers.parallel.group import Group
from workers.rank import Rank
from workers.runner.plain import PlainRunner
from workers.sampling.draw import plain_draw
from workers.sizing import choose_limits


def build_rank(launch: WorkerLaunch, group: Group) -> Rank:
    device = torch.device(launch.device)
    if device.type == "cuda":
        return _build_cuda_rank(launch, group, device)
    torch.set_num_threads(launch.threads)
    model = load_model(launch.model_folder, launch.settings.model, device, PlainKernels(), group)
    limits = choose_limits(launch, model, group)
    return Rank(PlainRunner(model, limits, device), plain_draw, limits, model.vocab_size)


def build_grammars(launch: WorkerLaunch, rank: Rank) -> Grammars:
    settings, rows = launch.settings.structure, rank.limits.rows
    return Grammars(launch.model_folder, rank.vocab_size, settings, rows, launch.threads)


def build_engine(rank: Rank, grammars: Grammars) -> Engine:
    # The CPU computes as it is called, so running ahead would only delay each token by a step.
    overlap = rank.runner.last_tokens.is_cuda
    return Engine(rank.limits, rank.vocab_size, rank.runner, rank.draw, grammars, overlap=overlap)


def _build_cuda_rank(launch: WorkerLaunch, group: Group, device: torch.device) -> Rank:
    if not torch.cuda.is_available():
        raise StartupError(
            f"torch {torch.__version__} cannot use a GPU here; install the `cuda` extra and check "
            "the driver, or pass --device cpu."
        )
    if launch.settings.model.dtype == "float32":
        raise StartupError(
            "The GPU's kernels take bfloat16 or float16; change --dtype or --device."
        )
    try:
        from workers.build_cuda import build_cuda_rank
    except ImportError as error:
        raise StartupError(
            f"A GPU kernel package is missing ({error}); install the `cuda` extra, or pass "
            "--device cpu."
        ) from error
    return build_cuda_rank(launch, group, device)
