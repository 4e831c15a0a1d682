"""Puts together the worker of a model that embeds, reranks or classifies."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer

from trunkline.protocol.wire import GROUP_TOKENS, WorkerInfo
from trunkline.shared.checkpoint import tokenizer_fingerprint, weights_fingerprint
from trunkline.shared.child import StartupError
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.pages import PAGE_SIZE
from trunkline.shared.pooling import PoolingConfig
from trunkline.shared.sentence_files import read_json
from trunkline.shared.tensor_index import index_tensors
from trunkline.workers.backend import Backend
from trunkline.workers.build import build_backend, measure_memory
from trunkline.workers.device.traits import traits_of
from trunkline.workers.kv_cache.cache import KVCache
from trunkline.workers.models.interface import LanguageModel
from trunkline.workers.parallel.rpc import RankRPC
from trunkline.workers.pooling.decoder_steps import DecoderSteps
from trunkline.workers.pooling.encoder_steps import EncoderSteps
from trunkline.workers.pooling.engine import PoolingEngine, Shape, Steps
from trunkline.workers.pooling.loader import DeclaredModel, EncoderModel, PoolingModel, Target
from trunkline.workers.pooling.pooler import Pooler
from trunkline.workers.runner.encoder import EncoderRunner
from trunkline.workers.runner.images import ImageFeed
from trunkline.workers.runner.interface import Switch
from trunkline.workers.runner.ranks import RankedRunner
from trunkline.workers.scheduler.limits import MOST_STEP_TOKENS
from trunkline.workers.scheduler.plan import PageChanges
from trunkline.workers.scheduler.waiting import WaitingQueue
from trunkline.workers.sizing import check_sizes, size_worker
from trunkline.workers.weights.checkpoint import Listing, open_checkpoint
from trunkline.workers.weights.dummy import RandomTensors

# An encoder is small, so that a GPU's step must be large to outlast its launches.
GPU_ENCODER_STEP_TOKENS = 16_384

log = logging.getLogger(__name__)


class _Built(NamedTuple):
    steps: Steps
    vocab_size: int
    context_length: int
    step_tokens: int
    rows: int
    pages: int


def build_pooling(
    launch: WorkerLaunch, config: PoolingConfig, rpc: RankRPC
) -> tuple[PoolingEngine, WorkerInfo]:
    backend, device = build_backend(launch, rpc.group), torch.device(launch.device)
    traits, dummy = traits_of(device), launch.settings.model.dummy
    try:
        target = Target(device, backend.kernels, rpc.group, traits.half_precision)
        network, head, vector_size, _ = _load(launch, config, target)
        pooler = partial(Pooler, config.modes, head)
        if isinstance(network, EncoderModel):
            built = _encoder(launch, network, pooler())
        else:
            built = _decoder(launch, network, pooler, backend, rpc)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"{device} ran out of memory while the worker started; free some, or lower "
            "--chunked-prefill-size."
        ) from error
    if not rpc.group.rank:
        log.info("Task: %s, for texts of up to %s tokens", config, f"{built.context_length:,}")
        if dummy:
            log.warning("--load-format dummy: the weights are random, and answers mean nothing")
    info = WorkerInfo(
        tokenizer_fingerprint=tokenizer_fingerprint(launch.model_folder),
        weights_fingerprint=weights_fingerprint(launch.model_folder, dummy=dummy),
        vocab_size=built.vocab_size,
        context_length=built.context_length,
        page_size=PAGE_SIZE,
        total_pages=built.pages,
        max_running_requests=built.rows,
        lark=True,  # which a gateway takes as the sign of a release that reads its jobs
        pooling=str(config),
        vector_size=vector_size,
        step_tokens=built.step_tokens,
    )
    shape = Shape(built.vocab_size, built.context_length, vector_size, not config.modes)
    return PoolingEngine(built.steps, shape, overlap=traits.asynchronous), info


def label_ids(config: PoolingConfig, folder: str) -> list[int]:
    if not (names := [each for each in config.label_tokens if isinstance(each, str)]):
        return [*map(int, config.label_tokens)]
    tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    ids = {name: found for name in names if (found := tokenizer.token_to_id(name)) is not None}
    if missing := [name for name in names if name not in ids]:
        raise StartupError(
            f"The tokenizer has no token {missing[0]!r} to score by; name two others with "
            """--hf-overrides '{"classifier_from_token": ["No", "Yes"]}'."""
        )
    return [ids[name] for name in names]


def _load(launch: WorkerLaunch, config: PoolingConfig, target: Target) -> PoolingModel:
    folder, settings = Path(launch.model_folder), launch.settings.model

    @contextmanager
    def opener(path: str) -> Iterator[Listing]:
        if settings.dummy:
            yield RandomTensors(target.device)
            return
        with open_checkpoint(folder / path, target.device) as stored:
            yield stored

    try:
        written = read_json(folder, "config.json", dict[str, Any])
        names = partial(index_tensors, folder)
        declared = DeclaredModel.parse(config, written, folder, names, settings)
    except ValueError as error:
        raise StartupError(f"The model in {folder} cannot be served: {error}.") from error
    return declared.build(settings, opener, target, label_ids(config, launch.model_folder))


def _encoder(launch: WorkerLaunch, model: EncoderModel, pooler: Pooler) -> _Built:
    device, engine = torch.device(launch.device), launch.settings.engine
    gpu = traits_of(device).asynchronous
    step_tokens = engine.chunked_prefill_size or (GPU_ENCODER_STEP_TOKENS if gpu else GROUP_TOKENS)
    if not 0 < step_tokens <= MOST_STEP_TOKENS:
        step_tokens = MOST_STEP_TOKENS
    runner, family = EncoderRunner(model.forward, device), model.family
    waiting = WaitingQueue(engine.max_queued_requests, engine.max_queued_tokens)
    steps = EncoderSteps(runner, pooler, waiting, step_tokens, family.padding_id)
    if gpu:
        log.info("Compiling kernels")
        runner.compile(max(step_tokens, GROUP_TOKENS))
        if not engine.disable_cuda_graph:
            runner.capture(max(step_tokens, GROUP_TOKENS))
        steps.warm_up(model.context_length)
    return _Built(steps, family.vocab_size, model.context_length, step_tokens, step_tokens, 0)


def _decoder(
    launch: WorkerLaunch,
    model: LanguageModel,
    pooler: "partial[Pooler]",
    backend: Backend,
    rpc: RankRPC,
) -> _Built:
    device, group = torch.device(launch.device), rpc.group
    sizes = size_worker(launch.settings, model, None, measure_memory(launch), group)
    check_sizes(sizes, launch, model)
    limits = sizes.limits
    cache = KVCache(sizes.layout, limits, device, backend.page_operators)
    cells = torch.zeros(limits.rows, dtype=torch.int32, device=device)
    caches = cache.of_network(0), cache.states_of(0)
    runner = backend.runner(model, *caches, limits, cells, Switch(), ImageFeed())
    if group.size > 1:
        runner = RankedRunner(runner, group, rpc)
    change_pages = rpc.on_every_rank(PageChanges, cache.apply)
    steps = DecoderSteps(runner, pooler(limits.rows), limits, change_pages)
    pages = (limits.pages - 1) // len(limits.groups)
    sized = limits.context_length, limits.step_tokens, limits.rows, pages
    return _Built(steps, model.vocab_size, *sized)
