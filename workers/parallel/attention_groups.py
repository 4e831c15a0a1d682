"""Data-parallel attention: groups of ranks that each serve as a worker, but for the experts."""

from typing import NamedTuple

import msgspec

from trunkline.shared.launch import WorkerLaunch
from trunkline.workers.parallel.group import Group, Spread
from trunkline.workers.parallel.lockstep import Lockstep
from trunkline.workers.parallel.rendezvous import Rendezvous


class Joined(NamedTuple):
    launch: WorkerLaunch  # as if its attention group were the whole worker
    group: Group
    lockstep: Lockstep | None  # on the first rank of each group, if there are several


def join_ranks(launch: WorkerLaunch) -> Joined:
    """Wait for the worker's other ranks."""
    settings = launch.settings
    if (count := settings.model.dp_attention_size) == 1:
        return Joined(launch, Group.join(launch), None)
    place = Rendezvous(launch)
    width = place.size // count
    index, rank = divmod(place.rank, width)
    lockstep = None
    if rank:
        followed = [place.connect(f"rpc-{index}")]
    else:
        followed = place.accept(f"rpc-{index}", width - 1)
        earlier = [place.connect(f"lockstep-{other}") for other in range(index)]
        later = place.accept(f"lockstep-{index}", count - 1 - index)
        lockstep = Lockstep(index, earlier + later)
    ranks = Group(place.rank, place.size, place.device, (), timeout=place.timeout)
    group = ranks.split([range(at, at + width) for at in range(0, place.size, width)], followed)
    group.spread = Spread(ranks, settings.model.ep_groups, lockstep)
    own = msgspec.structs.replace(
        launch,
        settings=settings.of_attention_group(),
        index=launch.index * count + index,
        rank=rank,
    )
    return Joined(own, group, lockstep)
