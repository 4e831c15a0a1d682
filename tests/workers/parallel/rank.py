"""One rank of `test_group.py`. Returns what it saw."""

import psutil
import torch

from tests.harness.reference import BRIEF, load, scheduled_logits, sequences
from trunkline.workers.parallel.rendezvous import RankLost

MESSAGES = [b"first", b"", bytes(range(256)) * 8192]


def main(group, folder):
    rank = group.rank
    mine = torch.tensor([[1, 2], [3, 4]]) * 10**rank
    tokens = mine.int()
    group.broadcast(tokens)
    seen = {
        "sum": group.all_reduce(mine.bfloat16()).tolist(),
        "gathered": group.all_gather(mine.bfloat16()).tolist(),
        "broadcast": tokens.tolist(),
        "minimum": group.minimum(2**40 - rank),
        "graphable": group.graphable,
        "addresses": [socket.laddr.ip for socket in psutil.Process().net_connections()],
    }
    for checkpoint in sorted(folder.glob("models/*")):
        model = load(checkpoint, group)
        seen[checkpoint.name] = scheduled_logits(model, sequences(model.vocab_size, BRIEF))

    if rank == 0:
        for message in MESSAGES:
            group.send(message)
    else:
        seen["messages"] = []
        try:
            while True:
                seen["messages"].append(group.receive())
        except RankLost as error:
            seen["end"] = str(error)
    return seen
