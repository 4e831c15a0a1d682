"""Finds the long prefixes that a step's spans share, from their page tables."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from trunkline.shared.pages import PAGE_SIZE
from trunkline.workers.scheduler.plan import Ints

Indices: TypeAlias = NDArray[np.signedinteger]

MAX_LEVELS = 3  # as with a system prompt, then a document, then several samples of one question
MIN_PAGES = 16  # below this, the extra partial result costs more than the reads that it saves


@dataclass(frozen=True, slots=True)
class Level:
    """Groups of spans, each group with one range of KV in common."""

    spans: Indices  # [members] group by group
    group: Indices  # [members]
    firsts: Indices  # [groups] where each begins in `spans`
    start: Ints  # [groups] in tokens
    end: Ints  # [groups]


def find_shared(rows: Ints, starts: Ints, page_table: Ints) -> tuple[list[Level], Ints]:
    """The levels, outermost first, and the token at which each span's own KV begins."""
    covered = np.zeros_like(starts)  # pages
    behind = starts // PAGE_SIZE  # whole pages before the span, which all its tokens see
    spans = np.flatnonzero(behind >= MIN_PAGES)
    levels: list[Level] = []
    while len(spans) > 1 and len(levels) < MAX_LEVELS:
        # Two rows that hold the same page hold the same pages before it.
        keys = page_table[rows[spans], covered[spans] + MIN_PAGES - 1]
        order = keys.argsort()
        keys, spans = keys[order], spans[order]
        repeats = np.zeros(len(spans) + 1, np.bool_)
        repeats[1:-1] = keys[1:] == keys[:-1]
        grouped = repeats[1:] | repeats[:-1]
        if not grouped.any():
            break
        spans, opens = spans[grouped], ~repeats[:-1][grouped]
        firsts, group = np.flatnonzero(opens), opens.cumsum() - 1

        limit = np.minimum.reduceat(behind[spans], firsts)
        tables = page_table[rows[spans], : limit.max()]
        same = np.zeros((len(spans), tables.shape[1] + 1), np.bool_)
        np.equal(tables, tables[firsts[group]], out=same[:, :-1])
        end = np.minimum(np.minimum.reduceat(same.argmin(axis=1), firsts), limit)

        start = covered[spans[firsts]]
        levels.append(Level(spans, group, firsts, start * PAGE_SIZE, end * PAGE_SIZE))
        covered[spans] = end[group]
        spans = spans[behind[spans] - covered[spans] >= MIN_PAGES]
    return levels, covered * PAGE_SIZE
