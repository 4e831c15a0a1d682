"""Compiles grammars on threads that tenants share fairly, and keeps the recent ones."""

import threading
from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from trunkline.protocol.constraints import Constraint
from trunkline.shared.fair_threads import FairThreads
from trunkline.shared.settings.structure import StructureSettings
from trunkline.workers.grammar.backend import Compiled
from trunkline.workers.grammar.cursor import Cursor
from trunkline.workers.grammar.lark import MAX_LEXER_STATES, LarkBackend
from trunkline.workers.grammar.sandbox import LARK, TAG, CompileSandbox
from trunkline.workers.grammar.tags import TagBackend
from trunkline.workers.grammar.vocabulary import GrammarVocabulary

# Within these a gateway's grammar takes milliseconds, and too little stack to need the sandbox.
_QUICK_CHARACTERS = 65536
_QUICK_OPTIONAL_PARTS = 1000  # a run of them takes quadratic time
# Matchers that share a lexer take turns, so a busy grammar is compiled several times.
_USERS_PER_COPY = 8
_COPIES_PER_THREAD = 4
_STATE_BYTES = 1024  # a lexer may grow by about one state for each token


class _Key(NamedTuple):
    tenant: str  # so that none can wear out another's lexer
    grammar: str
    lark: tuple[str, ...]
    copy: int


@dataclass(eq=False)
class Entry:
    key: _Key
    future: Future[list[Compiled]]
    users: int = 0
    tokens: int = 0  # that its past users wrote


class Library:
    """Called from the step loop alone, and never blocks it."""

    def __init__(
        self, model_folder: str, vocab_size: int, settings: StructureSettings, threads: int
    ) -> None:
        self._threads = threads
        self._sandbox = CompileSandbox(
            model_folder, vocab_size, min(threads, 4), settings.grammar_timeout
        )
        self._quick = FairThreads(4, 2, "grammar-compile")
        self._slow = FairThreads(8, 4, "grammar-sandbox")
        self._replaying = FairThreads(2, 2, "grammar-replay")
        self._used: dict[_Key, Entry] = {}
        self._idle: OrderedDict[_Key, tuple[Entry, int]] = OrderedDict()  # with their sizes
        self._room = settings.grammar_cache_mb * 2**20
        self._loading = threading.Lock()
        self._vocabulary: GrammarVocabulary | None = None
        self._lark: LarkBackend | None = None
        self._tags: TagBackend | None = None

    @property
    def vocabulary(self) -> GrammarVocabulary:
        """At hand once any grammar has compiled."""
        assert self._vocabulary is not None
        return self._vocabulary

    def warm_up(self) -> Future[object]:
        return self._slow.submit("", lambda: (self._lark_backend(), self._tag_backend()))

    def acquire(self, tenant: str, constraint: Constraint) -> Entry:
        """Follow it with `release`, once the request has ended."""
        quick = not constraint.grammar and all(map(_is_quick, constraint.lark))
        copies = self._threads * _COPIES_PER_THREAD if quick and self._threads > 1 else 1
        entry = None
        for copy in range(copies):
            key = _Key(tenant, constraint.grammar, constraint.lark, copy)
            other = self._used.get(key) or self._open(key, quick)
            entry = other if entry is None or other.users < entry.users else entry
            if entry.users < _USERS_PER_COPY:
                break
        assert entry is not None
        entry.users += 1
        return entry

    def release(self, entry: Entry, tokens: int) -> None:
        entry.users -= 1
        entry.tokens += tokens
        if entry.users:
            return
        del self._used[entry.key]
        if entry.future.cancel() or not entry.future.done() or entry.future.exception():
            return
        grown = min(entry.tokens, MAX_LEXER_STATES) * _STATE_BYTES * len(entry.key.lark)
        size = grown + sum(compiled.size for compiled in entry.future.result())
        self._idle[entry.key] = entry, size
        self._room -= size
        while self._room < 0:
            self._room += self._idle.popitem(last=False)[1][1]

    def replay(self, tenant: str, cursor: Cursor, tokens: list[int]) -> Future[None]:
        return self._replaying.submit(tenant, cursor.replay, tokens)

    def close(self) -> None:
        self._sandbox.close()
        for threads in (self._quick, self._slow, self._replaying):
            threads.close()

    def _open(self, key: _Key, quick: bool) -> Entry:
        if key in self._idle:
            entry, size = self._idle.pop(key)
            self._room += size
        else:
            threads = self._quick if quick else self._slow
            entry = Entry(key, threads.submit(key.tenant, self._compile, key))
        self._used[key] = entry
        return entry

    def _compile(self, key: _Key) -> list[Compiled]:
        grammars = []
        for source in key.lark:
            if not _is_quick(source):
                self._sandbox.check(LARK, source)
            grammars.append(self._lark_backend().compile(source))
        if key.grammar:
            self._sandbox.check(TAG, key.grammar)
            grammars.append(self._tag_backend().compile(key.grammar))
        return grammars

    def _lark_backend(self) -> LarkBackend:
        with self._loading:
            self._vocabulary = self._vocabulary or self._sandbox.vocabulary()
            self._lark = self._lark or LarkBackend(self._vocabulary, self._threads)
            return self._lark

    def _tag_backend(self) -> TagBackend:
        with self._loading:
            self._vocabulary = self._vocabulary or self._sandbox.vocabulary()
            self._tags = self._tags or TagBackend(self._vocabulary, min(self._threads, 4))
            return self._tags


def _is_quick(source: str) -> bool:
    return len(source) <= _QUICK_CHARACTERS and source.count("{0,") <= _QUICK_OPTIONAL_PARTS
