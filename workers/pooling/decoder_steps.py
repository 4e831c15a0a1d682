"""A decoder's steps: each text is a request to the scheduler, which ends with its last token."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
from torch import Tensor

from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import Load
from trunkline.workers.pooling.engine import Piece, TextGroup
from trunkline.workers.pooling.pooler import Pooler, Spans
from trunkline.workers.runner.interface import Runner
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.plan import PageChanges
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler
from trunkline.workers.scheduler.waiting import WaitingQueue

_ONE_TOKEN = Sampling(max_tokens=1, seed=0)  # which is planned, and never sampled
_UNLIMITED = 2**62


class _Text(NamedTuple):
    group: TextGroup
    first: int  # its first row among the group's vectors


class DecoderSteps:
    def __init__(
        self,
        runner: Runner,
        pooler: Pooler,
        limits: Limits,
        change_pages: Callable[[PageChanges], None],
    ) -> None:
        self._runner = runner
        self._pooler = pooler
        self._change_pages = change_pages
        # The queue's limits count groups, so that one is taken or refused whole.
        self._accepted = WaitingQueue(limits.queued_requests, limits.queued_tokens)
        self.scheduler = Scheduler(
            replace(limits, queued_requests=_UNLIMITED, queued_tokens=_UNLIMITED)
        )
        self._keys = itertools.count()
        self._texts: dict[Request, _Text] = {}  # those that the scheduler has
        self._requests: dict[TextGroup, list[Request]] = {}
        self._computed_tokens = 0

    def add(self, group: TextGroup) -> bool:
        whole, pooler = group.request, self._pooler
        if not self._accepted.has_room(whole, free_rows=1):
            return False
        self._accepted.add(whole)
        requests = self._requests[group] = []
        end = 0
        for index, length in enumerate(group.lengths):
            start, end = end, end + length
            job = msgspec.structs.replace(whole.job, prompt_length=length, sampling=_ONE_TOKEN)
            tokens, reuses = whole.tokens[start:end], not pooler.reads_prefix
            request = Request(next(self._keys), whole.gateway, whole.number, job, tokens, reuses)
            self.scheduler.add(request)
            self._texts[request] = _Text(group, start if pooler.per_token else index)
            requests.append(request)
        return True

    def remove(self, group: TextGroup) -> None:
        self._accepted.remove(group.request)
        for request in self._requests.pop(group):
            if self._texts.pop(request, None):
                self.scheduler.remove(request)

    def launch(self) -> tuple[Tensor, list[Piece]] | None:
        if (step := self.scheduler.schedule()) is None:
            return None
        plan = step.plan
        if step.changes:
            self._change_pages(step.changes)
        self._runner.forward(plan)
        if step.snapshots:
            self._change_pages(step.snapshots)
        self._computed_tokens += len(plan.tokens)

        pieces, lengths, skipped = [], [], []
        for row, start, count in zip(
            plan.rows.tolist(), plan.starts.tolist(), plan.counts.tolist(), strict=True
        ):
            request = self.scheduler.rows.requests[row]
            group, first = self._texts[request]
            ends = int(start + count == len(request.tokens))
            first, rows = (first + start, count) if self._pooler.per_token else (first, ends)
            pieces.append(Piece(group, first, rows, ends))
            lengths.append(len(request.tokens))
            skipped.append(group.texts.skipped)
            if ends:  # later steps run behind this one, so they may have its row and pages
                group.cached_tokens += request.cached_tokens or 0
                del self._texts[request]
                self.scheduler.remove(request)
        columns = np.array([lengths, skipped], np.int32)
        spans = Spans(plan.starts, plan.counts, columns[0], columns[1], plan.rows)
        return self._pooler(self._runner.hidden, spans), pieces

    def load(self) -> Load:
        scheduler, pool = self.scheduler, self.scheduler.pool
        groups = len(scheduler.limits.groups)
        return Load(
            running=len(scheduler.rows.requests),
            waiting=scheduler.waiting.requests,
            waiting_tokens=scheduler.waiting.tokens,
            used_pages=(pool.capacity - pool.available) // groups,
            cached_pages=pool.idle // groups,
            preemptions=scheduler.preemptions,
            computed_tokens=self._computed_tokens,
        )

    def flush_cache(self) -> None:
        self.scheduler.pool.evict(self.scheduler.pool.idle)

    def audit(self) -> None:
        self.scheduler.pool.audit()
