"""The tokens as grammars see them, and masks of some of them."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.int32]  # [ceil(vocab / 32)], or rows of those; a set bit allows its token


class GrammarVocabulary(msgspec.Struct, dict=True):
    """Read by the helper, since parsing a tokenizer holds the GIL for a second."""

    tokens: list[bytes]  # a special one is its text here, so that a grammar can ask for it
    special: list[int]
    end: int  # one that no text holds. In a matcher's mask it says that the answer may end
    xgrammar: str  # its description of the same, serialized
    surrogate_leads: list[int]  # tokens that end with the byte 0xED
    surrogate_rests: list[int]  # tokens whose first byte would make a surrogate of that

    @property
    def words(self) -> int:
        return -(-len(self.tokens) // 32)

    def mask(self, ids: Iterable[int]) -> Mask:
        bits = np.zeros(32 * self.words, np.bool_)
        bits[[id_ for id_ in ids if 0 <= id_ < len(bits)]] = True
        return np.packbits(bits, bitorder="little").view(np.int32)

    def starts_of(self, text: bytes) -> list[int]:
        """The tokens that `text` may begin with."""
        return [id_ for end in range(len(text)) for id_ in self._ids.get(text[: end + 1], ())]

    @cached_property
    def _ids(self) -> dict[bytes, list[int]]:
        ids = defaultdict(list)
        for id_, data in enumerate(self.tokens):
            ids[data].append(id_)
        return ids
