"""Tells gateways which experts each token of a request was routed to.

A position's *routes* are its [layers, top_k] expert ids. A request may take a position from the
prefix cache only if its routes are not wanted, have been sent, or are remembered here under the
page's hash. It computes all others, so no hit, from whichever tier or worker, leaves a gap.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trunkline.protocol.wire import Routes
from trunkline.shared.pages import PAGE_SIZE, PrefixHash, page_digests
from trunkline.workers.device.transfer import Download, upload
from trunkline.workers.features.interface import Feature
from trunkline.workers.layers.routes import RouteLog
from trunkline.workers.scheduler.plan import Ints, Plan
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler, Step


@dataclass(slots=True)
class _Progress:
    end: int  # the position whose routes come next
    prefix: PrefixHash  # of the pages in `digests`
    digests: list[bytes] = field(default_factory=list)
    recalled: list[bytes] = field(default_factory=list)  # pages, from that of `end` on
    unsent: bytes = b""  # the routes just before `end`
    partial: bytes = b""  # likewise, but those of `end`'s page
    stale: bool = False  # it began before a flush, perhaps under other weights

    def hash(self, request: Request, tokens: Ints) -> None:
        self.digests += page_digests(self.prefix, request.salt.pages(tokens, len(self.digests)))


class _Span(NamedTuple):
    request: Request
    row: int
    epoch: int
    start: int
    length: int


class PendingRoutes(NamedTuple):
    spans: list[_Span]
    ids: Download  # [the spans' tokens, layers, top_k]


class RoutedExperts(Feature):
    def __init__(self, log: RouteLog, capacity: int) -> None:
        """It remembers the routes of `capacity` pages, in host memory."""
        self.shape = log.layers, log.top_k
        self._log = log
        self._capacity = capacity
        self._width = log.layers * log.top_k * log.ids.element_size()  # bytes, of a position
        self._pages: OrderedDict[bytes, bytes] = OrderedDict()  # least recently used first
        self._wanted: dict[Request, _Progress] = {}

    def start(self, scheduler: Scheduler) -> None:
        self._rows = scheduler.rows

    def holds(self, request: Request) -> bool:
        if (first := request.job.routes_from) is not None:
            self._wanted[request] = _Progress(first, request.salt.start())
            self._recall(request)
        return False

    def restoring(self, request: Request) -> bool:
        if request in self._wanted:
            self._recall(request)
        return False

    def prepare(self, step: Step) -> None:
        for request in step.admitted:
            if progress := self._wanted.get(request):
                hit = step.plan.starts[step.plan.rows == request.row].item()
                skipped, count = progress.end % PAGE_SIZE, max(hit - progress.end, 0)
                routes = b"".join(progress.recalled)[skipped * self._width :]
                progress.recalled = []
                self._advance(request, progress, routes[: count * self._width])

    def download(self, plan: Plan) -> PendingRoutes | None:
        """Call after the plan's forward pass."""
        if not self._wanted:
            return None
        spans, tokens, offset = [], list[int](), 0
        for row, start, count in np.array((plan.rows, plan.starts, plan.counts)).T.tolist():
            request = self._rows.requests.get(row)  # it may have ended in the step before
            if request in self._wanted:
                spans.append(_Span(request, row, self._rows.epoch.item(row), start, count))
                tokens += range(offset, offset + count)
            offset += count
        if not spans:
            return None
        index = upload(np.array(tokens, np.int32), self._log.ids.device)
        return PendingRoutes(spans, Download(self._log.ids.index_select(0, index)))

    def take(self, pending: PendingRoutes) -> Iterator[tuple[Request, Routes]]:
        """Call once the step's tokens are confirmed, which tells the drafts that stand."""
        (ids,) = pending.ids.wait()
        for request, row, epoch, start, count in pending.spans:
            own, ids = ids[:count], ids[count:]
            if self._rows.epoch[row] != epoch:
                continue
            progress, last = self._wanted[request], self._rows.confirmed.item(row) - 1
            self._advance(request, progress, own[progress.end - start : last - start].tobytes())
            if progress.unsent:
                yield request, Routes(progress.end, progress.unsent)
                progress.unsent = b""

    def next_position(self, request: Request) -> int | None:
        """The `routes_from` of a job that carries it on."""
        if (progress := self._wanted.get(request)) is None:
            return request.job.routes_from
        return progress.end - len(progress.unsent) // self._width

    def drop(self, request: Request) -> None:
        self._wanted.pop(request, None)

    def flush(self) -> None:
        self._pages.clear()
        for request, progress in self._wanted.items():
            progress.recalled, progress.stale = [], True
            request.most_reused = progress.end

    def _recall(self, request: Request) -> None:
        progress = self._wanted[request]
        progress.hash(request, request.tokens)
        first = progress.end // PAGE_SIZE
        for digest in progress.digests[first + len(progress.recalled) :]:
            if digest not in self._pages:
                break
            self._pages.move_to_end(digest)
            progress.recalled.append(self._pages[digest])
        request.most_reused = max(progress.end, (first + len(progress.recalled)) * PAGE_SIZE)

    def _advance(self, request: Request, progress: _Progress, routes: bytes) -> None:
        """Add the routes from `progress.end` on, and remember the pages that they complete."""
        progress.end += len(routes) // self._width
        progress.unsent += routes
        known, size = progress.partial + routes, PAGE_SIZE * self._width
        stop = max(len(known) - progress.end % PAGE_SIZE * self._width, 0)
        progress.partial = known[stop:]
        if progress.stale or stop < size:
            return
        progress.hash(request, self._rows.tokens[request.row, : progress.end])
        digests = reversed(progress.digests[: progress.end // PAGE_SIZE])
        for end, digest in zip(range(stop, size - 1, -size), digests, strict=False):
            self._pages[digest] = known[end - size : end]
        while len(self._pages) > self._capacity:
            self._pages.popitem(last=False)
