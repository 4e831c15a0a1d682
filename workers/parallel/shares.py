"""Which heads, features, experts and tokens a rank holds: as evenly as the counts allow."""

import math
from typing import NamedTuple

from trunkline.shared.child import StartupError
from trunkline.workers.kernels.quant_weight import UNIT

_ALIGNMENT = 16  # features; GPU matrix kernels are slow on odd widths


def head_share(heads: int, kv_heads: int, rank: int, ranks: int) -> tuple[range, range]:
    """A rank's query heads, and the KV heads that they read."""
    per_kv = heads // kv_heads
    if ranks > heads:
        raise StartupError(f"--tp-size {ranks} is more than the model's {heads} heads; lower it.")
    if ranks <= kv_heads:
        kv = _part(range(kv_heads), rank, ranks)
        return range(kv.start * per_kv, kv.stop * per_kv), kv
    # Several ranks each keep a copy of one KV head, and divide its query heads.
    sharers = [_part(range(ranks), head, kv_heads) for head in range(kv_heads)]
    head, ours = next((head, each) for head, each in enumerate(sharers) if rank in each)
    queries = range(head * per_kv, (head + 1) * per_kv)
    return _part(queries, ours.index(rank), len(ours)), range(head, head + 1)


def feature_share(features: int, rank: int, ranks: int) -> range:
    """In whole units if it can be, as a quantized weight is padded to those."""
    sizes = (math.gcd(features, size) for size in (UNIT, _ALIGNMENT) if features >= ranks * size)
    unit = next(sizes, 1)
    units = _part(range(features // unit), rank, ranks)
    return range(units.start * unit, units.stop * unit)


class ExpertShare(NamedTuple):
    """An EP group of ranks holds these experts, and its members divide their features."""

    experts: range
    member: int
    members: int


def expert_share(experts: int, rank: int, ranks: int, ep_groups: int) -> ExpertShare:
    if ep_groups > experts:
        raise StartupError(
            f"--ep-size {ep_groups} is more than the model's {experts} experts; lower it."
        )
    ep_group, member = divmod(rank, ranks // ep_groups)
    return ExpertShare(_part(range(experts), ep_group, ep_groups), member, ranks // ep_groups)


def vocabulary_share(tokens: int, rank: int, ranks: int) -> range:
    """Equal for all ranks, as gathering logits requires, so it may run past the last token."""
    if ranks == 1:
        return range(tokens)
    width = math.ceil(tokens / (ranks * _ALIGNMENT)) * _ALIGNMENT
    return range(rank * width, (rank + 1) * width)


def _part(whole: range, index: int, parts: int) -> range:
    return whole[len(whole) * index // parts : len(whole) * (index + 1) // parts]
