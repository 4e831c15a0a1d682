"""How the bytes of pages get from one rank to another.

The sender packs pages into a slot of its source, and sends the receiver a *chunk*: the bytes
themselves, or a note of where to read them. A transport needs no guard against a sender that dies
or reuses a slot meanwhile, because nothing counts until the sender has confirmed the whole lease.
With RDMA, the offer would carry a queue pair and a memory key, and a chunk an offset.
"""

import asyncio
from typing import Protocol

from trunkline.workers.device.streams import Event
from trunkline.workers.features.kv_transfer.messages import Offer
from trunkline.workers.scheduler.plan import Ints


class TransferError(Exception):
    """Pages cannot be had, and will be recomputed."""


class Source(Protocol):
    """A sender's bounded staging memory, which all of its receivers share."""

    slots: int
    offer: Offer

    async def pack(self, pages: Ints, slot: int) -> memoryview:
        """Copy `pages` into the slot, and return the chunk."""


class Sink(Protocol):
    """A receiver's attachment to one source."""

    lanes: int  # connections across a network that its chunks can keep busy

    async def unpack(self, chunk: memoryview, pages: Ints) -> None:
        """Fill `pages`. However it ends, they are not written later. Raises TransferError."""

    def close(self) -> None: ...


class Transport(Protocol):
    name: str

    def source(self) -> Source:
        """Raises TransferError if this machine cannot."""

    def sink(self, offer: Offer) -> Sink:
        """Raises TransferError if that source is out of this transport's reach."""


async def finish(copy: Event) -> None:
    """Wait for it, even if cancelled. A busy GPU takes milliseconds, so others go on meanwhile."""
    try:
        if not copy.done:
            await asyncio.to_thread(copy.wait)
    finally:
        copy.wait()
