"""One rank of a worker, as the supervisor starts it."""

import gc
import signal
import socket
from collections.abc import Callable
from contextlib import closing
from functools import partial

if __name__ == "__main__":
    gc.disable()  # until `run_child`: collecting would add a quarter to the time of the imports

import torch
from msgspec.structs import replace

from trunkline.protocol.wire import WorkerInfo
from trunkline.shared.checkpoint import sampled_fingerprint, tokenizer_fingerprint
from trunkline.shared.child import report_ready, run_child
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.pages import PAGE_SIZE
from trunkline.shared.pooling import read_pooling
from trunkline.shared.transport.addresses import Address, family_of, parse_address
from trunkline.shared.transport.keys import WorkerKeys
from trunkline.workers.build import build_engine, build_grammars, build_rank
from trunkline.workers.build_pooling import build_pooling
from trunkline.workers.device.usable import check_gpu
from trunkline.workers.engine.engine import Engine
from trunkline.workers.features.images.feature import Images
from trunkline.workers.features.rank import Rank
from trunkline.workers.features.routed_experts import RoutedExperts
from trunkline.workers.follower import Follower
from trunkline.workers.link import Link
from trunkline.workers.loop import StepLoop
from trunkline.workers.parallel.attention_groups import join_ranks
from trunkline.workers.parallel.lockstep import Lockstep
from trunkline.workers.parallel.rpc import RankRPC
from trunkline.workers.pooling.engine import PoolingEngine


@torch.inference_mode()
def main(launch: WorkerLaunch) -> None:
    WorkerKeys(launch.settings.pool, parse_address(launch.endpoint))  # fail before the long load
    if launch.device != "cpu":
        check_gpu(torch.device(launch.device))  # before NCCL, whose complaint would say less
    pooling = read_pooling(launch.model_folder, launch.settings)
    launch, group, lockstep = join_ranks(launch)
    if pooling:
        engine, info = build_pooling(launch, pooling, rpc := RankRPC(group.with_own_experts()))
        serve = partial(_serve, launch, lockstep, engine, info)
    else:
        rank = build_rank(launch, group)
        rpc, serve = rank.rpc, partial(_generate, launch, lockstep, rank)
    if group.rank:
        rpc.follow()
    else:
        serve()
        if lockstep:  # the first rank to exit takes all others with it
            lockstep.gather("closed", str)
        rpc.dismiss()


def _generate(launch: WorkerLaunch, lockstep: Lockstep | None, rank: Rank) -> None:
    model = launch.settings.model
    dummy = model.dummy
    fingerprint, *roundings = rank.identity.model.split("+")
    sampled = sampled_fingerprint(launch.model_folder, dummy=dummy)
    info = WorkerInfo(
        tokenizer_fingerprint=tokenizer_fingerprint(launch.model_folder),
        weights_fingerprint="+".join([sampled, *roundings]),
        vocab_size=rank.vocab_size,
        context_length=rank.limits.context_length,
        page_size=PAGE_SIZE,
        total_pages=(rank.limits.pages - 1) // len(rank.limits.groups),
        max_running_requests=rank.limits.rows,
        role=launch.settings.disaggregation.role,
        pages_at=rank.pages_at,
        lora=launch.settings.lora.enabled,
        lark=True,
        recurrent=rank.limits.state_pages > 0,
        images=any(isinstance(feature, Images) for feature in rank.features),
        routes=next((f.shape for f in rank.features if isinstance(f, RoutedExperts)), None),
        arithmetic=rank.identity.arithmetic if model.enable_deterministic_inference else "",
    )
    grammars = build_grammars(launch, rank)
    with closing(build_engine(rank, grammars)) as engine:
        # A stream that fails over to this worker must not wait for imports. A CPU worker that is
        # its server's only one gets no such stream, and has no core to spare.
        spare = launch.device != "cpu" or launch.settings.server.dp_size > 1
        if spare and not launch.settings.checkpoint.skip_tokenizer_init:
            grammars.warm_up()
        folder = "" if dummy else launch.model_folder
        sharing = lockstep if rank.group.spread else None
        follower = partial(
            Follower, engine, fingerprint=fingerprint, folder=folder, lockstep=sharing
        )
        _serve(launch, lockstep, engine, info, follower)


def _serve(
    launch: WorkerLaunch,
    lockstep: Lockstep | None,
    engine: Engine | PoolingEngine,
    info: WorkerInfo,
    follower: Callable[[Link], Follower | None] = lambda _: None,
) -> None:
    endpoint, info = launch.endpoint, replace(info, nodes=launch.settings.nodes.nnodes)
    if lockstep:
        lockstep.gather("loaded", str)  # a port may not stay free for long
        if lockstep.index:
            endpoint = _endpoint_of_group(launch, lockstep.index)
        others = lockstep.gather(endpoint, str)[1:]
        info = replace(info, groups=() if lockstep.index else tuple(others))
    gc.freeze()  # or each full collection walks all of torch, and pauses every stream
    with closing(Link(endpoint, launch.settings.pool, info)) as link:
        for feature in engine.features:
            feature.wake = link.wake
        drain_timeout = launch.settings.server.drain_timeout
        loop = StepLoop(engine, link, drain_timeout, follower(link), lockstep)
        signal.signal(signal.SIGTERM, lambda *_: loop.drain())
        report_ready()
        loop.run()


def _endpoint_of_group(launch: WorkerLaunch, index: int) -> str:
    """Gateways know only the first group's, and learn the others' from it."""
    first = parse_address(launch.endpoint)
    if first.scheme == "ipc" and not launch.host:
        return f"{first}.{index}"
    host = launch.host or first.host
    with socket.socket(family_of(host)) as probe:
        probe.bind((host, 0))
        return str(Address("tcp", host, probe.getsockname()[1]))


if __name__ == "__main__":
    run_child(WorkerLaunch, main)
