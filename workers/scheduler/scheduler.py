"""Decides what each step computes.

There is one rule and no prefill phase: a request has tokens known and tokens computed, and a step
spends its token budget closing those gaps, oldest request first. That gives decoding, chunked
prefill, mixed batches, prefix hits and resuming. Drafts take what a small step has to spare.
With several tenants, `fairness` says how much of a step, the rows and the cache each may have.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import TypeAlias

import numpy as np

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.scheduler.fairness import Holdings, chunk_size
from trunkline.workers.scheduler.groups import pages_for
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.microbatches import Microbatches
from trunkline.workers.scheduler.page_tables import PageTables
from trunkline.workers.scheduler.pages import PagePool
from trunkline.workers.scheduler.plan import Flags, Ints, PageChanges, Plan
from trunkline.workers.scheduler.prefix import Hit, PrefixLookup
from trunkline.workers.scheduler.request import NO_ROW, Request
from trunkline.workers.scheduler.rows import Rows
from trunkline.workers.scheduler.snapshots import Snapshots
from trunkline.workers.scheduler.waiting import WaitingQueue


@dataclass(frozen=True, slots=True)
class Step:
    plan: Plan
    changes: PageChanges | None
    admitted: list[Request]
    sample_epochs: Ints  # [samples] to tell a late result from that of the row's next request
    state_pages: Ints  # that it overwrites, as a new row's state or a snapshot
    snapshots: PageChanges | None  # to follow its forward passes
    # Only if the step has drafts. It must then be confirmed before the next is sampled.
    drafts: Ints | None = None  # [spans] how many of the span's tokens, at its end
    depths: Ints | None = None  # [samples] how many drafts precede the token to be sampled


# Given some rows and the most drafts that each may have, how many to verify.
Offer: TypeAlias = Callable[[Rows, Ints, Ints], Ints]


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        restoring: Callable[[Request], bool] = lambda _: False,
        offer: Offer | None = None,
    ) -> None:
        """`restoring` says whether pages of the next request to be admitted are on their way."""
        self.limits = limits
        self._restoring = restoring
        self._offer = offer
        self.pool = PagePool(limits.pages)
        self.rows = Rows(limits.rows, limits.context_length)
        self.tables = PageTables(limits, self.pool)
        self.snapshots = Snapshots(limits, self.pool, self.rows, self.tables)
        self.waiting = WaitingQueue(limits.queued_requests, limits.queued_tokens)
        self.preemptions = 0
        self._microbatches = Microbatches(limits, self.rows) if limits.stages > 1 else None
        self._copies: dict[int, int] = {}  # destination page: source page, for the next plan
        self._tenants: Counter[str] = Counter()  # their requests, waiting or running
        self._short_of_pages = False  # for the last request whose turn it was
        self._owed: Request | None = None  # a row was taken for it, and its pages may yet be coming

    def add(self, request: Request) -> bool:
        """Queue `request`, unless the queue is full."""
        has_room = self.waiting.has_room(request, len(self.rows.free))
        if has_room:
            self.waiting.add(request)
            self._tenants[request.job.tenant] += 1
        return has_room

    def remove(self, request: Request) -> None:
        """End `request`, waiting or running. Its full pages stay cached."""
        if request.row == NO_ROW:
            self.waiting.remove(request)
        else:
            self._vacate(request.row)
        self._tenants[tenant := request.job.tenant] -= 1
        if not self._tenants[tenant]:
            del self._tenants[tenant]

    def schedule(self, unconfirmed: Step | None = None) -> Step | None:
        """Plan the next step, which must then run. Earlier ones may still be in flight.

        If the last of those has drafts, pass it. A model with recurrent state cannot have such a
        step in flight, since its drafts must stop at a page's end.
        """
        state = self.rows
        if self._offer:
            state.slack[:] = 0
            if unconfirmed and unconfirmed.drafts is not None:
                state.slack[unconfirmed.plan.rows] = unconfirmed.drafts
        self.pool.settle()
        favoured = self._reclaim() if len(self._tenants) > 1 and self.waiting.requests else None
        rows, gaps, unfinished = self._make_room(favoured)
        budget = self.limits.step_tokens - int(gaps.sum())
        if unfinished and not gaps.all():  # a block does not fit, and no newcomer may pass it
            rows, gaps, budget = rows[gaps > 0], gaps[gaps > 0], 0
        self._publish(rows, np.minimum(state.computed[rows] + gaps, state.confirmed[rows]))

        admitted, counts = [], []
        while budget > 0 and (request := favoured or self._next(unfinished)):
            if not self._admit(request, budget):
                break
            start = state.computed.item(request.row)
            end = min(len(request.tokens), self.snapshots.next.item(request.row))
            count = min(end - start, budget)
            if not self.waiting.requests:
                count -= self._overhang(self.limits.step_tokens - budget + count, count)
            count = request.span(start, count, budget)
            if start + count > self.tables.room.item(request.row):
                self._grow(np.array([request.row], np.int32), np.array([start + count], np.int32))
            # At once, so that requests which arrive together compute one prefix once.
            self._publish_row(request.row, start + count)
            admitted.append(request)
            counts.append(count)
            budget, favoured = budget - count, None
        if admitted:
            rows = np.concatenate([rows, [request.row for request in admitted]], dtype=np.int32)
            gaps = np.concatenate([gaps, counts], dtype=np.int32)
        if not len(rows):
            return None
        return self._plan(rows, gaps, admitted, self._draft(rows, gaps, len(admitted)))

    def lookup(self, request: Request) -> PrefixLookup:
        tokens = request.reusable if self.limits.prefix_cache else request.tokens[:0]
        places = request.job.boundaries, self.snapshots.taken
        return PrefixLookup(self.pool, self.limits, tokens, request.salt, *places)

    def spare_pages(self, request: Request, hit: Hit) -> int:
        """How many would be left if `request` went on from `hit`. Negative: it must wait."""
        limits, end = self.limits, hit.end
        new = pages_for(len(request.tokens)) - end
        # A spare page for each running request keeps a newcomer from being preempted at once.
        spare = self.pool.available - len(self.rows.requests) * len(limits.groups)
        spare -= self.snapshots.cost(hit)
        for group in limits.groups:
            pages = new + end - group.first(end) - len(hit.cached[group.index])
            for page in hit.anchors(group):
                pages += self.pool.cost_of_holding(page)
            spare -= group.peak(pages, limits.step_tokens)
        return spare

    def still_running(self, step: Step) -> Flags:
        """Which of the step's samples belong to a request that still has its row."""
        alive: Flags = self.rows.epoch[step.plan.sample_rows] == step.sample_epochs
        return alive

    def sampling(self, step: Step) -> Step:
        """With stages, call just before a step is sampled. Some rows may have changed hands."""
        assert self._microbatches is not None
        plan = self._microbatches.sample(step.plan, alive := self.still_running(step))
        return replace(step, plan=plan, sample_epochs=step.sample_epochs[alive])

    def confirm(self, rows: Ints, tokens: Ints, depths: Ints | None = None) -> tuple[Flags, Flags]:
        """Record sampled tokens. Says which are stop tokens, and which reach the limit."""
        state = self.rows
        positions = state.confirmed[rows]
        if depths is not None:  # where a row recurs, its last value stands
            positions += depths
            state.computed[rows] += depths
            state.known[rows] += depths
        state.tokens[rows, positions] = tokens
        positions += 1
        state.confirmed[rows] = positions
        return state.stopped(rows, tokens), positions == state.limit[rows]

    def _working(self) -> Ints:
        """The rows that have not yet sampled their last token, oldest first."""
        state = self.rows
        rows = np.fromiter(state.requests, np.int32, len(state.requests))
        return rows[state.known[rows] < state.limit[rows]]

    def _next(self, but: set[str]) -> Request | None:
        """Whose turn it is. The tenants that it passes over join those in `but`."""
        while (request := self.waiting.first(but)) and self._awaits_snapshot(request):
            but.add(request.job.tenant)
        return request

    def _awaits_snapshot(self, request: Request) -> bool:
        """Whether a running row is about to take one that spares it more than the cache does."""
        coming = self.snapshots.coming_for(request)
        return coming > 0 and coming > self.lookup(request).longest().tokens

    def _reclaim(self) -> Request | None:
        """If there is not room for all, preempt for the tenant that holds least, and let it in.

        Not for a request that would wait all the same: its victim would be back at once.
        """
        state, heads, by_rows = self.rows, self.waiting.heads(), not self.rows.free
        if not (heads and (by_rows or self._short_of_pages or heads[0].cached_tokens is not None)):
            return None
        rows = self._working()
        prompts = rows[state.known[rows] - state.computed[rows] > 1]
        prefilling = {state.requests[row].job.tenant for row in prompts.tolist()}
        heads = [each for each in heads if each.job.tenant not in prefilling]
        if not (heads := [each for each in heads if not self._awaits_snapshot(each)]):
            return None
        if self._owed in heads and not (by_rows or self._short_of_pages):
            return self._owed
        self._owed, holdings = None, Holdings(state, self.tables, rows)
        request = min(heads, key=lambda each: (each.job.batch, holdings.of(each, by_rows=by_rows)))
        take = partial(holdings.take, for_batch=request.job.batch)
        leaving = holdings.of(request, by_rows=False) + len(request.tokens)
        while not self._has_pages(request):
            if (row := take(by_rows=False, leaving=leaving)) is None:
                return request
            self._preempt(row)
        if not state.free:
            leaving = holdings.of(request, by_rows=True) + 1
            if (row := take(by_rows=True, leaving=leaving)) is not None:
                self._preempt(row)
                self._owed = request
        return request

    def _has_pages(self, request: Request) -> bool:
        self._short_of_pages = self.spare_pages(request, self.lookup(request).longest()) < 0
        return not self._short_of_pages

    def _make_room(self, favoured: Request | None) -> tuple[Ints, Ints, set[str]]:
        """The rows with work to do, their spans' lengths, and whose prompts those do not finish.

        If pages run out, it preempts the newest row of the tenant that holds most.
        """
        state, tables, working = self.rows, self.tables, self._working()
        if tables.sliding:
            self._slide(working)
        while True:
            rows = self._microbatches.choose(working) if self._microbatches else working
            starts = state.computed[rows]
            gaps = np.minimum(state.known[rows], self.snapshots.next[rows]) - starts
            unfinished = self._chunk(rows, gaps, favoured) if gaps.sum() > len(gaps) else set()
            ends = starts + gaps + state.slack[rows]
            short = ends > tables.room[rows]
            if not short.any() or self._grow(rows[short], ends[short]):
                return rows, gaps, unfinished
            row = None
            if len(self._tenants) > 1:
                holdings = Holdings(state, tables, working)
                row = holdings.take(by_rows=False, for_batch=holdings.only_batches)
            self._preempt(row := working.item(-1) if row is None else row)
            working = working[working != row]

    def _chunk(self, rows: Ints, gaps: Ints, favoured: Request | None) -> set[str]:
        """Cut the prompts' `gaps` to their shares of a step. Returns the tenants of those cut."""
        spans = np.flatnonzero(gaps > 1)
        requests = [self.rows.requests[row] for row in rows[spans].tolist()]
        jobs = [request.job for request in requests]
        tenants = [job.tenant for job in jobs]
        budget = self.limits.step_tokens - len(rows) + len(spans)  # no more rows than tokens
        rival = favoured or self._next(set(tenants))
        if rival and rival.job.batch and not all(job.batch for job in jobs):
            rival = None
        if rival and not (self.rows.free and self._has_pages(rival)):
            rival = None  # its share would go unused
        most = chunk_size(budget, len(spans), rival)
        whole = gaps[spans]
        for span, request in zip(spans.tolist(), requests, strict=True):
            start, share = self.rows.computed.item(request.row), min(gaps.item(span), most, budget)
            gaps[span] = request.span(start, share, budget)
            budget -= gaps.item(span)
        return set(compress(tenants, gaps[spans] < whole))

    def _slide(self, rows: Ints) -> None:
        """Windows stop at the page from which a row would resume, if it were preempted now."""
        state = self.rows
        passed = np.minimum(state.computed[rows], state.confirmed[rows] - 1) // PAGE_SIZE
        due = passed > self.tables.passed[rows]
        for row, pages in zip(rows[due].tolist(), passed[due].tolist(), strict=True):
            self._publish_row(row, pages * PAGE_SIZE)
            self.tables.slide(row, pages)

    def _grow(self, rows: Ints, ends: Ints) -> bool:
        """Give these rows pages for so many tokens each, if the pool has enough for all."""
        lacking = self.tables.lacking(rows, ends)
        enough = int(lacking.sum()) <= self.pool.available
        if enough:
            self.tables.grow(rows, lacking)
        return enough

    def _preempt(self, row: int) -> None:
        # A token in flight is dropped. It is sampled again, the same, after the resume.
        tokens = self.rows.tokens[row, : self.rows.confirmed[row]].copy()
        request = self._vacate(row)
        request.tokens = tokens
        self.waiting.add(request)
        self.preemptions += 1

    def _admit(self, request: Request, budget: int) -> bool:
        if not self.rows.free or self._restoring(request):
            return False
        lookup = self.lookup(request)
        hit = lookup.longest()
        self._short_of_pages = self.spare_pages(request, hit) < 0
        if self._short_of_pages or not request.span(hit.tokens, 1, budget):
            return False

        row, self._owed = self.rows.occupy(request), None
        self._copies |= self.snapshots.occupy(request, lookup, hit)
        cached = hit.tokens + self._copy_part(request, lookup, hit, budget)
        self.rows.computed[row] = cached
        self.waiting.admit(request, len(request.tokens) - cached)
        if request.cached_tokens is None:
            request.cached_tokens = min(cached, request.job.prompt_length)
        return True

    def _copy_part(self, request: Request, lookup: PrefixLookup, hit: Hit, budget: int) -> int:
        """Copy the cached page within which the hit ends, if any. Returns its tokens of use."""
        if not hit.cached[0] or hit.snapshot:
            return 0
        pool, rest = self.pool, lookup.salt.unmarked(lookup.tokens, hit.tokens)
        page, count = pool.match_part(hit.cached[0][-1], rest)
        digest, copies = pool.name(page), {}
        if not (count and digest and request.span(hit.tokens + count, 1, budget)):
            return 0
        for group in self.limits.groups:
            source = pool.find(group.name(digest))
            destination = self.tables.table.item(group.index, request.row, hit.end)
            if not pool.is_settled(source) or destination in self._copies.values():
                return 0
            copies[destination] = source
        self._copies |= copies
        return count

    def _draft(self, rows: Ints, counts: Ints, admitted: int) -> Ints | None:
        """Each span's drafts, with pages for them. Nobody is preempted for a draft."""
        state, limits, older = self.rows, self.limits, rows[: len(rows) - admitted]
        if self._offer is None or not len(older):
            return None
        spare = min(limits.cheap_tokens, limits.step_tokens) - int(counts.sum())
        if (depth := min(spare // len(older), limits.draft_depth)) <= 0:
            return None
        decoding = state.known[older] - state.computed[older] == 1
        known, room = state.known[older] + state.slack[older], self.tables.room[older]
        ends = state.limit[older] - 1
        if self.pool.available < (len(rows) + len(older)) * len(limits.groups):
            ends = np.minimum(ends, room - 1)  # the next step needs room for one more
        most = np.maximum(np.minimum(ends - known, depth), 0) * decoding
        most = self.snapshots.most_drafts(known, most)
        offered = self._offer(state, older, most)
        if not offered.any():
            return None
        if (short := known + offered > room).any():
            self._grow(older[short], (known + offered)[short])
        return np.concatenate((offered, np.zeros(admitted, np.int32)))

    def _overhang(self, total: int, count: int) -> int:
        """How many of a new prompt's `count` tokens should wait a step, to save a whole tile."""
        tile = self.limits.tile_tokens
        return total % tile if total > 2 * tile and total % tile < count else 0

    def _publish(self, rows: Ints, ends: Ints) -> None:
        if self.limits.prefix_cache:
            due = ends // PAGE_SIZE > self.tables.published[rows]
            for row, end in zip(rows[due].tolist(), ends[due].tolist(), strict=True):
                self._publish_row(row, end)

    def _publish_row(self, row: int, end: int) -> None:
        self.tables.publish(row, self.rows.tokens[row, :end], self.rows.computed.item(row))

    def _vacate(self, row: int) -> Request:
        self.snapshots.vacate(row)
        return self.rows.vacate(row)

    def _take_changes(self) -> PageChanges | None:
        if (edits := self.tables.take_edits()) is None:  # a copy goes to a new page
            return None
        copies = np.array([list(self._copies.values()), list(self._copies)], np.int32)
        self._copies.clear()
        return PageChanges(edits, copies)

    def _plan(self, rows: Ints, counts: Ints, admitted: list[Request], drafts: Ints | None) -> Step:
        state = self.rows
        starts, known = state.computed[rows], state.known[rows]
        ends = starts + counts
        samples = ends == known
        state.computed[rows], state.known[rows] = ends, known + samples
        if drafts is not None:
            counts, ends = counts + drafts, ends + drafts

        offsets = counts.cumsum(dtype=np.int32)  # where each span ends in the token arrays
        token_rows = rows.repeat(counts)
        positions = np.arange(offsets[-1], dtype=np.int32) + (ends - offsets).repeat(counts)
        if drafts is None:
            cells, depths, sample_tokens = token_rows, None, offsets[samples] - 1
        else:
            depths = positions - (known - 1).repeat(counts)
            cells = token_rows + depths * self.limits.rows
            sample_tokens = np.flatnonzero(depths >= 0).astype(np.int32)
            depths = depths[sample_tokens]
        unread = positions >= state.confirmed[token_rows]
        plan = Plan(
            rows=rows,
            starts=starts,
            counts=counts,
            tokens=np.where(unread, ~cells, state.tokens[token_rows, positions]),
            positions=positions,
            sample_rows=token_rows[sample_tokens],
            sample_tokens=sample_tokens,
            slack=slack if self._offer and (slack := state.slack[rows]).any() else None,
            admits=bool(admitted),
        )
        if self._microbatches:
            self._microbatches.launch(plan.sample_rows)
        epochs = state.epoch[plan.sample_rows]
        return Step(
            plan, self._take_changes(), admitted, epochs, *self.snapshots.take(), drafts, depths
        )
