"""One rank of `test_experts.py`. Returns what it saw."""

import torch

from tests.harness.reference import BRIEF, load, scheduled_logits, sequences
from trunkline.workers.parallel.exchange import AllToAll, Routed


def exchange_tokens(group):
    """Four experts and a shared one, in two EP groups. A token holds its sender's rank."""
    exchange = AllToAll(group, 2, 4, 1, torch.device("cpu"))
    x = torch.full((2, 3), group.rank + 1, dtype=torch.bfloat16)
    x[1] = torch.nan  # a graph's padding, routed anywhere
    ids = torch.tensor([[0, 3, 4], [-7, 5, 2**30]], dtype=torch.int32)
    arrived = exchange.dispatch(Routed(x, ids, torch.tensor([[0.25, 0.5, 1]]).repeat(2, 1)))
    assert all(field.is_contiguous() for field in arrived)
    return tuple(arrived), exchange.combine(arrived.x * (group.rank + 1))


def main(group, folder, *ep_sizes):
    seen = {"exchange": exchange_tokens(group)}
    for checkpoint in sorted(folder.glob("models/*")):
        for ep_size in ep_sizes:
            sizes = dict(tp_size=group.size, ep_size=ep_size)
            model = load(checkpoint, group, enable_return_routed_experts=True, **sizes)
            model.routes.reserve(256, torch.device("cpu"))
            tokens = sequences(model.vocab_size, BRIEF)
            seen[checkpoint.name, ep_size] = scheduled_logits(model, tokens)
            seen[checkpoint.name, ep_size, "routes"] = model.routes.ids
    return seen
