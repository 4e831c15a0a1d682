"""A prompt's text and ids, cut alike, and where its messages lie in them."""

from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

from trunkline.gateway.images.marks import MARK, has_mark
from trunkline.gateway.prompt.placeholders import Span
from trunkline.gateway.prompt.tokens import ID_BYTES
from trunkline.gateway.request import Conversation


class Segments(NamedTuple):
    texts: list[str]
    pieces: list[bytes]  # the packed ids of each
    images: tuple[Span, ...]

    def first_turn(self, conversation: Conversation) -> tuple[int, int]:
        """The token counts before and through the segment that ends with the first user message.

        If that has images, they are the counts before it and through its first image, so that
        questions about one picture go to one worker.
        """
        question = next((m.content.strip() for m in conversation.messages if m.role == "user"), "")
        # The template's own preamble is no sign that two requests belong together.
        has_system = bool(conversation.tools) or conversation.messages[0].role != "user"
        if self.images and (found := MARK.search(question)):
            span = self._span(int(found[1]))
            before = self._before(question[: found.start()].strip(), span.start)
            return before if has_system else 0, span.end
        before = 0
        for text, piece in zip(self.texts, self.pieces, strict=True):
            through = before + len(piece) // ID_BYTES
            if question and text.rstrip().endswith(question):
                return before if has_system else 0, through
            before = through
        return 0, 0

    def last_question(self, conversation: Conversation) -> int:
        """The token count through the segment that ends with the last user message."""
        asked = (m.content.strip() for m in reversed(conversation.messages) if m.role == "user")
        question = next(asked, "")
        if self.images and has_mark(question):
            *_, index, question = MARK.split(question)
            if not (question := question.strip()):
                return self._span(int(index)).end
        for count in range(len(self.texts) if question else 0, 0, -1):
            if self.texts[count - 1].rstrip().endswith(question):
                return sum(map(len, self.pieces[:count])) // ID_BYTES
        return 0

    def _span(self, image: int) -> Span:
        return next(span for span in self.images if span.image == image)

    def _before(self, text: str, end: int) -> int:
        """The token count before the last segment with `text` in the first `end` tokens."""
        starts = [0, *accumulate(len(piece) // ID_BYTES for piece in self.pieces)]
        earlier = range(bisect_right(starts, end) - 2, -1, -1)
        return next((starts[k] for k in earlier if text in self.texts[k]), 0)
