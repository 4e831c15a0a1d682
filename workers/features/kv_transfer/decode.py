"""A decode worker's part in a KV transfer: it fetches the pages that a resumed request lacks.

That happens as the request arrives, if the pages would last until its turn. Otherwise it queues,
and they are fetched when it is first. Whatever does not come, the scheduler computes as usual.
"""

import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from trunkline.protocol.wire import Load
from trunkline.workers.features.interface import Feature, Released
from trunkline.workers.features.kv_transfer.receiver import Failure
from trunkline.workers.features.kv_transfer.thread import Task, TransferTasks
from trunkline.workers.scheduler.groups import pages_for
from trunkline.workers.scheduler.kv_import import KVImport
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler, Step

MOST_TRANSFERS = 32  # more would only share the same bandwidth, and run out of time together


@dataclass(slots=True)
class _Transfer:
    kv_import: KVImport
    first: bytes  # the name of its first page
    requests: list[Request]  # its own, then any that lack the same first page


class KVFetcher(Feature):
    address = ""

    def __init__(self, tasks: TransferTasks, timeout: float, cleanup: ExitStack) -> None:
        self._tasks = tasks
        self._timeout = timeout
        self._cleanup = cleanup
        self._transfers: dict[bytes, _Transfer] = {}  # by lease
        self._hopeful: set[Request] = set()  # not yet admitted, and their sender has not failed
        self._fetching: set[Request] = set()
        self._held: set[Request] = set()  # those that wait for that before they queue
        self._first: Request | None = None  # of the queue, if it lacks pages
        # Senders that let a deadline pass, and until when no other request waits for them.
        self._shunned: dict[str, float] = {}
        self._queued_pages = 0
        self._transferred = self._failed_handshakes = self._failed_transfers = 0

    @property
    def busy(self) -> bool:
        return bool(self._transfers)

    def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def holds(self, request: Request) -> bool:
        if not request.job.pages_from or not request.reuses_cache:
            return False
        self._hopeful.add(request)
        if len(self._transfers) < MOST_TRANSFERS and self._fetch(request, self._queued_pages):
            self._held.add(request)
        return request in self._held

    def restoring(self, request: Request) -> bool:
        if request not in self._hopeful:
            return False
        if request in self._fetching:
            return True
        lookup = self._scheduler.lookup(request)
        if lookup.longest().end < lookup.pages:
            self._first = request  # not now: the step being planned may copy a page that we evict
        return self._first is request

    def poll(self) -> Sequence[Released]:
        for lease in list(self._transfers):
            if (outcome := self._tasks.poll(lease)) is not None:
                self._end(self._transfers.pop(lease), outcome.item())
        released = self._held - self._fetching
        self._held -= released
        first, self._first = self._first, None
        if first in self._hopeful and not released:  # they may go first, and need their pages
            self._fetch(first, 0)
        return [(request, None) for request in released]

    def prepare(self, step: Step) -> None:
        self._hopeful.difference_update(step.admitted)

    def drop(self, request: Request) -> None:
        """A transfer runs on, since its pages may be being written."""
        for requests in (self._hopeful, self._fetching, self._held):
            requests.discard(request)

    def report(self, load: Load) -> None:
        self._queued_pages = pages_for(load.waiting_tokens)
        load.transferred_pages = self._transferred
        load.failed_handshakes = self._failed_handshakes
        load.failed_transfers = self._failed_transfers

    def close(self) -> None:
        self._cleanup.close()

    def _fetch(self, request: Request, ahead: int) -> bool:
        """Begin or join a transfer, if it needs one and the pool can also spare `ahead` pages."""
        scheduler, lookup = self._scheduler, self._scheduler.lookup(request)
        hit = lookup.longest(lambda _: True)
        if (
            not hit.missing
            or scheduler.spare_pages(request, hit) < ahead
            or self._gives_up(request)
        ):
            return False
        self._fetching.add(request)
        names = [page.name for page in hit.missing]
        for transfer in self._transfers.values():
            if transfer.first == names[0]:
                transfer.requests.append(request)
                return True
        lease, kv_import = secrets.token_bytes(16), KVImport(scheduler, lookup, hit)
        self._transfers[lease] = _Transfer(kv_import, names[0], [request])
        senders = request.job.pages_from.splitlines()
        self._tasks.start(lease, Task(lease, kv_import.pages, names, senders))
        return True

    def _gives_up(self, request: Request) -> bool:
        if self._shunned.get(request.job.pages_from, 0) > time.monotonic():
            self._failed_handshakes += 1
            self._hopeful.remove(request)
        return request not in self._hopeful

    def _end(self, transfer: _Transfer, outcome: int) -> None:
        came = max(outcome, 0)
        transfer.kv_import.finish(came)
        self._transferred += came
        own, *others = transfer.requests
        self._fetching.difference_update(transfer.requests)
        if came < len(transfer.kv_import.pages):
            self._count_failure(sender := own.job.pages_from, outcome)
            self._hopeful -= {each for each in transfer.requests if each.job.pages_from == sender}
        for request in others:
            if request in self._hopeful:
                self._fetch(request, self._queued_pages)  # what it does not share

    def _count_failure(self, sender: str, outcome: int) -> None:
        if outcome in (Failure.HANDSHAKE, Failure.HANDSHAKE_LATE):
            self._failed_handshakes += 1
        else:
            self._failed_transfers += 1
        if outcome in (Failure.HANDSHAKE_LATE, Failure.TRANSFER_LATE):
            now = time.monotonic()
            self._shunned = {other: end for other, end in self._shunned.items() if end > now}
            self._shunned[sender] = now + self._timeout
