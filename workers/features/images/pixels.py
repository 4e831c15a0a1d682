"""The pixels that a worker has asked for, kept while some request may need them."""

from collections import Counter
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass

from trunkline.workers.features.images.placement import Placed
from trunkline.workers.scheduler.request import Request


@dataclass(slots=True)
class _Entry:
    placed: Placed
    tenant: str  # that is charged for it
    requests: list[Request]  # the first was asked for it
    rgb: bytes | None = None


class PixelStore:
    """A request claims all that it lacks or nothing, so none holds memory while it waits for more.

    A tenant may hold as much as it leaves free. One that holds nothing may take any amount while
    some is free, so the bound is `capacity` plus one request.
    """

    def __init__(self, capacity: int) -> None:
        self.ask: Callable[[Request, bytes], None] = lambda request, digest: None
        self.total = 0
        self._capacity = capacity
        self._entries: dict[bytes, _Entry] = {}  # by key
        self._claims: dict[Request, set[bytes]] = {}
        self._held: Counter[str] = Counter()

    def rgb(self, placed: Placed) -> bytes:
        rgb = self._entries[placed.key].rgb
        assert rgb is not None
        return rgb

    def claimed(self, request: Request, placed: Placed) -> bool:
        return placed.key in self._claims.get(request, ())

    def complete(self, request: Request) -> bool:
        """Whether all that it has claimed has come."""
        return all(self._entries[key].rgb is not None for key in self._claims.get(request, ()))

    def claim(self, request: Request, images: Collection[Placed]) -> bool:
        """Ask for those that no other request has claimed, if there is room for all."""
        tenant, free = request.job.tenant, self._capacity - self.total
        amount = sum(each.nbytes for each in images if each.key not in self._entries)
        held = self._held[tenant]
        if amount and (held + 2 * amount > free if held else free <= 0):
            return False
        for placed in images:
            if placed.key not in self._entries:
                self._entries[placed.key] = _Entry(placed, tenant, [])
                self._charge(tenant, placed.nbytes)
                self.ask(request, placed.image.digest)
            self._entries[placed.key].requests.append(request)
            self._claims.setdefault(request, set()).add(placed.key)
        return True

    def fill(self, placed: Placed, rgb: bytes) -> list[Request]:
        """Returns the requests that waited for it."""
        entry = self._entries.get(placed.key)
        if entry is None or entry.rgb is not None:
            return []
        entry.rgb = rgb
        return entry.requests

    def release(self, request: Request, but: Container[bytes] = ()) -> None:
        claims = self._claims.pop(request, set())
        if kept := {key for key in claims if key in but}:
            self._claims[request] = kept
        for key in claims - kept:
            entry = self._entries[key]
            was_asked = entry.requests[0] is request
            entry.requests.remove(request)
            if not entry.requests:
                del self._entries[key]
                self._charge(entry.tenant, -entry.placed.nbytes)
            elif was_asked and entry.rgb is None:  # its gateway may not answer now
                self.ask(entry.requests[0], entry.placed.image.digest)

    def _charge(self, tenant: str, amount: int) -> None:
        self.total += amount
        self._held[tenant] += amount
        if not self._held[tenant]:
            del self._held[tenant]
