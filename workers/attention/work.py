"""Cuts a step's attention into items of work, so that one pair of kernels serves any batch.

An item is a tile of queries and a range of one row's KV cache. That one shape covers decoding,
prefill, splitting a long context over the whole GPU, and cascade attention, where the queries of
all the requests that share a prefix read it once, together. A token that several items touch has a
partial result from each, merged afterwards. Because the kernels read the items from memory, a CUDA
graph depends on nothing but the number of tokens.

The work is one int32 array:

    header   see `Header`
    tokens   each one's first partial result, or DIRECT
    queries  token indices; an item's queries are a run of these
    narrow   [items, 6] first query, queries, row, KV start, KV end, which partial result
    wide     the same, for the kernel with the larger tile
    merges   [merges, 3] token, first partial result, partial results
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.attention.sharing import MAX_LEVELS, Indices, Level, find_shared
from trunkline.workers.scheduler.plan import Ints, Plan

DIRECT = -1  # the token's only item writes its output
OPEN = 2**30  # the end of a span's last piece, which the kernel cuts at its queries' positions
DRIFT = 32  # tokens that a span may move before its pieces are evened out again
LAYOUTS = 8  # that are kept. A drafter's passes, or a pipeline's steps, take turns among a few
HEADER_SIZE, ITEM_SIZE, MERGE_SIZE = 7, 6, 3


class Header(IntEnum):
    """A list's length is followed by its offset."""

    QUERIES_AT = 0
    NARROW = 1
    WIDE = 3
    MERGES = 5


@dataclass(frozen=True)
class Tile:
    queries: int  # tokens in an item
    block: int  # KV tokens that the kernel reads at once
    shortest: int  # a context is not split into pieces shorter than this
    items: int  # enough items to keep the GPU busy to the end


class _Segments(NamedTuple):
    """Some queries and a range of KV, before they are cut: each span's own, then shared ones."""

    first: Indices  # in the list of queries
    size: Indices
    row: Indices
    start: Indices
    end: Indices  # may lie past a query's position, where the kernel stops
    common: Indices  # the end of the KV that all the queries see


class _Cuts(NamedTuple):
    """How each segment is cut: into tiles of queries, and pieces of KV."""

    wide: NDArray[np.bool_]
    height: Indices
    tiles: Indices
    length: Indices
    pieces: Indices


class _LaidOut(NamedTuple):
    starts: Ints
    work: Ints


