"""The pixels that a worker has asked for, kept while some request may need them."""

from collections import Counter
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass

from trunkline.workers.features.images.placement import Placed
from trunkline.workers.scheduler.request import Request

# However small they are. Each is a message, and a connection holds only so many.
MOST_IMAGES = 4096


@dataclass(slots=True)
class _Entry:
    placed: Placed
    requests: list[Request]  # the first was asked for it, and its tenant is charged
    rgb: bytes | None = None


class PixelStore:
    """A request claims all that it lacks or nothing, so none holds memory while it waits for more.

    A tenant may hold as much as it leaves free. One that holds nothing may take any amount while
    some is free. No tenant counts for more than half, so that none can keep the others out, and the
    bound is `capacity` plus two requests.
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

    def largest(self, request: Request) -> Placed | None:
        """Of those that it has claimed, the image whose tiles have most outputs."""
        images = (self._entries[key].placed for key in self._claims.get(request, ()))
        return max(images, key=lambda each: each.tile_outputs, default=None)

    def complete(self, request: Request) -> bool:
        """Whether all that it has claimed has come."""
        return all(self._entries[key].rgb is not None for key in self._claims.get(request, ()))

    def claim(self, request: Request, images: Collection[Placed]) -> bool:
        """Ask for those that no other request has claimed, if there is room for all."""
        amount = sum(self._cost(each) for each in images if each.key not in self._entries)
        free = self._capacity - sum(min(each, self._capacity / 2) for each in self._held.values())
        held = self._held[request.job.tenant]
        if images and (held + 2 * amount > free if held else free <= 0):
            return False
        for placed in images:
            if placed.key not in self._entries:
                self._entries[placed.key] = _Entry(placed, [])
                self._charge(request, self._cost(placed))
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

    def release(self, request: Request, but: Container[bytes] = ()) -> bool:
        """Whether it had any to give up."""
        claims = self._claims.pop(request, set())
        if kept := {key for key in claims if key in but}:
            self._claims[request] = kept
        for key in claims - kept:
            entry = self._entries[key]
            was_first, cost = entry.requests[0] is request, self._cost(entry.placed)
            entry.requests.remove(request)
            if was_first:
                self._charge(request, -cost)
            if not entry.requests:
                del self._entries[key]
            elif was_first:
                self._charge(entry.requests[0], cost)
                if entry.rgb is None:  # the first's gateway may not answer now
                    self.ask(entry.requests[0], entry.placed.image.digest)
        return len(kept) < len(claims)

    def _cost(self, placed: Placed) -> int:
        return max(placed.nbytes, self._capacity // MOST_IMAGES)

    def _charge(self, request: Request, amount: int) -> None:
        self.total += amount
        self._held[tenant := request.job.tenant] += amount
        if not self._held[tenant]:
            del self._held[tenant]
