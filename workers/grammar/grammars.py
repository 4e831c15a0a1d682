"""The step loop's view of grammars. No call blocks, and nothing is loaded until it is needed."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import numpy as np

from trunkline.protocol.wire import Job
from trunkline.shared.settings.structure import StructureSettings
from trunkline.workers.grammar.backend import CompileError
from trunkline.workers.grammar.batch import Batch
from trunkline.workers.grammar.cursor import Cursor
from trunkline.workers.grammar.library import Entry, Library
from trunkline.workers.grammar.vocabulary import Mask
from trunkline.workers.scheduler.plan import Ints

MAX_THREADS = 8

log = logging.getLogger(__name__)


@dataclass
class _State:
    job: Job
    entry: Entry
    awaited: Future[Any] | None = None  # the compiled grammars, and then the replay
    cursor: Cursor | None = None  # made when it is first needed, since it copies the grammar's text
    row: int | None = None


class Grammars:
    def __init__(
        self,
        model_folder: str,
        vocab_size: int,
        settings: StructureSettings,
        rows: int,
        threads: int,
    ) -> None:
        self._rows, self._threads = rows, max(1, min(threads, MAX_THREADS))
        self._library = Library(model_folder, vocab_size, settings, self._threads)
        self._states: dict[int, _State] = {}
        self._arrived: SimpleQueue[int] = SimpleQueue()
        self._holders: dict[int, _State] = {}  # by row
        self._batch: Batch | None = None
        self.on_arrival: Callable[[], None] = lambda: None  # `poll` has news; called on any thread

    @property
    def pending(self) -> bool:
        return any(state.awaited is not None for state in self._states.values())

    def warm_up(self) -> None:
        """Before the step loop starts, load what the first grammar would wait seconds for."""
        if error := self._library.warm_up().exception():
            log.warning("Requests with a grammar will be refused: %s", error)

    def request(self, key: int, job: Job) -> None:
        assert job.constraint is not None
        self._states[key] = state = _State(job, self._library.acquire(job.tenant, job.constraint))
        self._await(key, state.entry.future)

    def poll(self) -> list[tuple[int, str | None]]:
        """The keys that have become ready (None), or are refused (the reason)."""
        settled: list[tuple[int, str | None]] = []
        while not self._arrived.empty():
            key = self._arrived.get()
            state = self._states.get(key)
            if state is None or state.awaited is None or not state.awaited.done():
                continue
            try:
                if self._proceed(key):
                    settled.append((key, None))
            except Exception as error:
                if not isinstance(error, CompileError):
                    log.exception("A grammar could not be loaded")
                settled.append((key, str(error)))
                self.drop(key)
        return settled

    def drop(self, key: int) -> None:
        if state := self._states.pop(key, None):
            self._unbind(state, keep=False)
            if state.cursor is not None and state.awaited is not None:
                state.awaited.cancel()
            self._library.release(state.entry, len(state.cursor.tokens) if state.cursor else 0)

    def bind(self, key: int, row: int, answered: int) -> None:
        """`answered` tokens stand. Before a preemption, it may have read more, still in flight."""
        state = self._states[key]
        if self._batch is None:
            self._batch = Batch(self._library.vocabulary, self._rows, self._threads)
        self._unbind(state, keep=True)
        if preempted := self._holders.get(row):
            self._unbind(preempted, keep=True)
        state.row, self._holders[row] = row, state
        self._batch.place(row, cursor := self._cursor(state))
        if surplus := len(cursor.tokens) - answered:
            self._batch.retract(np.array([row], np.int32), np.array([surplus], np.int32))

    def advance(self, rows: Ints, tokens: Ints) -> None:
        """At most once between a row's masks. A token that does not fit empties the next mask."""
        assert self._batch is not None
        self._batch.advance(rows, tokens)

    def retract(self, rows: Ints, counts: Ints) -> None:
        """Take back each row's latest tokens, which its last mask followed."""
        assert self._batch is not None
        self._batch.retract(rows[counts > 0], counts[counts > 0])

    def fill(self, rows: Ints, out: Mask) -> None:
        """`out` has a mask for each of `rows`. Those of `fill_ahead` are then ready too."""
        assert self._batch is not None
        self._batch.fill(rows, out)

    def fill_ahead(self, rows: Ints, sampled: Callable[[], Ints], out: Mask) -> None:
        """On a thread, wait for the rows' next tokens and fill the masks that follow those.

        Call `advance` as usual for the tokens that stand; the others are taken back.
        """
        assert self._batch is not None
        self._batch.fill_ahead(rows, sampled, out)

    def failure(self, key: int) -> str:
        """For the client, if a request's grammar is why its mask was empty."""
        state = self._states.get(key)
        return state.cursor.failure if state and state.cursor else ""

    def close(self) -> None:
        self._library.close()
        if self._batch is not None:
            self._batch.close()

    def _await(self, key: int, future: Future[Any]) -> None:
        def arrive(_future: Future[Any]) -> None:
            self._arrived.put(key)
            if waiting:
                self.on_arrival()

        self._states[key].awaited, waiting = future, not future.done()
        future.add_done_callback(arrive)

    def _proceed(self, key: int) -> bool:
        """Take what the request was waiting for. Returns whether it is now ready."""
        state = self._states[key]
        assert state.awaited is not None
        state.awaited.result()
        generated = np.frombuffer(state.job.tokens, np.int32)[state.job.prompt_length :]
        if len(generated) and state.cursor is None:
            replay = self._library.replay(state.job.tenant, self._cursor(state), generated.tolist())
            self._await(key, replay)
            return False
        state.awaited = None
        return True

    def _cursor(self, state: _State) -> Cursor:
        if state.cursor is None:
            state.cursor = Cursor(state.entry.future.result(), state.job)
        return state.cursor

    def _unbind(self, state: _State, *, keep: bool) -> None:
        if state.row is not None and self._batch is not None:
            self._batch.vacate(state.row, keep=keep)
            del self._holders[state.row]
            state.row = None
