"""Which heads, features and tokens a rank holds. Shares are as even as the counts allow."""

import math

from shared.child import StartupError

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
    teams = [_part(range(ranks), head, kv_heads) for head in range(kv_heads)]
    head, team = next((head, team) for head, team in enumerate(teams) if rank in team)
    queries = range(head * per_kv, (head + 1) * per_kv)
    return _part(queries, team.index(rank), len(team)), range(head, head + 1)


def feature_share(features: int, rank: int, ranks: int) -> range:
    unit = math.gcd(features, _ALIGNMENT) if features >= ranks * _ALIGNMENT else 1
    units = _part(range(features // unit), rank, ranks)
    return range(units.start * unit, units.stop * unit)


def vocabulary_share(tokens: int, rank: int, ranks: int) -> range:
    """Equal for all ranks, as gathering logits requires, so it may run past the last token."""
    if ranks == 1:
        return range(tokens)
    width = math.ceil(tokens / (ranks * _ALIGNMENT)) * _ALIGNMENT
    return range(rank * width, (rank + 1) * width)


def _part(whole: range, index: int, parts: int) -> range:
    return whole[len(whole) * index // parts : len(whole) * (index + 1) // parts]
