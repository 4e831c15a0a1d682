"""Sets of characters, as sorted and disjoint ranges of code points."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

LAST = 0x10FFFF

Chars = tuple[tuple[int, int], ...]  # both ends included
EVERY: Chars = ((0, 0xD7FF), (0xE000, LAST))  # a surrogate is no character


class Numerals(NamedTuple):
    """`start`, a digit from `first` to `last`, and then any `free` digits."""

    start: str
    first: int
    last: int
    free: int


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


def common(first: Chars, second: Chars) -> Chars:
    return without(first, complement(second))


def class_regex(chars: Chars) -> str:
    """In the syntax of Rust's `regex`."""
    ranges = (_point(a) if a == b else f"{_point(a)}-{_point(b)}" for a, b in chars)
    return f"[{''.join(ranges)}]"


def numerals(low: int, high: int, width: int, base: int = 10) -> Iterator[Numerals]:
    """The numbers from `low` to `high`, written with `width` digits, in a few runs."""
    while low <= high:
        free, size = 0, 1
        while free < width - 1 and low % (size * base) == 0 and low + size * base - 1 <= high:
            free, size = free + 1, size * base
        start, first = divmod(low // size, base)
        last = min(base - 1, first + (high + 1 - low) // size - 1)
        length = width - free - 1
        written = format(start, f"0{length}{'x' if base == 16 else 'd'}") if length else ""
        yield Numerals(written, first, last, free)
        low += (last - first + 1) * size


def _point(code: int) -> str:
    return chr(code) if code < 0x80 and chr(code).isalnum() else f"\\x{{{code:x}}}"
