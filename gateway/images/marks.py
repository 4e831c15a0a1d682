"""The marks that stand for a request's images in its text, from its dialect to its tokens.

A message with images is thus still one string, which a history's folding may join, wrap or move.
"""

import re
import secrets

from trunkline.gateway.request import ImageSource

# No client can spell these. They are digits, which no template or escaping changes.
_SECRET = str(10**31 + secrets.randbelow(10**31))
HIDDEN = "9" + _SECRET[:0:-1]  # for a placeholder that a client's text spells, while it is rendered
MARK = re.compile(rf"{_SECRET}(\d{{7}})")


def mark(index: int) -> str:
    return f"{_SECRET}{index:07}"


def has_mark(text: str) -> bool:
    return _SECRET in text


def split_at_marks(text: str) -> tuple[str, list[tuple[str, str]]]:
    """The text before the first mark, and each mark with the text after it.

    Line breaks join a message's parts, and belong only between two texts.
    """
    pieces = MARK.split(text)
    for k in range(1, len(pieces), 2):
        pieces[k - 1] = pieces[k - 1].removesuffix("\n")
        pieces[k + 1] = pieces[k + 1].removeprefix("\n")
    marks = (_SECRET + index for index in pieces[1::2])
    return pieces[0], list(zip(marks, pieces[2::2], strict=True))


def without_marks(text: str) -> str:
    return MARK.sub("[image]", text).replace(HIDDEN, "")


class ImageSources(list[ImageSource]):
    def add(self, source: ImageSource) -> str:
        """Returns the text of its part."""
        self.append(source)
        return mark(len(self) - 1)
