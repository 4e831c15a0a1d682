"""What a rank of a decode worker and the same rank of a prefill worker say to each other.

A message is `[call, request]` or `[call, reply]`. A reply has a second frame, for a chunk.
Fields are only ever added, with defaults.
"""

from collections.abc import Iterator
from itertools import repeat
from typing import TypeAlias

import msgspec
from msgspec import Struct

from trunkline.workers.kv_cache.identity import CacheIdentity
from trunkline.workers.scheduler.groups import DIGEST_BYTES, page_name, split_name

VERSION = 1
_ON_THE_WIRE = {"lease": "loan", "chunk_pages": "parcel_pages"}  # as every release spells them


class Terms(CacheIdentity, frozen=True, kw_only=True):
    """What two ranks must agree on before one's bytes mean anything to the other."""

    version: int

    def mismatch(self, decoder: "Terms") -> str | None:
        if None in (self.dtype, decoder.dtype):
            return "one worker is of the first release, whose fingerprints miss changes of weights"
        versions = "KV transfer version", self.version, decoder.version
        found = versions if self.version != decoder.version else self.difference(decoder)
        return found and "the {} is {} on the prefill worker and {} on the decode worker".format(
            *found
        )


class Hello(Struct, tag=True):
    terms: Terms


class Offer(Struct, rename=_ON_THE_WIRE):
    """How to attach to one transport."""

    chunk_pages: int  # the most in one `Read`
    depth: int  # reads that one receiver may have under way
    details: bytes = b""  # the transport's own


class Welcome(Struct, tag=True):
    transports: dict[str, Offer]


class Acquire(Struct, tag="Borrow", rename=_ON_THE_WIRE):
    """Keep these pages in the cache until they are returned, or for a limited time."""

    lease: bytes  # random, and the same on every rank
    digests: bytes
    groups: bytes = b""  # each page's cache group; empty if all are of the first

    @classmethod
    def of(cls, lease: bytes, names: list[bytes]) -> "Acquire":
        digests, groups = zip(*map(split_name, names), strict=True)
        return cls(lease, b"".join(digests), bytes(groups) if any(groups) else b"")

    def names(self) -> Iterator[bytes]:
        starts = range(0, len(self.digests), DIGEST_BYTES)
        for start, group in zip(starts, self.groups or repeat(0), strict=False):
            yield page_name(self.digests[start : start + DIGEST_BYTES], group)


class Acquired(Struct, tag="Lent"):
    pages: int  # the leading ones that it has


class Read(Struct, tag=True, rename=_ON_THE_WIRE):
    lease: bytes
    transport: str
    start: int
    count: int


class Taken(Struct, tag=True, rename=_ON_THE_WIRE):
    """The chunk of that read may be overwritten. It has no reply."""

    lease: bytes
    start: int


class Release(Struct, tag="Return", rename=_ON_THE_WIRE):
    """Only its `Granted` vouches for what was read: the lease and its sender lasted throughout."""

    lease: bytes


class Granted(Struct, tag=True):
    pass


class Denied(Struct, tag=True):
    reason: str


Call: TypeAlias = Hello | Acquire | Read | Taken | Release
Reply: TypeAlias = Welcome | Acquired | Granted | Denied

decode_call = msgspec.msgpack.Decoder(tuple[int, Call]).decode
decode_reply = msgspec.msgpack.Decoder(tuple[int, Reply]).decode
