"""The ranks of one worker: collectives on their devices, and rank 0's messages on the host."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from trunkline.shared.launch import WorkerLaunch
from trunkline.workers.device.traits import HOST, traits_of
from trunkline.workers.parallel.lockstep import Lockstep
from trunkline.workers.parallel.rendezvous import RankLost, Rendezvous

Whole = TypeVar("Whole", bound=np.signedinteger)


@dataclass
class Spread:
    """With data-parallel attention, the experts are divided among the ranks of all groups."""

    ranks: "Group"
    ep_groups: int
    lockstep: Lockstep | None = None  # on a group's first rank
    tokens: int = 0  # the most that any group has in this pass, so that all send as many
    token_bytes: int = 0  # that one token takes in an exchange. 0 until a layer has experts


class Group:
    """Every rank makes the same calls in the same order."""

    def __init__(
        self,
        rank: int,
        size: int,
        device: torch.device,
        peers: Sequence[Connection],
        members: dist.ProcessGroup | None = None,
        timeout: timedelta | None = None,
    ) -> None:
        self.rank = rank
        self.size = size
        self.spread: Spread | None = None
        self._device = device  # where collectives run: gloo takes GPU tensors through the host
        self._peers = peers  # rank 0's followers, or a follower's rank 0
        self._members = members  # None: all of the worker's ranks
        self._timeout = timeout  # of a collective

    @classmethod
    def single(cls) -> "Group":
        return cls(0, 1, HOST, ())

    @classmethod
    def join(cls, launch: WorkerLaunch) -> "Group":
        """Wait for the worker's other ranks."""
        if launch.settings.model.ranks == 1:
            return cls.single()
        place = Rendezvous(launch)
        peers = [place.connect("rpc")] if place.rank else place.accept("rpc", place.size - 1)
        return cls(place.rank, place.size, place.device, peers, timeout=place.timeout)

    @property
    def graphable(self) -> bool:
        own = self.size == 1 or traits_of(self._device).asynchronous
        return own and (self.spread is None or self.spread.ranks.graphable)

    def with_own_experts(self) -> "Group":
        """The same ranks, for a network that shares nothing with other attention groups."""
        alone = copy(self)
        alone.spread = None
        return alone

    def split(self, parts: Sequence[Sequence[int]], peers: Sequence[Connection] = ()) -> "Group":
        """Of a whole worker: the part that this rank is in, or else itself alone.

        Each part ascends. It has collectives of its own, and messages only with `peers`.
        """
        own = Group.single()
        for part in (each for each in parts if len(each) > 1):
            members = dist.new_group([*part], self._timeout)
            if self.rank in part:
                own = Group(part.index(self.rank), len(part), self._device, peers, members)
        return own

    def on_host(self) -> "Group":
        """A whole worker again, with collectives that wait for nothing on a GPU."""
        if self._device == HOST:
            return self
        members = dist.new_group(timeout=self._timeout, backend="gloo")
        return Group(self.rank, self.size, HOST, self._peers, members, self._timeout)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over ranks. `tensor` may be overwritten."""
        if self.size == 1:
            return tensor
        total = tensor.to(self._device)
        dist.all_reduce(total, group=self._members)
        return total.to(tensor.device)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """[rows, columns] -> [rows, size * columns], in rank order."""
        if self.size == 1:
            return tensor
        mine = tensor.to(self._device)
        parts = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(parts, mine, self._members)
        return torch.cat(parts, dim=-1).to(tensor.device)

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """[size, ...]: entry r goes to rank r, and entry r of the result came from rank r."""
        if self.size == 1:
            return tensor
        sent = tensor.to(self._device)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._members)
        return received.to(tensor.device)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with rank 0's."""
        if self.size == 1:
            return
        shared = tensor.to(self._device).contiguous()
        dist.broadcast(shared, group=self._members, group_src=0)
        if self.rank and shared is not tensor:
            tensor.copy_(shared)

    def give(self, tensor: Tensor) -> dist.Work:
        """Of a pair: start a copy on its way to the other rank. Keep the result until it ends."""
        sent = tensor.to(self._device, copy=True)
        work = dist.isend(sent, group=self._members, group_dst=1 - self.rank)
        assert work is not None
        return work

    def take(self, tensor: Tensor) -> None:
        """Of a pair: overwrite the contiguous `tensor` with what the other rank gave next."""
        same = tensor.device == self._device
        arrived = tensor if same else torch.empty_like(tensor, device=self._device)
        dist.recv(arrived, group=self._members, group_src=1 - self.rank)
        if not same:
            tensor.copy_(arrived)

    def minimum(self, value: int) -> int:
        return int(self.minima(np.array([value]))[0])

    def minima(self, values: NDArray[Whole]) -> NDArray[Whole]:
        if self.size == 1:
            return values
        least = torch.tensor(values, device=self._device)
        dist.all_reduce(least, dist.ReduceOp.MIN, self._members)
        return least.cpu().numpy()

    def texts(self, own: str) -> list[str]:
        """Every rank's, in order."""
        data = own.encode(errors="replace")
        table = np.full((self.size, -self.minimum(-len(data)) + 1), 255, np.int32)  # not in UTF-8
        table[self.rank, : len(data)] = [*data]
        return [bytes(row.tolist()).rstrip(b"\xff").decode() for row in self.minima(table)]

    def send(self, data: bytes) -> None:
        """From rank 0 to every follower."""
        try:
            for peer in self._peers:
                peer.send_bytes(data)
        except OSError as error:
            raise RankLost("A rank of this worker has gone.") from error

    def receive(self) -> bytes:
        """Rank 0's next message. Unlike a collective, it can wait for ever at no cost."""
        try:
            return self._peers[0].recv_bytes()
        except (EOFError, OSError) as error:
            raise RankLost("Rank 0 of this worker has gone.") from error
