"""Real English for prompts: the prose of Python's language reference, which ships with Python."""

import functools
import random
import re
from collections import Counter
from pydoc_data.topics import topics

# A word, a number or a run of marks. Common tokenizers make about one token of each, which lets a
# client hit a length without knowing the server's.
_PIECE = re.compile(r" ?(?:[A-Za-z]{1,12}|\d|[^A-Za-z\d ]{1,2})")
_PLAIN = re.compile(r"[A-Z][A-Za-z\d ,.;:()’-]+[.:]")
_OPENING_WORDS = 3


def prose(rng: random.Random, tokens: int) -> str:
    """A passage of about that length. It opens with random words, so no two share a prefix."""
    pieces, words = _pieces(), common_words()
    opening = rng.choices(words, k=min(tokens, _OPENING_WORDS))
    start, rest = rng.randrange(len(pieces)), tokens - len(opening)
    while not pieces[start].startswith(" "):
        start -= 1
    passage = pieces[start : start + rest]
    while len(passage) < rest:
        passage += pieces[: rest - len(passage)]
    return " ".join(opening) + "".join(passage)


@functools.cache
def common_words() -> tuple[str, ...]:
    counts = Counter(piece[1:] for piece in _pieces() if re.fullmatch(" [a-z]{2,9}", piece))
    return tuple(word for word, _ in counts.most_common(1000))


@functools.cache
def _pieces() -> tuple[str, ...]:
    """Each sentence once, without markup, and none of the code, tables and grammar."""
    sentences: dict[str, None] = {}
    for name in sorted(topics):
        for paragraph in re.sub(r'["*“”]|\(\)', "", topics[name]).split("\n\n"):
            found = re.split(r"(?<=\.) (?=[A-Z])", " ".join(paragraph.split()))
            sentences |= dict.fromkeys(filter(_PLAIN.fullmatch, found))
    return tuple(_PIECE.findall(" " + " ".join(sentences)))
