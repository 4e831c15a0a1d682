"""Cuts long text into parts that can be tokenized apart, where that changes no id.

The usual byte-level tokenizers first split text with a pattern, and merge only within its matches.
In the patterns below no match has a space after a visible character, and none looks behind, so
text can be cut there.
"""

import json
import re
from typing import Any

from tokenizers import Tokenizer, normalizers

_PART_CHARACTERS = 2048
_BEFORE_SPACE = re.compile(r"(?= )(?<=\S)")
_PATTERNS = [  # of Llama 3, Granite and SmolLM3, and with single digits, of Qwen
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
]


def in_parts(text: str) -> list[str]:
    """The library needs less time for a long text in parts, and an eighth of the memory."""
    parts, start = [], 0
    while cut := _BEFORE_SPACE.search(text, start + _PART_CHARACTERS):
        parts.append(text[start : cut.start()])
        start = cut.start()
    return [*parts, text[start:]]


def splits_before_spaces(tokenizer: Tokenizer) -> bool:
    """Whether text cut between a visible character and a space keeps its ids."""
    added = tokenizer.get_added_tokens_decoder().values()
    if any(token.rstrip or " " in token.content for token in added):
        return False
    normalizer, splitter = tokenizer.normalizer, tokenizer.pre_tokenizer
    if splitter is None or not (normalizer is None or isinstance(normalizer, normalizers.NFC)):
        return False
    spec = json.loads(splitter.__getstate__())
    match spec.get("pretokenizers", [spec]):
        case [last] | [{"type": "Digits"}, last]:
            return _is_byte_level(last) and last["use_regex"] is True  # GPT-2's pattern
        case [{"type": "Split", "pattern": {"Regex": pattern}} as split, last]:
            keeps_matches = (split["behavior"], split["invert"]) in (
                ("Isolated", False),
                ("Removed", True),
            )
            return pattern in _PATTERNS and keeps_matches and _is_byte_level(last)
    return False


def _is_byte_level(step: dict[str, Any]) -> bool:
    return step["type"] == "ByteLevel" and not step["add_prefix_space"]
