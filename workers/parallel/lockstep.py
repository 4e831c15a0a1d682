"""Keeps attention groups in step, since each needs the others' experts for every pass.

In a *round*, each group's first rank tells all the others which pass it wants, if any, and hears
the same from them. Any group may begin one, and all come to the same result. Between rounds an idle
group sleeps on its sockets.
"""

from collections.abc import Callable, Sequence
from copy import copy
from multiprocessing.connection import Connection, wait
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from trunkline.workers.parallel.rendezvous import RankLost

T = TypeVar("T")


class Pass(Struct, frozen=True, array_like=True):
    """Of a network, over so many tokens. Without any, no pass is wanted."""

    network: int = 0  # the served model, or 1 for its prediction layer
    tokens: int = 0
    eager: bool = False  # NCCL needs all ranks in the same graph, or none in any


class Standing(Struct, array_like=True):
    """What the others must know of a group."""

    weights: str | None = ""  # the last update that it took; None if it is behind
    lends: bool = True  # its experts may be used
    halted: bool = False  # it has no request running, and admits none
    draining: bool = False
    drained: bool = False


class _Said(NamedTuple):
    wanted: Pass
    standing: Standing


class Lockstep:
    """Only the step loop calls it. A round waits for one turn of the other groups' loops."""

    def __init__(self, index: int, peers: Sequence[Connection]) -> None:
        """`peers` are the other groups' first ranks, in order."""
        self.index = index
        self.peers = peers
        self.own = Standing()  # the next round tells of any change
        self.standings = [Standing() for _ in range(len(peers) + 1)]  # as of the last round
        self.run_empty: list[Callable[[Pass], None]] = []  # for each network
        self._stepped = False  # since the last `turn`

    @property
    def has_news(self) -> bool:
        return self.own != self.standings[self.index]

    def agree(self, wanted: Pass) -> Pass:
        """The pass that all groups now run. Drafts go first, so that the model's passes meet."""
        self._stepped = True
        while (agreed := self._round(wanted)).network != wanted.network:
            self.run_empty[agreed.network](agreed)
        return agreed

    def turn(self, timeout: float = 0) -> None:
        """After each turn of the loop. One without a pass of its own joins the others'."""
        stepped, self._stepped = self._stepped, False
        if not stepped and (self.has_news or wait(self.peers, timeout)):
            self.join()

    def join(self) -> None:
        """One round, and any pass that comes of it."""
        if (agreed := self._round(Pass())).tokens:
            self.run_empty[agreed.network](agreed)

    def gather(self, own: T, kind: type[T]) -> list[T]:
        """Every group's value, in order. Outside a round, all must call it at the same point."""
        data = msgspec.msgpack.encode(own)
        try:
            for peer in self.peers:
                peer.send_bytes(data)
            values = [msgspec.msgpack.decode(peer.recv_bytes(), type=kind) for peer in self.peers]
        except (EOFError, OSError) as error:
            raise RankLost("An attention group of this worker has gone.") from error
        values.insert(self.index, own)
        return values

    def _round(self, wanted: Pass) -> Pass:
        said = self.gather(_Said(wanted, copy(self.own)), _Said)
        self.standings = [standing for _, standing in said]
        network = max(each.network for each, _ in said)
        alike = [each for each, _ in said if each.network == network]
        return Pass(network, max(each.tokens for each in alike), any(each.eager for each in alike))
