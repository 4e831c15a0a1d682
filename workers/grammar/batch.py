"""The masks of a step's rows, filled on threads."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trunkline.workers.grammar.backend import Backend
from trunkline.workers.grammar.cursor import Cursor, Track
from trunkline.workers.grammar.vocabulary import GrammarVocabulary, Mask
from trunkline.workers.scheduler.plan import Ints

NO_TOKEN = -1
_ROWS_PER_THREAD = 8  # of those that are filled one by one

# A mask cannot be interrupted, and every row waits for it. After a slow step the rows are timed one
# by one, which is slow itself, until none has been over its allowance for a while. A tenant repays
# one mask's allowance a step, and while its debt is over the limit each slow mask ends its request.
_SLOW_SECONDS, _SLOW_ROWS = 0.02, 128  # and as long again for every so many rows
_TIMED_STEPS = 32
_MAX_DEBT_SECONDS = 0.5
_ALLOWED_SECONDS = 0.01

log = logging.getLogger(__name__)


class _Markers(NamedTuple):
    """The tokens that are not plain text to a request, in the few words of a mask that hold any."""

    words: NDArray[np.intp]
    kept: Mask  # without the stop tokens, and the special ones that its grammar does not name
    stops: Mask


class Batch:
    """A row's last token waits until its next mask, so that a step's tokens are read together.

    The step waits for all of this, so no Python runs for a row that simply follows one grammar.
    """

    def __init__(self, vocabulary: GrammarVocabulary, rows: int, threads: int) -> None:
        self._vocabulary = vocabulary
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, "grammar-mask")
        self._ahead_thread = ThreadPoolExecutor(1, "grammar-ahead")
        self._filling: Future[None] | None = None
        self._markers = lru_cache(64)(self._new_markers)
        self._step = 0
        self._timed_until = 0
        self._debts: dict[str, float] = {}  # by tenant: its masks' seconds beyond the allowance
        # xgrammar's negated classes admit the three bytes of a surrogate, which are no character.
        self._leads_surrogate = np.zeros(len(vocabulary.tokens), np.bool_)
        self._leads_surrogate[vocabulary.surrogate_leads] = True
        self._no_surrogate = ~vocabulary.mask(vocabulary.surrogate_rests)
        self._ever_stops = np.zeros(len(vocabulary.tokens) + 1, np.bool_)  # the last: `NO_TOKEN`

        # By row.
        self._unread = np.full(rows, NO_TOKEN, np.int32)
        self._ahead = np.zeros(rows, np.bool_)  # `fill_ahead` took a token that is not confirmed
        self._cursors, self._row_markers = np.empty(rows, np.object_), np.empty(rows, np.object_)
        self._histories, self._matchers = np.empty(rows, np.object_), np.empty(rows, np.object_)
        self._backends = np.empty(rows, np.object_)  # None unless it simply follows one grammar
        self._lexer_ids, self._marker_ids = np.zeros(rows, np.int64), np.zeros(rows, np.int64)
        self._last = np.zeros(rows, np.int32)
        self._budgeted = np.zeros(rows, np.bool_)

    def place(self, row: int, cursor: Cursor) -> None:
        self._cursors[row] = cursor
        self._row_markers[row] = markers = self._markers(cursor.stop_ids, cursor.special_ids)
        self._marker_ids[row] = id(markers)
        self._budgeted[row] = cursor.budget is not None
        self._unread[row] = NO_TOKEN
        self._note(row)

    def vacate(self, row: int, *, keep: bool) -> None:
        """With `keep`, the cursor is brought up to date."""
        self.join()
        self._ahead[row] = False
        if keep and self._unread[row] != NO_TOKEN:
            self._cursors[row].read(int(self._unread[row]))
        self._cursors[row] = self._histories[row] = self._matchers[row] = None

    def advance(self, rows: Ints, tokens: Ints) -> None:
        new = ~self._ahead[rows]
        self._unread[rows[new]], self._ahead[rows] = tokens[new], False

    def fill_ahead(self, rows: Ints, sampled: Callable[[], Ints], out: Mask) -> None:
        def work() -> None:
            self._unread[rows] = sampled()
            self._fill(rows, out)

        self._ahead[rows] = True
        self._filling = self._ahead_thread.submit(work)

    def join(self) -> None:
        filling, self._filling = self._filling, None
        if filling:
            filling.result()

    def fill(self, rows: Ints, out: Mask) -> None:
        self.join()
        if len(rows):
            self._fill(rows, out)

    def retract(self, rows: Ints, counts: Ints) -> None:
        self.join()
        ahead: defaultdict[Backend, list[tuple[Track, int]]] = defaultdict(list)
        for row, count in zip(rows.tolist(), counts.tolist(), strict=True):
            for track, surplus in self._cursors[row].forget(count):
                ahead[track.compiled.backend].append((track, surplus))
            self._note(row)
        for backend, pairs in ahead.items():
            tracks = [track for track, _ in pairs]
            grammars, matchers = [t.compiled for t in tracks], [t.matcher for t in tracks]
            backend.roll_back(grammars, matchers, [surplus for _, surplus in pairs])

    def close(self) -> None:
        self._ahead_thread.shutdown(wait=False)
        self._pool.shutdown(wait=False)

    def _fill(self, rows: Ints, out: Mask) -> None:
        self._step += 1
        owing = self._debts.items()
        self._debts = {k: debt - _ALLOWED_SECONDS for k, debt in owing if debt > _ALLOWED_SECONDS}
        started, tokens = time.perf_counter(), self._unread[rows]
        self._unread[rows] = NO_TOKEN
        alone = np.ones(len(rows), np.bool_)
        if untimed := self._step > self._timed_until:
            backends, going_on = self._backends[rows], ~self._ever_stops[tokens]
            for backend in set(backends.tolist()) - {None}:
                indices = np.flatnonzero((backends == backend) & going_on)
                # A lexer's rows lie side by side, so that one thread gets them and its lock.
                indices = indices[self._lexer_ids[rows[indices]].argsort()]
                if len(indices):
                    alone[indices] = False
                    alone[self._fill_together(backend, rows, tokens, out, indices)] = True
                    tokens[indices] = NO_TOKEN

        def fill_alone(indices: list[int]) -> None:
            for index in indices:
                self._fill_alone(int(rows[index]), int(tokens[index]), out[index : index + 1])

        left = np.flatnonzero(alone).tolist()
        parts = min(self._threads, len(left) // _ROWS_PER_THREAD) or 1
        others = [self._pool.submit(fill_alone, left[k::parts]) for k in range(1, parts)]
        fill_alone(left[::parts])
        for job in others:
            job.result()
        if untimed and time.perf_counter() - started > _SLOW_SECONDS * (1 + len(rows) / _SLOW_ROWS):
            self._timed_until = self._step + _TIMED_STEPS
        self._adjust(rows, out)

    def _note(self, row: int) -> None:
        cursor: Cursor = self._cursors[row]
        track = cursor.tracks[0]
        simple = len(cursor.tracks) == 1 and not track.behind and not cursor.failure
        self._backends[row] = track.compiled.backend if simple else None
        self._histories[row], self._matchers[row] = cursor.tokens, track.matcher
        self._lexer_ids[row] = id(track.origin)
        self._last[row] = cursor.tokens[-1] if cursor.tokens else 0

    def _fill_together(
        self, backend: Backend, rows: Ints, tokens: Ints, out: Mask, indices: NDArray[np.intp]
    ) -> list[int]:
        """Returns those of `indices` whose matchers cannot go on."""
        moved = indices[tokens[indices] != NO_TOKEN]
        moved_rows, read = rows[moved], tokens[moved].tolist()
        self._last[moved_rows] = tokens[moved]
        deque(map(list.append, self._histories[moved_rows].tolist(), read), maxlen=0)
        matchers, positions = self._matchers[rows[indices]].tolist(), indices.tolist()
        refused = backend.accept(self._matchers[moved_rows].tolist(), read) if read else []
        failed = backend.fill(matchers, out, positions)
        for row in moved_rows[refused].tolist():
            self._cursors[row].tracks[0].behind = 1
        return [*moved[refused].tolist(), *indices[failed].tolist()]

    def _fill_alone(self, row: int, token: int, out: Mask) -> None:
        cursor, started = self._cursors[row], time.thread_time()
        if token != NO_TOKEN:
            cursor.read(token)
        if cursor.tokens and cursor.tokens[-1] in cursor.stop_ids:  # a draft, which may not hold
            out[0] = self._vocabulary.mask([self._vocabulary.end])
        elif not cursor.failure:
            cursor.fill(out)
        seconds, debt = time.thread_time() - started, 0.0
        if seconds > _ALLOWED_SECONDS:
            debt = self._debts.get(cursor.tenant, 0) + seconds - _ALLOWED_SECONDS
            self._debts[cursor.tenant], self._timed_until = debt, self._step + _TIMED_STEPS
        if debt > _MAX_DEBT_SECONDS and not cursor.failure:
            log.warning("Ending a request whose grammar takes %.0f ms a token", seconds * 1e3)
            cursor.failure = (
                f"The grammar is too slow to follow: it takes {seconds * 1e3:.0f} ms a token here, "
                f"and the limit is {_ALLOWED_SECONDS * 1e3:.0f}. Make it less ambiguous, or use "
                "fewer alternatives."
            )
        if cursor.failure:
            out[:] = 0
        self._note(row)

    def _adjust(self, rows: Ints, out: Mask) -> None:
        """From what the grammars allow as text to what the requests allow as tokens."""
        word, bit = divmod(self._vocabulary.end, 32)
        may_end = -(out[:, word] >> bit & 1)  # all ones, or none
        ids = self._marker_ids[rows]
        for id_ in set(ids.tolist()):
            indices = np.flatnonzero(ids == id_)
            words, kept, stops = self._row_markers[rows[indices[0]]]
            cells = (slice(None) if len(indices) == len(rows) else indices[:, None]), words
            out[cells] = out[cells] & kept | stops & may_end[indices, None]
        for index in np.flatnonzero(self._leads_surrogate[self._last[rows]]).tolist():
            out[index] &= self._no_surrogate
        for index in np.flatnonzero(self._budgeted[rows]).tolist():
            self._cursors[rows[index]].end_reasoning(out[index], self._vocabulary)

    def _new_markers(self, stop_ids: frozenset[int], special_ids: tuple[int, ...]) -> _Markers:
        vocabulary, size = self._vocabulary, len(self._vocabulary.tokens)
        self._ever_stops[[id_ for id_ in stop_ids if id_ < size]] = True
        unnamed = set(vocabulary.special).difference(special_ids)
        cleared = vocabulary.mask([*unnamed, *stop_ids, vocabulary.end, *range(size, size + 32)])
        words = np.flatnonzero(cleared)
        return _Markers(words, ~cleared[words], vocabulary.mask(stop_ids)[words])
