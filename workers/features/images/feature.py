"""Keeps a request from its row until it has, for each image that no page covers, pixels or outputs.

It queues at once, and others pass it while its pixels are on their way. They are asked for as it
arrives, as far as memory allows, and again at its turn if the cache has lost pages since. It also
lets others pass while the running prompts' images leave no room for its own outputs.
"""

from collections.abc import Sequence

import numpy as np

from trunkline.protocol.wire import Load, Pixels
from trunkline.workers.features.images.cache import EncoderCache, TileKey
from trunkline.workers.features.images.encoder import Encoder, Order
from trunkline.workers.features.images.limits import ImageLimits
from trunkline.workers.features.images.pixels import PixelStore
from trunkline.workers.features.images.placement import Placed, place_images
from trunkline.workers.features.images.step import OrderBuilder
from trunkline.workers.features.interface import Feature, Released
from trunkline.workers.models.vision.interface import Tower
from trunkline.workers.parallel.rpc import RankRPC
from trunkline.workers.runner.images import ImageFeed
from trunkline.workers.scheduler.plan import Ints, Plan
from trunkline.workers.scheduler.prefix import Elsewhere
from trunkline.workers.scheduler.request import NO_ROW, Request
from trunkline.workers.scheduler.scheduler import Scheduler, Step


