"""The identity of a KV page: the SHA-256 of a salt and every token up to the page's end.

A collision would serve one tenant another's cache, hence a cryptographic hash. Hashing the whole
prefix chains a page to its parent, and lets a look-up skip to any page in one call. An image's
digest goes in before its first token (`workers/scheduler/salt.py`).
"""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from typing import TypeAlias

PAGE_SIZE = 16  # tokens
PAGE_BYTES = 4 * PAGE_SIZE  # as packed int32

PrefixHash: TypeAlias = "hashlib._Hash"


def prefix_hash(salt: bytes) -> PrefixHash:
    """Start a hash. Update it with whole pages of packed tokens; its digest names the last."""
    return _salted(salt).copy()


def page_digests(prefix: PrefixHash, pages: Iterable[bytes]) -> list[bytes]:
    """Update `prefix` with each page in turn."""
    digests = []
    for page in pages:
        prefix.update(page)
        digests.append(prefix.digest())
    return digests


@lru_cache
def _salted(salt: bytes) -> PrefixHash:
    return hashlib.sha256(hashlib.sha256(salt).digest())
