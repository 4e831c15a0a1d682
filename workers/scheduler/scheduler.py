"""Decides what each step computes.

There is one rule and no prefill phase: a request has tokens known and tokens computed, and a step
spends its token budget closing those gaps, oldest request first. That gives decoding, chunked
prefill, mixed batches, prefix hits and resuming.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shared.pages import PAGE_SIZE
from workers.scheduler.pages import PagePool
from workers.scheduler.plan import LAST_SAMPLED, Ints, Plan
from workers.scheduler.request import NO_ROW, Request
from workers.scheduler.rows import Rows, pages_for
from workers.scheduler.waiting import WaitingQueue


@dataclass(frozen=True)
class Limits:
    rows: int
    pages: int
    context_length: int  # at most (pages - 1) * PAGE_SIZE, so any request fits alone
    step_tokens: int
    queued_requests: int
    queued_tokens: int
    prefix_cache: bool = True
    tile_tokens: int = 1  # a large step costs as much as if it were padded to a multiple of this


@dataclass(frozen=True, slots=True)
class Step:
    plan: Plan
    admitted: list[Request]
    sample_epochs: Ints  # [samples] to tell a late result from that of the row's next request


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.pages)
        self.rows = Rows(limits.rows, limits.context_length, self.pool)
        self.waiting = WaitingQueue(limits.queued_requests, limits.queued_tokens)
        self.preemptions = 0
        self._copies: dict[int, int] = {}  # destination page: source page, for the next plan

    def add(self, request: Request) -> bool:
        """Queue `request`, unless the queue is full."""
        has_room = self.waiting.has_room(request, len(self.rows.free))
        if has_room:
            self.waiting.add(request)
        return has_room

    def remove(self, request: Request) -> None:
        """End `request`, waiting or running. Its full pages stay cached."""
        if request.row == NO_ROW:
            self.waiting.remove(request)
        else:
            self._vacate(request.row)

    def schedule(self) -> Step | None:
        """Plan the next step, which must then run. The one before may still be in flight."""
        state = self.rows
        self.pool.settle()
        rows = self._make_room()

        gaps = state.known[rows] - state.computed[rows]
        budget = self.limits.step_tokens - int(gaps.sum())
        if budget < 0:  # only the newest row can be mid-prompt, and there are no more than tokens
            gaps[-1] += budget
        self._publish(rows, np.minimum(state.computed[rows] + gaps, state.confirmed[rows]))

        admitted, counts = [], []
        while budget > 0 and self.waiting.requests and (request := self._admit()):
            start = state.computed.item(request.row)
            count = min(len(request.tokens) - start, budget)
            if not self.waiting.requests:
                count -= self._overhang(self.limits.step_tokens - budget + count, count)
            if self.limits.prefix_cache:
                # At once, so that requests which arrive together compute one prefix once.
                state.publish(request.row, start + count)
            admitted.append(request)
            counts.append(count)
            budget -= count
        if admitted:
            rows = np.concatenate([rows, [request.row for request in admitted]], dtype=np.int32)
            gaps = np.concatenate([gaps, counts], dtype=np.int32)
        if not len(rows):
            return None
        plan = self._plan(rows, gaps)
        return Step(plan, admitted, state.epoch[plan.sample_rows])

    def still_running(self, step: Step) -> NDArray[np.bool_]:
        """Which of the step's samples belong to a request that still has its row."""
        alive: NDArray[np.bool_] = self.rows.epoch[step.plan.sample_rows] == step.sample_epochs
        return alive

    def confirm(self, rows: Ints, tokens: Ints) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Record one drawn token for each row. Says which met a stop token, and which the limit."""
        state = self.rows
        positions = state.confirmed[rows]
        state.tokens[rows, positions] = tokens
        positions += 1
        state.confirmed[rows] = positions
        stops = state.stops[rows, : state.most_stops]
        stopped = np.asarray((stops == tokens[:, None]).any(axis=1))
        return stopped, positions == state.limit[rows]

    def _make_room(self) -> Ints:
        """The rows with work to do, each with a page for its next token. Preempts the newest."""
        state = self.rows
        rows = np.fromiter(state.requests, np.int32, len(state.requests))
        rows = rows[state.known[rows] < state.limit[rows]]
        short = rows[state.known[rows] > state.page_count[rows] * PAGE_SIZE]
        while len(short) > self.pool.available:
            victim, rows = int(rows[-1]), rows[:-1]
            short = short[short != victim]
            # A token in flight is dropped. It is drawn again, the same, after the resume.
            tokens = state.tokens[victim, : state.confirmed[victim]].copy()
            request = self._vacate(victim)
            request.tokens = tokens
            self.waiting.add(request)
            self.preemptions += 1
        if len(short):
            state.grow(short)
        return rows

    def _admit(self) -> Request | None:
        state = self.rows
        if not state.free:
            return None
        request = self.waiting.first()
        # The last token always passes through the model, for its logits.
        reusable = request.tokens[: -1 if self.limits.prefix_cache and request.reuses_cache else 0]
        tip, prefix = self.pool.match(reusable, request.job.cache_salt)
        shared = self.pool.path(tip)
        needed = pages_for(len(request.tokens)) - len(shared) + self.pool.cost_of_holding(tip)
        # A spare page for each running request keeps a newcomer from being preempted at once.
        if needed + len(state.requests) > self.pool.available:
            return None

        row = state.occupy(request, shared, prefix)
        cached = len(shared) * PAGE_SIZE
        source, count = self.pool.match_part(tip, reusable[cached:])
        destination = state.page_table.item(row, len(shared))
        if count and destination not in self._copies.values():
            self._copies[destination] = source
            state.computed[row] = cached = cached + count
        self.waiting.admit(request, len(request.tokens) - cached)
        if request.cached_tokens is None:
            request.cached_tokens = min(cached, request.job.prompt_length)
        return request

    def _overhang(self, total: int, count: int) -> int:
        """How many of a new prompt's `count` tokens should wait a step, to save a whole tile."""
        tile = self.limits.tile_tokens
        return total % tile if total > 2 * tile and total % tile < count else 0

    def _publish(self, rows: Ints, ends: Ints) -> None:
        if self.limits.prefix_cache:
            due = ends // PAGE_SIZE > self.rows.published[rows]
            for row, end in zip(rows[due].tolist(), ends[due].tolist(), strict=True):
                self.rows.publish(row, end)

    def _vacate(self, row: int) -> Request:
        state = self.rows
        if self.limits.prefix_cache:
            state.publish(row, min(state.computed.item(row), state.confirmed.item(row)))
        return state.vacate(row)

    def _plan(self, rows: Ints, counts: Ints) -> Plan:
        state = self.rows
        starts = state.computed[rows]
        ends = starts + counts
        offsets = counts.cumsum(dtype=np.int32)  # where each span ends in the token arrays
        token_rows = rows.repeat(counts)
        positions = np.arange(offsets[-1], dtype=np.int32) + (ends - offsets).repeat(counts)
        tokens = state.tokens[token_rows, positions]
        tokens[positions >= state.confirmed[token_rows]] = LAST_SAMPLED
        index, within = np.divmod(positions, PAGE_SIZE)

        samples = ends == state.known[rows]
        state.computed[rows] = ends
        state.known[rows] += samples
        copies = np.array([list(self._copies.values()), list(self._copies)], np.int32)
        self._copies.clear()
        return Plan(
            rows=rows,
            starts=starts,
            counts=counts,
            tokens=tokens,
            positions=positions,
            slots=state.page_table[token_rows, index] * PAGE_SIZE + within,
            sample_rows=rows[samples],
            sample_tokens=offsets[samples] - 1,
            page_edits=state.take_edits(),
            page_copies=copies,
        )