class Images(Feature):
    """It must follow the features that hold requests or bring them pages."""

    def __init__(
        self, tower: Tower, encoder: Encoder, feed: ImageFeed, limits: ImageLimits, rpc: RankRPC
    ) -> None:
        self.pixels = PixelStore(limits.pixel_bytes)
        self.cache = EncoderCache(limits.cached_outputs)
        self._tower = tower
        self._feed = feed
        self._tile_patches = limits.tile_patches
        self._run = rpc.on_every_rank(Order, encoder.run)
        self._shift = rpc.on_every_rank(Ints, encoder.shift)
        self._forget = rpc.on_every_rank(list[TileKey], encoder.forget)
        self._placed: dict[Request, list[Placed]] = {}
        self._refused: list[Released] = []
        # Those that have yet to claim memory, each with where its pages may still come from.
        self._unclaimed: dict[Request, Elsewhere | None] = {}
        self._prefilling: dict[Request, None] = {}  # with images ahead, and a row or their turn
        self._crowded: set[Request] = set()  # they wait for room in the cache of outputs
        self._retry = False  # since the waiting were tried, a request came, left or freed pixels
        self._encoded = self._found = 0

    @property
    def needs_positions(self) -> bool:
        return bool(self._placed)

    def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def holds(self, request: Request) -> bool:
        job, lower = request.job, self._scheduler.pool.lower
        if not job.images:
            return False
        sizes = self._tile_patches, self._scheduler.limits.step_tokens
        try:
            self._placed[request] = place_images(job, self._tower, *sizes)
        except ValueError as error:
            self._refused.append((request, str(error)))
            return True
        if self._tower.two_way != "none":
            request.blocks = tuple((image.start, image.end) for image in job.images)
        request.ready = False
        offloaded = lower.has if lower else None
        self._unclaimed[request] = (lambda _: True) if job.pages_from else offloaded
        self._retry = True
        return False

    def poll(self) -> Sequence[Released]:
        if self._retry:
            self._retry = False
            self._try_waiting()
        refused, self._refused = self._refused, []
        return refused

    def supply(self, request: Request, pixels: Pixels) -> bool:
        """Whether they are of the image's size."""
        for placed in self._placed.get(request, ()):
            if placed.image.digest == pixels.digest:
                if len(pixels.rgb) != placed.nbytes:
                    return False
                for waiting in self.pixels.fill(placed, pixels.rgb):
                    self._review(waiting)
        return True

    def restoring(self, request: Request) -> bool:
        if request not in self._placed:
            return False
        if not self._claim(request, None):
            self._unclaimed[request] = None
        elif self._would_crowd(request):
            self._crowded.add(request)
        self._review(request)
        if request.ready:
            self._prefilling[request] = None
        return not request.ready

    def prepare(self, step: Step) -> None:
        if not (self._prefilling or (self._feed.shifts is not None and step.admitted)):
            return
        plan, computed, running = step.plan, self._scheduler.rows.computed, self._running()
        first = len(plan.rows) - len(step.admitted)
        self._move_text(step.admitted, plan.starts[first:])
        if running:
            self._encode(running, plan)
            self._move_text(running, computed[[request.row for request in running]])
        self._prefilling = {}
        for request in running:
            ahead = self._ahead(request, computed.item(request.row))
            self._release(request, but=ahead)
            if ahead:
                self._prefilling[request] = None

    def drop(self, request: Request) -> None:
        if self._placed.pop(request, None):
            self._unclaimed.pop(request, None)
            self._prefilling.pop(request, None)
            self._crowded.discard(request)
            self._release(request, but={})
            self._retry = True

    def flush(self) -> None:
        self._forget(self.cache.evict(everything=True))

    def report(self, load: Load) -> None:
        load.encoded_images, load.encoder_cache_hits = self._encoded, self._found

    def _try_waiting(self) -> None:
        while self._crowded:
            self._review(self._crowded.pop())
        for queue in self._scheduler.waiting.unready():
            for request in filter(self._unclaimed.__contains__, queue):
                if not self._claim(request, self._unclaimed[request]):
                    break
                del self._unclaimed[request]
                self._review(request)

    def _running(self) -> list[Request]:
        return [request for request in self._prefilling if request.row != NO_ROW]

    def _would_crowd(self, request: Request) -> bool:
        """Whether its tile and those that others are within would evict one another each step."""
        own = self.pixels.largest(request)
        others = filter(None, map(self.pixels.largest, self._running()))
        sizes = {placed.key: placed.tile_outputs for placed in others}
        if own is None or not sizes or own.key in sizes:
            return False
        return own.tile_outputs + sum(sizes.values()) > self.cache.unpinned

    def _ahead(self, request: Request, position: int) -> dict[bytes, Placed]:
        return {each.key: each for each in self._placed[request] if each.image.end > position}

    def _claim(self, request: Request, elsewhere: Elsewhere | None) -> bool:
        """Whether there is memory for what it needs after its longest hit. If not, it has none."""
        ahead = self._ahead(request, self._scheduler.lookup(request).longest(elsewhere).tokens)
        self._release(request, but=ahead)
        lacking = [
            placed
            for placed in ahead.values()
            if not (self.pixels.claimed(request, placed) or self.cache.pin(request, placed))
        ]
        if not (room := self.pixels.claim(request, lacking)):
            self._release(request, but={})
        return room

    def _release(self, request: Request, but: dict[bytes, Placed]) -> None:
        self._retry |= self.pixels.release(request, but)
        self.cache.release(request, but)

    def _review(self, request: Request) -> None:
        waits = request in self._unclaimed or request in self._crowded
        ready = not waits and self.pixels.complete(request)
        if ready != request.ready:
            self._scheduler.waiting.set_ready(request, ready)

    def _move_text(self, requests: list[Request], positions: Ints) -> None:
        """Under MRoPE, give their rows the shifts of the text at these positions."""
        if not self._feed.mrope:
            return
        shifts = (old := self._feed.all_shifts()).copy()
        for request, position in zip(requests, positions.tolist(), strict=True):
            behind = [each for each in self._placed.get(request, ()) if each.image.end <= position]
            shifts[request.row] = behind[-1].shifts[1] if behind else 0
        if (shifts != old).any():
            self._shift(shifts)

    def _encode(self, requests: list[Request], plan: Plan) -> None:
        text = self._feed.positions(plan)
        builder = OrderBuilder(plan, text, self._tower, self.cache, self.pixels)
        for request in requests:
            for span in np.flatnonzero(plan.rows == request.row).tolist():
                start, count = plan.starts.item(span), plan.counts.item(span)
                for placed in self._placed[request]:
                    if placed.image.start < start + count and placed.image.end > start:
                        builder.add(span, placed)
        if builder.order.parts:
            builder.order.evicted = self.cache.evict()
            self._run(builder.order)
            self._encoded += builder.encoded
            self._found += builder.found
