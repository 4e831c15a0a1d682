"""Terminals for free text, which ends only at certain words."""

from collections import defaultdict
from collections.abc import Collection

from trunkline.gateway.structure.grammar.chars import EVERY, chars_of, class_regex, without
from trunkline.gateway.structure.grammar.rules import Rules, literal

ANY_TEXT = "/(?s:.*)/"
NOTHING = '("a" & "b")'
_ANY_BYTES = f"~{NOTHING}"  # under a negation, far cheaper for llguidance than `ANY_TEXT`


def lacking(terminal: str, words: Collection[str], rules: Rules) -> str:
    """The terminal's texts that hold no such word."""
    listed = rules.any_of(map(literal, words))
    return rules.terminal(f"{terminal} & ~({_ANY_BYTES} {listed} {_ANY_BYTES})")


def text_without(words: Collection[str], rules: Rules) -> str:
    """Any text, also none, that holds no such word."""
    if not words:
        return rules.terminal(ANY_TEXT)
    rests = defaultdict(list)
    for word in words:
        rests[word[0]].append(literal(word[1:]))
    if not _apart(words):
        return lacking(ANY_TEXT, words, rules)
    # llguidance admits most tokens at once, in a twentieth of the time, where what is left of a
    # terminal starts with a repeated class.
    plain = rules.terminal(f"/{class_regex(without(EVERY, chars_of(''.join(rests))))}*/")
    pieces = (
        f"{literal(first)} ({plain} & ~({rules.any_of(others)} {ANY_TEXT}))"
        for first, others in rests.items()
    )
    return rules.terminal(f"{plain} ({' | '.join(pieces)})*")


def texts_through(ends: Collection[str], rules: Rules, others: Collection[str] = ()) -> list[str]:
    """For each end, the texts that finish with it, and hold no end and none of `others` before."""
    words = [*ends, *others]
    if _apart(words):
        before = text_without(words, rules)
        return [rules.terminal(f"{before} {literal(end)}") for end in ends]
    befores = (lacking(rules.terminal(f"{ANY_TEXT} {literal(e[:-1])}"), words, rules) for e in ends)
    return [rules.terminal(f"{b} {literal(e[-1])}") for b, e in zip(befores, ends, strict=True)]


def _apart(words: Collection[str]) -> bool:
    """Whether no word can begin inside another."""
    firsts = {word[0] for word in words}
    return all(firsts.isdisjoint(word[1:]) for word in words)
