"""Expert parallelism: tokens travel to the ranks that hold their experts, and results return.

`Exchange` is the whole transport, so a library such as DeepEP could implement it.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from trunkline.workers.parallel.group import Group
from trunkline.workers.parallel.shares import expert_share


class Routed(NamedTuple):
    x: Tensor  # [tokens, hidden]
    ids: Tensor  # int32 [tokens, choices]
    weights: Tensor  # float32 [tokens, choices]

    def padded(self, tokens: int) -> "Routed":
        """With more tokens, which go to no expert."""
        more = 0, 0, 0, tokens - len(self.x)
        return Routed(pad(self.x, more), pad(self.ids, more, value=-1), pad(self.weights, more))


class Exchange(Protocol):
    """Every rank calls `dispatch` with as many tokens, and then `combine`."""

    def dispatch(self, sent: Routed) -> Routed:
        """The tokens that arrive here. Their ids index this rank's stack, or are -1."""

    def combine(self, results: Tensor) -> Tensor:
        """From a row for each token that arrived, to the sum over ranks for each one sent."""


class AllToAll:
    """Each token has a slot on every rank, so no shape depends on routing and none is dropped."""

    def __init__(
        self, group: Group, ep_groups: int, experts: int, shared: int, device: torch.device
    ) -> None:
        self._group = group
        # [ranks, ids]: an expert's place in each rank's stack. The last column is for other ids.
        places = torch.full((group.size, experts + shared + 1), -1, dtype=torch.int32)
        own = expert_share(experts, group.rank, group.size, ep_groups).experts
        for rank, row in enumerate(places):
            held = expert_share(experts, rank, group.size, ep_groups).experts
            row[held.start : held.stop] = torch.arange(len(held))
            if held == own:  # every EP group runs the shared experts for its own tokens
                row[experts:-1] = len(held) + torch.arange(shared)
        self._places = places.to(device)

    def dispatch(self, sent: Routed) -> Routed:
        ranks, known = self._places.shape
        local = sent._replace(ids=self._places[:, sent.ids.clamp(-1, known - 1)])
        # As bytes, the three travel in one collective.
        fields = [field.contiguous().view(torch.uint8).expand(ranks, -1, -1) for field in local]
        arrived = self._group.all_to_all(torch.cat(fields, dim=2)).flatten(0, 1)
        x, ids, weights = (
            field.contiguous() for field in arrived.split([field.shape[2] for field in fields], 1)
        )
        return Routed(x.view(sent.x.dtype), ids.view(torch.int32), weights.view(torch.float32))

    def combine(self, results: Tensor) -> Tensor:
        return self._group.all_to_all(results.unflatten(0, (self._group.size, -1))).sum(0)
