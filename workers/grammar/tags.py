"""xgrammar's matchers, for clients' own EBNF and structural tags."""

import logging
import math
import re

import numpy as np

from trunkline.workers.grammar.backend import Compiled, Matcher
from trunkline.workers.grammar.native import load_xgrammar, new_compiler, new_matcher
from trunkline.workers.grammar.vocabulary import GrammarVocabulary, Mask

_BUDGET = re.compile(r'"max_tokens": ?\d')
_ROWS_PER_THREAD = 10  # a thread costs what so many masks do, so n² times this pay for n threads

log = logging.getLogger(__name__)


class TagBackend:
    def __init__(self, vocabulary: GrammarVocabulary, threads: int) -> None:
        self._native = native = load_xgrammar()
        info = native.TokenizerInfo.deserialize_json(vocabulary.xgrammar)
        self._compiler = new_compiler(native, info, threads)
        self._batches = [native.BatchGrammarMatcher(count + 1) for count in range(threads)]
        self._vocabulary = vocabulary

    def compile(self, source: str) -> Compiled:
        """Only for a grammar that has passed the sandbox."""
        native = self._compiler.compile_structural_tag(source)
        size = len(source) + native.memory_size_bytes()
        return Compiled(self, source, native, size, _BUDGET.search(source) is not None)

    def matcher(self, compiled: Compiled) -> Matcher:
        return new_matcher(self._native, compiled.native, (self._vocabulary.end,))

    def take(self, compiled: Compiled, matcher: Matcher, tokens: list[int]) -> int:
        if not compiled.counts_tokens:
            # In one call, since each must wait for the step loop to let go of the GIL.
            refused = self.accept([matcher] * len(tokens), tokens)
            if refused and (surplus := len(tokens) - refused[0] - len(refused)):
                matcher.rollback(surplus)
            return refused[0] if refused else len(tokens)
        for count, token in enumerate(tokens):
            self._notice_budgets([matcher])
            if self.accept([matcher], [token]):
                return count
        return len(tokens)

    def accept(self, matchers: list[Matcher], tokens: list[int]) -> list[int]:
        accepted = self._batches[0].batch_accept_token(matchers, tokens, False)
        return [k for k, fine in enumerate(accepted) if not fine] if 0 in accepted else []

    def fill(self, matchers: list[Matcher], out: Mask, indices: list[int]) -> list[int]:
        threads = min(math.isqrt(len(matchers) // _ROWS_PER_THREAD), len(self._batches)) or 1
        try:
            self._batches[threads - 1].batch_fill_next_token_bitmask(matchers, out, indices, False)
        except RuntimeError:
            if len(matchers) == 1:
                log.exception("A grammar's mask failed")
                return [0]
            return [k for k, at in enumerate(indices) if self.fill([matchers[k]], out, [at])]
        return []

    def roll_back(
        self, compiled: list[Compiled], matchers: list[Matcher], counts: list[int]
    ) -> None:
        self._batches[0].batch_rollback(matchers, counts)
        pairs = zip(compiled, matchers, strict=True)
        if counting := [matcher for grammar, matcher in pairs if grammar.counts_tokens]:
            self._notice_budgets(counting)

    def failure(self, matcher: Matcher) -> str:
        return ""

    def _notice_budgets(self, matchers: list[Matcher]) -> None:
        """xgrammar sees that a budget has run out only in a fill, and forgets it in a roll-back."""
        unused = np.empty((len(matchers), self._vocabulary.words), np.int32)
        self.fill(matchers, unused, list(range(len(matchers))))
