"""Under tensor parallelism rank 0 alone decides, and the other ranks repeat its calls."""

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np

from trunkline.workers.parallel.group import Group
from trunkline.workers.scheduler.plan import Ints

Order = TypeVar("Order")
Result = TypeVar("Result")

_DISMISS = 255


class RankRPC:
    def __init__(self, group: Group) -> None:
        self.group = group
        self._handlers: list[tuple[msgspec.msgpack.Decoder[Any], Callable[[Any], object]]] = []

    def on_every_rank(
        self, kind: type[Order], handler: Callable[[Order], Result]
    ) -> Callable[[Order], Result]:
        """A function for rank 0 that has each rank run its own `handler`, and returns rank 0's.

        Every rank registers the same handlers in the same order. They run in step, so they may use
        collectives. `kind` is any type that msgspec takes, and may hold int32 arrays.
        """
        if self.group.size == 1:
            return handler
        tag = bytes([len(self._handlers)])
        self._handlers.append((msgspec.msgpack.Decoder(kind, dec_hook=_unpack), handler))

        def call(order: Order) -> Result:
            self.group.send(tag + msgspec.msgpack.encode(order, enc_hook=_pack))
            return handler(order)

        return call

    def follow(self) -> None:
        """On any rank but 0: obey it, until dismissed."""
        while (message := self.group.receive())[0] != _DISMISS:
            decoder, handler = self._handlers[message[0]]
            handler(decoder.decode(message[1:]))

    def dismiss(self) -> None:
        self.group.send(bytes([_DISMISS]))


def _pack(array: Ints) -> tuple[tuple[int, ...], bytes]:
    return array.shape, array.astype(np.int32, casting="equiv", copy=False).tobytes()


def _unpack(_: type, packed: Any) -> Ints:
    shape, contents = packed
    return np.frombuffer(bytearray(contents), np.int32).reshape(shape)
