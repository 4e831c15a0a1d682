"""Puts a request's images into its prompt, as the model's processor would."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from trunkline.gateway.errors import ApiError
from trunkline.gateway.images.marks import MARK, mark
from trunkline.gateway.images.processors.base import Layout, Processor
from trunkline.gateway.prompt.tokens import ID_BYTES
from trunkline.gateway.request import ImageSource


class Span(NamedTuple):
    """An image in a prompt. Its bounds are as in `protocol.images.Image`."""

    image: int  # its index among the request's
    start: int
    end: int


class Placeholders:
    """Only an image's first token is tokenized with the text, so a thousand cost no more."""

    def __init__(self, processor: Processor, tokenizer: Tokenizer) -> None:
        self._placeholder, self._token = processor.placeholder, processor.image_token
        self._tokenizer = tokenizer

    def marked(self, text: str, sources: Sequence[ImageSource]) -> str:
        """For a client that has rendered the template itself."""
        first, *rest = text.split(self._placeholder, len(sources) + 1)
        if len(rest) != len(sources):
            raise ApiError(
                f"`prompt` must hold {self._placeholder} once for each of its {len(sources):,} "
                f"images, and has it {text.count(self._placeholder):,} times.",
                param="prompt",
            )
        return first + "".join(mark(index) + after for index, after in enumerate(rest))

    def opened(
        self, text: str, sources: Sequence[ImageSource], layouts: Sequence[Layout]
    ) -> tuple[str, dict[int, int]]:
        """The text with each image as one image token, and the images by that token's offset."""
        first, *rest = MARK.split(text)
        order = [int(index) for index in rest[::2]]
        if sorted(order) != list(range(len(sources))):
            lost = min(set(range(len(sources))) - set(order), default=0)
            raise ApiError(
                f"The model's chat template loses or repeats the image `{sources[lost].field}`.",
                param=sources[lost].field,
            )
        parts, length, places = [first], len(first), {}
        for index, following in zip(order, rest[1::2], strict=True):
            before = layouts[index].text.partition(self._token)[0]
            after = layouts[index].text.rpartition(self._token)[2]
            places[length + len(before)] = index
            parts.append(before + self._token + after + following)
            length += len(parts[-1])
        return "".join(parts), places

    def fill(
        self,
        segments: list[str],
        pieces: list[bytes],
        places: dict[int, int],
        layouts: Sequence[Layout],
    ) -> tuple[Span, ...]:
        """Add the rest of each image's ids to `pieces`. A segment begins at each of `places`."""
        spans, offset, count = [], 0, 0
        for k, segment in enumerate(segments):
            if (index := places.get(offset)) is not None:
                ids = self._ids(layouts[index])
                pieces[k] = ids + pieces[k][ID_BYTES:]
                spans.append(Span(index, count, count + len(ids) // ID_BYTES))
            offset += len(segment)
            count += len(pieces[k]) // ID_BYTES
        return tuple(spans)

    def _ids(self, layout: Layout) -> bytes:
        """From its first image token to its last."""
        gaps = [*layout.text.split(self._token)[1:-1], ""]
        ids = {
            gap: array("i", self._tokenizer.encode(self._token + gap, add_special_tokens=False).ids)
            for gap in set(gaps)
        }
        return b"".join(map(ids.__getitem__, gaps))