class WorkPlanner:
    def __init__(self, narrow: Tile, wide: Tile, window: int | None) -> None:
        self.narrow = narrow
        self.wide = wide
        self._window = window
        self._laid_out: dict[bytes, _LaidOut] = {}  # by the spans' rows and counts
        self._last: _LaidOut | None = None

    def most_partials(self, tokens: int) -> int:
        # Splitting adds at most `items` items to a kernel's list.
        splits = sum(tile.items * tile.queries for tile in (self.narrow, self.wide))
        return tokens * (MAX_LEVELS + 1) + splits

    def most_words(self, tokens: int) -> int:
        per_token = 1 + MERGE_SIZE + (MAX_LEVELS + 1) * (1 + ITEM_SIZE)
        return HEADER_SIZE + tokens * per_token + (self.narrow.items + self.wide.items) * ITEM_SIZE

    def plan(
        self, plan: Plan, page_table: Ints, *, use_wide: bool, skip: slice | None
    ) -> Ints | None:
        """None if the last work still serves. Another kernel attends for the spans in `skip`."""
        if plan.admits or len(self._laid_out) > LAYOUTS:
            self._laid_out.clear()
        if skip:
            self._last = None
            return self._lay_out(plan, page_table, use_wide, skip)
        known = self._laid_out.get(spans := plan.rows.tobytes() + plan.counts.tobytes())
        if not known or abs(plan.starts - known.starts).max(initial=0) >= DRIFT:
            work = self._lay_out(plan, page_table, use_wide, None)
            known = self._laid_out[spans] = _LaidOut(plan.starts, work)
        last, self._last = self._last, known
        return None if known is last else known.work

    def _lay_out(self, plan: Plan, page_table: Ints, use_wide: bool, skip: slice | None) -> Ints:
        tokens = len(plan.tokens)
        ours = np.ones(len(plan.rows), np.bool_)
        if skip:
            ours[skip] = False
        # A row that nears its window's length lets go of its first pages, so it can share none.
        # Its slack is less than a page.
        whole = plan.starts + plan.counts + (DRIFT + PAGE_SIZE) <= (self._window or OPEN)
        levels, own_start = find_shared(plan.rows, plan.starts * (ours & whole), page_table)
        if self._window:
            own_start = np.maximum(own_start, (plan.starts - DRIFT - self._window) & -PAGE_SIZE)
        segments, queries = _segments(plan, ours, levels, own_start)
        cuts = self._cut(segments, self.narrow.queries if use_wide else tokens)
        first_part, parts = _number_parts(levels, cuts.pieces, len(plan.rows))
        items, narrow = _items(segments, cuts, first_part, len(plan.rows))

        parts = (parts * ours).repeat(plan.counts)
        merged = np.flatnonzero(parts > 1)
        parts = parts[merged]
        first_partial = parts.cumsum() - parts
        per_token = np.full(tokens, DIRECT)
        per_token[merged] = first_partial
        merges = np.array((merged, first_partial, parts)).T

        queries_at = HEADER_SIZE + per_token.size
        narrow_at = queries_at + len(queries)
        wide_at, merges_at = narrow_at + narrow * ITEM_SIZE, narrow_at + items.size
        lists = narrow, narrow_at, len(items) - narrow, wide_at, len(merges), merges_at
        header = np.array((queries_at, *lists))
        return np.concatenate((header, per_token, queries, items, merges), None, dtype=np.int32)

    def _cut(self, segments: _Segments, most_narrow: int) -> _Cuts:
        """Long ranges are cut until each kernel has about as many items as it wants."""
        wide = segments.size > most_narrow
        height = np.where(wide, self.wide.queries, self.narrow.queries)
        tiles = -(-segments.size // height)
        lengths = segments.end - segments.start
        work = tiles * lengths
        wide_work = int(work @ wide)
        narrow_work = int(work.sum()) - wide_work
        chunk = np.where(
            wide,
            max(self.wide.shortest, -(-wide_work // self.wide.items)),
            max(self.narrow.shortest, -(-narrow_work // self.narrow.items)),
        )
        pieces = np.maximum((segments.common - segments.start + chunk // 2) // chunk, 1)
        block = np.where(wide, self.wide.block, self.narrow.block)
        length = -(-lengths // (pieces * block)) * block
        return _Cuts(wide, height, tiles, length, -(-lengths // length))


def runs(lengths: Indices) -> tuple[Indices, Indices]:
    """For runs of these lengths laid end to end: each element's run, and its place in the run."""
    run = np.arange(len(lengths)).repeat(lengths)
    return run, np.arange(len(run)) - (lengths.cumsum() - lengths)[run]


def _segments(
    plan: Plan, ours: NDArray[np.bool_], levels: list[Level], own_start: Ints
) -> tuple[_Segments, Indices]:
    """The segments, and the list of queries that they index."""
    first_token = plan.counts.cumsum() - plan.counts
    own_end = (plan.starts + plan.counts + (PAGE_SIZE - 1)) & -PAGE_SIZE
    own = first_token, plan.counts * ours, plan.rows, own_start, own_end, plan.starts + 1
    columns, queries = [np.array(own)], np.arange(len(plan.tokens))
    for level in levels:
        counts = plan.counts[level.spans]
        sizes = np.add.reduceat(counts, level.firsts)
        first = len(queries) + sizes.cumsum() - sizes
        row = plan.rows[level.spans[level.firsts]]
        columns.append(np.array((first, sizes, row, level.start, level.end, level.end)))
        span, place = runs(counts)
        queries = np.concatenate((queries, first_token[level.spans][span] + place))
    return _Segments(*np.concatenate(columns, axis=1)), queries


def _number_parts(levels: list[Level], pieces: Indices, spans: int) -> tuple[Indices, Indices]:
    """Each segment's first part, and each span's parts: its prefixes' and then its own."""
    first, parts, at = np.zeros_like(pieces), np.zeros(spans, np.int64), spans
    for level in levels:
        groups = slice(at, at := at + len(level.firsts))
        first[groups] = parts[level.spans[level.firsts]]
        parts[level.spans] += pieces[groups][level.group]
    first[:spans] = parts
    return first, parts + pieces[:spans]


def _items(
    segments: _Segments, cuts: _Cuts, first_part: Indices, spans: int
) -> tuple[Indices, int]:
    """The narrow items and then the wide, and how many are narrow.

    The longest start first. Tiles that read the same KV stay neighbours, for L2.
    """
    segment, place = runs(cuts.tiles * cuts.pieces)
    columns = np.array((*segments, *cuts, first_part))[:, segment]
    first, count, row, start, end, common, wide, height, tiles, length, pieces, part = columns
    piece, tile = np.divmod(place, tiles)
    skipped = tile * height
    count = np.minimum(count - skipped, height)
    start = start + piece * length
    end = np.minimum(end, start + length)
    cost = np.minimum(end, common + skipped + count) - start
    order = ((wide << 32) - cost).argsort(kind="stable")
    end[(segment < spans) & (piece == pieces - 1)] = OPEN
    items = np.array((first + skipped, count, row, start, end, part + piece))
    return items.T[order], len(order) - int(np.count_nonzero(wide))
