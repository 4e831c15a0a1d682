"""xgrammar's matchers, a batch at a time. Importing it takes seconds, so a thread does that.

Its Python wrappers cost 2 us for each row while they hold the GIL, which no thread can hide, so
this module keeps the native handles. Their calls release the GIL.
"""

from typing import Any

import numpy as np
import xgrammar
from numpy.typing import NDArray

from workers.grammar.trials import Vocabulary

_RULE_CACHE_BYTES = 96 * 2**20  # xgrammar's own, by which grammars share their rules' masks

Compiled = Any
Matcher = Any


class Matchers:
    def __init__(self, vocabulary: Vocabulary, threads: int) -> None:
        info = xgrammar.TokenizerInfo.deserialize_json(vocabulary.info)
        self._compiler = xgrammar.GrammarCompiler(
            info, max_threads=threads, cache_limit_bytes=_RULE_CACHE_BYTES
        )
        self._batch = xgrammar.BatchGrammarMatcher(max_threads=1)._handle
        self._size: int = info.vocab_size

        # Special tokens are text to xgrammar, so that a grammar can ask for one. The others are
        # cleared from the few words of a mask that hold any, as are the bits past the vocabulary.
        cleared = self._bits([*vocabulary.special, *range(self._size, self._size + 32)])
        self.special_words = np.flatnonzero(cleared)
        self._ordinary = ~cleared[self.special_words]

        # xgrammar's negated classes admit the three bytes of a surrogate, which are no character.
        self.leads_surrogate = np.zeros(self._size, np.bool_)
        self.leads_surrogate[vocabulary.surrogate_leads] = True
        self.no_surrogate = ~self._bits(vocabulary.surrogate_rests)

    def compile(self, source: str) -> Compiled:
        """Only for a grammar that has passed its trial."""
        return self._compiler.compile_structural_tag(source)

    def new(self, compiled: Compiled, stop_ids: tuple[int, ...]) -> Matcher:
        return xgrammar.GrammarMatcher(
            compiled, override_stop_tokens=list(stop_ids) or None
        )._handle

    def sparing(self, ids: tuple[int, ...]) -> NDArray[np.int32]:
        """What to AND into `special_words`, so that of the special tokens only `ids` remain."""
        return self._ordinary | self._bits(ids)[self.special_words]

    def accept(self, matchers: list[Matcher], tokens: list[int]) -> list[int]:
        """Returns the positions of the tokens that were not accepted."""
        accepted = self._batch.batch_accept_token(matchers, tokens, False)
        return [k for k, fine in enumerate(accepted) if not fine] if 0 in accepted else []

    def fill(self, matchers: list[Matcher], out: NDArray[np.int32]) -> None:
        self._batch.batch_fill_next_token_bitmask(matchers, out, None, False)

    def _bits(self, ids: list[int] | tuple[int, ...]) -> NDArray[np.int32]:
        words = np.zeros(-(-self._size // 32), np.uint32)
        for id_ in ids:
            if 0 <= id_ < 32 * len(words):
                words[id_ // 32] |= 1 << id_ % 32
        return words.view(np.int32)
