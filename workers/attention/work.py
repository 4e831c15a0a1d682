"""Cuts a step's attention into items of work, so that one pair of kernels serves any batch.

An item is a tile of queries and a range of one row's KV cache. That one shape covers decoding,
prefill, splitting a long context over the whole GPU, and cascade attention, where the queries of
all the requests that share a prefix read it once, together. A token that several items touch has a
partial result from each, merged afterwards. Because the kernels read the items from memory, a CUDA
graph depends on nothing but the number of tokens.

The work is one int32 array:

    header   see `Header`
    tokens   [tokens, 3] position, slot, first partial result or DIRECT
    queries  token indices; an item's queries are a run of these
    narrow   [items, 6] first query, queries, row, KV start, KV end, which partial result
    wide     the same, for the kernel with the larger tile
    merges   [merges, 3] token, first partial result, partial results
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from shared.pages import PAGE_SIZE
from workers.attention.sharing import MAX_LEVELS, Indices, find_shared
from workers.scheduler.plan import Ints, Plan

DIRECT = -1  # the token's only item writes its output
HEADER_SIZE, TOKEN_SIZE, ITEM_SIZE, MERGE_SIZE = 8, 3, 6, 3


class Header(IntEnum):
    """A list's length is followed by its offset."""

    TOKENS = 0
    QUERIES_AT = 1
    NARROW = 2
    WIDE = 4
    MERGES = 6


@dataclass(frozen=True)
class Tile:
    queries: int  # tokens in an item
    block: int  # KV tokens that the kernel reads at once
    shortest: int  # a context is not split into pieces shorter than this
    items: int  # enough items to keep the GPU busy to the end


def _runs(lengths: Indices) -> tuple[Indices, Indices]:
    """For runs of these lengths laid end to end: each element's run, and its place in the run."""
    run = np.arange(len(lengths)).repeat(lengths)
    return run, np.arange(len(run)) - (lengths.cumsum() - lengths)[run]


