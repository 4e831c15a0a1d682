"""The pixels of files that a gateway has seen, since a conversation resends them every turn."""

import threading
from collections import Counter, OrderedDict
from typing import NamedTuple

from trunkline.gateway.images.decode import Header

_ENTRY_OVERHEAD = 1024  # bytes


class Decoded(NamedTuple):
    header: Header
    digest: bytes  # as in `protocol.images.Image`
    rgb: bytes


class ImageCache:
    """Tenants share no entry, as timing reveals a hit. The one that holds most gives way."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._entries: dict[str, OrderedDict[bytes, Decoded]] = {}
        self._held: Counter[str] = Counter()

    def get(self, tenant: str, key: bytes) -> Decoded | None:
        with self._lock:
            if key not in (entries := self._entries.get(tenant, OrderedDict())):
                return None
            entries.move_to_end(key)
            return entries[key]

    def put(self, tenant: str, key: bytes, decoded: Decoded) -> None:
        with self._lock:
            entries = self._entries.setdefault(tenant, OrderedDict())
            if key in entries or _cost(decoded) > self._capacity:
                return
            entries[key] = decoded
            self._held[tenant] += _cost(decoded)
            while self._held.total() > self._capacity:
                [(largest, _)] = self._held.most_common(1)
                self._held[largest] -= _cost(self._entries[largest].popitem(last=False)[1])


def _cost(decoded: Decoded) -> int:
    return len(decoded.rgb) + _ENTRY_OVERHEAD
