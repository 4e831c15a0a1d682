"""One answer's place in its grammars."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trunkline.protocol.wire import Job
from trunkline.workers.grammar.backend import Compiled, CompileError, Matcher
from trunkline.workers.grammar.vocabulary import GrammarVocabulary, Mask

_LEXER_FAILED = "lexer error"  # perhaps through another request that shares it
DEAD_END = "The grammar allows no token after this answer's text so far."


@dataclass(slots=True)
class Track:
    """The place in one of the grammars."""

    compiled: Compiled
    origin: Any  # what `compiled` held when the matcher was made
    matcher: Matcher
    behind: int = 0  # the answer's latest tokens, if it has left this grammar

    @classmethod
    def start(cls, compiled: Compiled) -> "Track":
        return cls(compiled, compiled.native, compiled.backend.matcher(compiled))

    def catch_up(self, tokens: list[int]) -> None:
        unread = tokens[len(tokens) - self.behind :]
        self.behind -= self.compiled.backend.take(self.compiled, self.matcher, unread)

    def renew(self, tokens: list[int]) -> None:
        """Start over with a new lexer, which has no states but those that these tokens need."""
        compiled = self.compiled
        if self.origin is compiled.native:
            compiled.native = compiled.backend.compile(compiled.source).native
        self.origin, self.matcher = compiled.native, compiled.backend.matcher(compiled)
        self.behind = len(tokens)
        self.catch_up(tokens)


class Cursor:
    def __init__(self, grammars: list[Compiled], job: Job) -> None:
        assert job.constraint is not None
        self.tenant = job.tenant
        self.tracks = list(map(Track.start, grammars))
        self.tokens: list[int] = []
        self.stop_ids = frozenset(job.sampling.stop_token_ids)
        self.special_ids = job.constraint.special_ids
        self.budget = job.constraint.budget
        self.failure = ""  # for the client, once the answer cannot go on
        self._answered_at: int | None = None  # with so many tokens, the budget was seen to be over

    def replay(self, tokens: list[int]) -> None:
        self.tokens = tokens
        for track in self.tracks:
            track.behind = len(tokens)
            track.catch_up(tokens)
            if track.compiled.backend.failure(track.matcher).startswith(_LEXER_FAILED):
                track.renew(tokens)
        if all(track.behind for track in self.tracks):
            raise CompileError("The tokens generated so far do not obey the grammar.")

    def read(self, token: int) -> None:
        self.tokens.append(token)
        for track in self.tracks:
            track.behind += 1
            if track.behind == 1 and token not in self.stop_ids:
                track.catch_up(self.tokens)

    def fill(self, out: Mask) -> None:
        """The slow way, for one answer. `out` is [1, words]."""
        out[:] = 0
        own, excess = np.empty_like(out), ""
        for track in self.tracks:
            backend = track.compiled.backend
            for last_try in (False, True):
                if not track.behind and not backend.fill([track.matcher], own, [0]):
                    out |= own
                    break
                if not (reason := backend.failure(track.matcher)):
                    break
                if last_try or not reason.startswith(_LEXER_FAILED):
                    excess = reason
                    break
                track.renew(self.tokens)
        if excess:
            self.failure = f"The grammar is too complex to follow here ({excess}); simplify it."
        elif not out.any():
            self.failure = DEAD_END

    def forget(self, count: int) -> list[tuple[Track, int]]:
        """Returns the tracks whose matchers the caller must roll back, and by how many tokens."""
        del self.tokens[-count:]
        if self._answered_at is not None and self._answered_at > len(self.tokens):
            self._answered_at = None
        ahead = [(track, count - track.behind) for track in self.tracks if track.behind < count]
        for track in self.tracks:
            track.behind = max(track.behind - count, 0)
        return ahead

    def end_reasoning(self, out: Mask, vocabulary: GrammarVocabulary) -> None:
        """If the budget has run out, leave only the tokens that close the reasoning."""
        budget = self.budget
        if budget is None or len(self.tokens) < budget.tokens or self._answered_at is not None:
            return
        pieces = [vocabulary.tokens[token] for token in self.tokens]
        text, opening, closing = b"".join(pieces), budget.opening.encode(), budget.closing.encode()
        start = text.find(opening)
        if start < 0 or text[:start].decode(errors="replace").strip():
            if not opening.startswith(text.decode(errors="ignore").lstrip().encode()):
                self._answered_at = len(pieces)
            return
        start += len(opening)
        if closing in text[start:]:
            self._answered_at = len(pieces)
        elif sum(map(len, pieces[: len(pieces) - budget.tokens])) >= start:
            begun = max(k for k in range(len(closing)) if text.endswith(closing[:k], start))
            allowed = out & vocabulary.mask(vocabulary.starts_of(closing[begun:]))
            if not allowed.any():  # a character must be finished first
                rests = (vocabulary.starts_of(bytes([byte])) for byte in range(0x80, 0xC0))
                allowed = out & vocabulary.mask(id_ for ids in rests for id_ in ids)
            if allowed.any():
                out[:] = allowed
