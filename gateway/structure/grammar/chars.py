"""Sets of characters, as sorted and disjoint ranges of code points."""

from collections.abc import Iterable

LAST = 0x10FFFF

Chars = tuple[tuple[int, int], ...]  # both ends included


def merged(ranges: Iterable[tuple[int, int]]) -> Chars:
    result: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if result and low <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(high, result[-1][1])
        else:
            result.append((low, high))
    return tuple(result)


def chars_of(text: str) -> Chars:
    return merged((ord(character), ord(character)) for character in text)


def complement(chars: Chars) -> Chars:
    lows = [0, *(high + 1 for _, high in chars)]
    highs = [*(low - 1 for low, _ in chars), LAST]
    return tuple((low, high) for low, high in zip(lows, highs, strict=True) if low <= high)


def without(chars: Chars, others: Chars) -> Chars:
    return complement(merged(complement(chars) + others))


def has(chars: Chars, character: str) -> bool:
    return any(low <= ord(character) <= high for low, high in chars)
