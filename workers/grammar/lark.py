"""llguidance's matchers, for the grammars that a gateway writes."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from trunkline.workers.grammar.backend import Compiled, CompileError
from trunkline.workers.grammar.vocabulary import GrammarVocabulary, Mask

# Left to itself it would allow only one way to split a fixed text into tokens.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# Sets of tokens that a mask takes whole where a terminal repeats a class that has them all: those
# of a JSON string, and those of free text, which may end at markup.
_TEXT = r'[^"\\\x00-\x1f\x7f<\[{]'
_SLICES = [r'[^"\\\x00-\x1f\x7f]+', _TEXT + "+", _TEXT + "{1,30}", _TEXT + "{1,10}"]
MAX_LEXER_STATES = 50_000  # of about a kilobyte
_SHALLOW_RULES = 500  # the compiler recurses through the rules, at some kilobytes each
STACK_BYTES = 64 * 2**20


def new_matcher(tokenizer: LLTokenizer, source: str, stack: int = STACK_BYTES) -> LLMatcher:
    def compile_() -> LLMatcher:
        limits = LLParserLimits(
            max_items_in_row=20_000,
            initial_lexer_fuel=10_000_000,
            step_lexer_fuel=500_000,
            step_max_items=200_000,
            max_lexer_states=MAX_LEXER_STATES,
            precompute_large_lexemes=False,
            verbose_errors=False,
        )
        return LLMatcher(tokenizer, _OPTIONS + source, log_level=0, limits=limits)

    if source.count("\n") <= _SHALLOW_RULES:
        matcher = compile_()
    else:
        with ThreadPoolExecutor(1, "grammar-deep") as thread:
            with _stack_size:
                usual = threading.stack_size(stack)
                compiling = thread.submit(compile_)
                threading.stack_size(usual)
            matcher = compiling.result()
    matcher.compute_bitmask()  # which its copies then have at hand
    if matcher.is_error():
        raise CompileError(f"The grammar does not compile: {_reason(matcher)}")
    return matcher


_stack_size = threading.Lock()


class LarkBackend:
    """The matchers of one `Compiled` share the states of its lexer, which grow as they are needed,
    and a lock on them."""

    def __init__(self, vocabulary: GrammarVocabulary, threads: int) -> None:
        tokens: Any = SimpleNamespace(
            is_tokenizer_wrapper=True,
            tokens=vocabulary.tokens,
            eos_token_id=vocabulary.end,
            bos_token_id=None,
            special_token_ids=[],
        )
        self._tokenizer = LLTokenizer(tokens, slices=_SLICES)
        self._executor = LLExecutor(threads)
        self._words = vocabulary.words

    def compile(self, source: str) -> Compiled:
        return Compiled(
            self, source, new_matcher(self._tokenizer, source), 2**18 + 40 * len(source)
        )

    def matcher(self, compiled: Compiled) -> LLMatcher:
        first: LLMatcher = compiled.native
        return first.deep_copy()

    def take(self, compiled: Compiled, matcher: LLMatcher, tokens: list[int]) -> int:
        # In pieces, since the call holds the GIL.
        for start in range(0, len(tokens), 256):
            piece = tokens[start : start + 256]
            if (taken := matcher.try_consume_tokens(piece)) < len(piece):
                matcher.compute_bitmask()  # only this tells it that the lexer has failed, if it has
                return start + taken
        return len(tokens)

    def accept(self, matchers: list[LLMatcher], tokens: list[int]) -> list[int]:
        accepted = self._executor.consume_token_par(list(zip(matchers, tokens, strict=True)))
        return [] if all(accepted) else [k for k, fine in enumerate(accepted) if not fine]

    def fill(self, matchers: list[LLMatcher], out: Mask, indices: list[int]) -> list[int]:
        assert out.flags.c_contiguous and out.shape[1] == self._words
        pairs = list(zip(matchers, indices, strict=True))
        self._executor.unsafe_compute_mask_ptr(pairs, out.ctypes.data, 4 * self._words, len(out))
        if not any(map(LLMatcher.is_error, matchers)):
            return []
        return [k for k, matcher in enumerate(matchers) if matcher.is_error()]

    def roll_back(
        self, compiled: list[Compiled], matchers: list[LLMatcher], counts: list[int]
    ) -> None:
        for matcher, count in zip(matchers, counts, strict=True):
            matcher.rollback(count)
        # A matcher keeps its last mask by lexer state and depth, which other tokens may reach too.
        unused = np.empty((len(matchers), self._words), np.int32)
        self.fill(matchers, unused, list(range(len(matchers))))

    def failure(self, matcher: LLMatcher) -> str:
        reason = _reason(matcher)
        return reason if re.search("(lexer|parser) error|row has", reason) else ""


def _reason(matcher: LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0][:400]