class WorkPlanner:
    def __init__(self, narrow: Tile, wide: Tile) -> None:
        self.narrow = narrow
        self.wide = wide
        self._decoding: tuple[bytes, Ints] | None = None  # the last step's rows and work, if it did

    def most_partials(self, tokens: int) -> int:
        # Splitting adds at most `items` items to a kernel's list.
        splits = sum(tile.items * tile.queries for tile in (self.narrow, self.wide))
        return tokens * (MAX_LEVELS + 1) + splits

    def most_words(self, tokens: int) -> int:
        per_token = TOKEN_SIZE + MERGE_SIZE + (MAX_LEVELS + 1) * (1 + ITEM_SIZE)
        return HEADER_SIZE + tokens * per_token + (self.narrow.items + self.wide.items) * ITEM_SIZE

    def plan(self, plan: Plan, page_table: Ints, *, use_wide: bool, skip: slice | None) -> Ints:
        """The spans in `skip` get no items: another kernel attends for them."""
        rows, decodes = plan.rows.tobytes(), len(plan.tokens) == len(plan.rows)
        same_pages = decodes and not plan.page_edits.size and (plan.positions % PAGE_SIZE).all()
        if self._decoding and self._decoding[0] == rows and same_pages:
            # Every row has moved on within its last page, which the same items cover.
            work = self._decoding[1]
            end = HEADER_SIZE + len(plan.tokens) * TOKEN_SIZE
            work[HEADER_SIZE:end:TOKEN_SIZE] = plan.positions
            work[HEADER_SIZE + 1 : end : TOKEN_SIZE] = plan.slots
        else:
            work = self._lay_out(plan, page_table, use_wide, skip)
            self._decoding = (rows, work) if decodes else None
        return work

    def _lay_out(self, plan: Plan, page_table: Ints, use_wide: bool, skip: slice | None) -> Ints:
        tokens, spans = len(plan.tokens), len(plan.rows)
        first_token = plan.counts.cumsum() - plan.counts
        ours = plan.counts
        if skip:
            ours = ours.copy()
            ours[skip] = 0
        levels, own_start = find_shared(plan.rows, plan.starts * (ours > 0), page_table)

        # A segment is some queries and a range of KV: each span's own, then each shared prefix.
        # [first query, queries, row, KV start, KV end, the end of the KV that all queries see]
        # A range may run past its queries' positions, where the kernel cuts it.
        own_end = (plan.starts + plan.counts + (PAGE_SIZE - 1)) & -PAGE_SIZE
        own = first_token, ours, plan.rows, own_start, own_end, plan.starts + 1
        columns, queries = [np.array(own)], [np.arange(tokens)]
        for level in levels:
            counts = plan.counts[level.spans]
            span, place = _runs(counts)
            sizes = np.add.reduceat(counts, level.firsts)
            first = sum(map(len, queries)) + sizes.cumsum() - sizes
            row = plan.rows[level.spans[level.firsts]]
            columns.append(np.array((first, sizes, row, level.start, level.end, level.end)))
            queries.append(first_token[level.spans][span] + place)
        first, count, row, start, end, common = np.concatenate(columns, axis=1)

        wide = count > (self.narrow.queries if use_wide else tokens)
        height = np.where(wide, self.wide.queries, self.narrow.queries)
        tiles = -(-count // height)
        pieces, length = self._split(wide, tiles, end - start, common - start)

        # A token's partial results are numbered through its prefixes and then its own span.
        base, parts, at = np.zeros_like(first), np.zeros(spans, np.int64), spans
        for level in levels:
            groups = slice(at, at := at + len(level.firsts))
            base[groups] = parts[level.spans[level.firsts]]
            parts[level.spans] += pieces[groups][level.group]
        base[:spans] = parts
        parts = ((parts + pieces[:spans]) * (ours > 0)).repeat(plan.counts)
        merged = np.flatnonzero(parts > 1)
        parts = parts[merged]
        first_partial = parts.cumsum() - parts
        per_token = np.empty((tokens, TOKEN_SIZE), np.int32)
        per_token[:, 0], per_token[:, 1], per_token[:, 2] = plan.positions, plan.slots, DIRECT
        per_token[merged, 2] = first_partial

        # Tiles that read the same KV are neighbours, for L2, and the longest start first.
        segment, place = _runs(tiles * pieces)
        piece, tile = np.divmod(place, tiles[segment])
        items = np.array((first, count, row, start, end, base, height, length, common))[:, segment]
        first, count, row, start, end, part, height, length, common = items
        skipped = tile * height
        first += skipped
        np.minimum(count - skipped, height, out=count)
        start += piece * length
        np.minimum(end, start + length, out=end)
        part += piece
        wide = wide[segment]
        cost = np.minimum(end, common + skipped + count) - start
        order = ((wide.astype(np.int64) << 32) - cost).argsort(kind="stable")

        wide_items = int(np.count_nonzero(wide))
        narrow_items = len(order) - wide_items
        queries_at = HEADER_SIZE + tokens * TOKEN_SIZE
        narrow_at = queries_at + sum(map(len, queries))
        wide_at = narrow_at + narrow_items * ITEM_SIZE
        merges_at = wide_at + wide_items * ITEM_SIZE
        header = tokens, queries_at, narrow_items, narrow_at, wide_items, wide_at
        sections: tuple[Indices, ...] = (
            np.array((*header, len(merged), merges_at)),
            per_token,
            *queries,
            items[:ITEM_SIZE, order].T,
            np.array((merged, first_partial, parts)).T,
        )
        return np.concatenate(sections, axis=None, dtype=np.int32)

    def _split(self, wide: Ints, tiles: Ints, lengths: Ints, common: Ints) -> tuple[Ints, Ints]:
        """Into how many pieces each segment's KV is cut, and how long they are."""
        work = tiles * lengths
        wide_work = int(work @ wide)
        narrow_work = int(work.sum()) - wide_work
        chunk = np.where(
            wide,
            max(self.wide.shortest, -(-wide_work // self.wide.items)),
            max(self.narrow.shortest, -(-narrow_work // self.narrow.items)),
        )
        pieces = np.maximum((common + chunk // 2) // chunk, 1)
        block = np.where(wide, self.wide.block, self.narrow.block)
        length = -(-lengths // (pieces * block)) * block
        return -(-lengths // length), length
