"""Compiles each grammar once and keeps the recent ones; replays tokens. All of it on threads."""

import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from shared.settings.structure import StructureSettings
from workers.grammar.matchers import Matchers
from workers.grammar.native import Compiled, Matcher
from workers.grammar.trials import CompileError, Trials

_COMPILES_AT_ONCE = 8
_THREADS_PER_COMPILE = 4


@dataclass
class _Entry:
    future: Future[Compiled]
    users: int = 0  # requests that wait for it
    size: int = 0  # known once it has compiled


class Library:
    """Called from the step loop alone, and never blocks it."""

    def __init__(
        self, model_folder: str, vocab_size: int, settings: StructureSettings, threads: int
    ) -> None:
        self._threads = min(threads, _THREADS_PER_COMPILE)
        self._trials = Trials(model_folder, vocab_size, self._threads, settings.grammar_timeout)
        self._compiling = ThreadPoolExecutor(_COMPILES_AT_ONCE, "grammar-compile")
        self._replaying = ThreadPoolExecutor(2, "grammar-replay")
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._room = settings.grammar_cache_mb * 2**20
        self._loading = threading.Lock()
        self._matchers: Matchers | None = None

    @property
    def matchers(self) -> Matchers:
        """At hand once any grammar has compiled."""
        return self._matchers or self._load()

    def warm_up(self) -> Future[Matchers]:
        return self._compiling.submit(self._load)

    def acquire(self, source: str) -> Future[Compiled]:
        """Follow it with `release`, once the future is done or no longer wanted."""
        entry = self._entries.get(source)
        if entry is None:
            entry = self._entries[source] = _Entry(self._compiling.submit(self._compile, source))
        self._entries.move_to_end(source)
        entry.users += 1
        return entry.future

    def release(self, source: str) -> None:
        entry = self._entries[source]
        entry.users -= 1
        if entry.users or entry.size:
            return
        if not entry.future.done() or entry.future.exception():
            entry.future.cancel()
            del self._entries[source]
            return
        entry.size = len(source) + entry.future.result().memory_size_bytes()
        self._room -= entry.size
        for old in list(self._entries) if self._room < 0 else ():
            if self._room < 0 and not self._entries[old].users:
                self._room += self._entries.pop(old).size

    def replay(self, matcher: Matcher, tokens: list[int], budget: int | None) -> Future[None]:
        return self._replaying.submit(self._replay, matcher, tokens, budget)

    def close(self) -> None:
        self._trials.close()
        self._compiling.shutdown(wait=False, cancel_futures=True)
        self._replaying.shutdown(wait=False, cancel_futures=True)

    def _load(self) -> Matchers:
        with self._loading:
            if self._matchers is None:
                self._matchers = Matchers(self._trials.vocabulary(), self._threads)
            return self._matchers

    def _compile(self, source: str) -> Compiled:
        matchers = self.matchers
        self._trials.check(source)
        return matchers.compile(source)

    def _replay(self, matcher: Matcher, tokens: list[int], budget: int | None) -> None:
        if not self.matchers.replay(matcher, tokens, budget):
            raise CompileError("The tokens generated so far do not obey the grammar.")
