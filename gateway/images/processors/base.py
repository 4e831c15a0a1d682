"""What a family's image processor does. Its fields are those of the checkpoint's configs."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct
from PIL import Image

Positive = Annotated[int, Meta(ge=1)]


class Layout(Struct, frozen=True):
    """What becomes of an image of some size."""

    shape: tuple[int, int, int]  # tiles, height, width
    text: str  # stands in the prompt for the placeholder, with an image token for each output


class Edges(Struct, frozen=True):
    """The `size` of a config. Each family reads some of these, in its own way."""

    height: Positive | None = None
    width: Positive | None = None
    shortest_edge: Positive | None = None
    longest_edge: Positive | None = None


class Processor(Struct, frozen=True, kw_only=True):
    placeholder: ClassVar[str]  # what a chat template writes for an image
    around: ClassVar[tuple[str, str]] = "", ""  # and what it writes before and after that
    image_token: ClassVar[str]
    adjustable: ClassVar[tuple[str, ...]] = ()  # fields that may change under the same tower

    resample: Image.Resampling = Image.Resampling.BICUBIC

    @classmethod
    def completed(cls, fields: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
        """The fields of the processor's configs, with those that follow from config.json."""
        return fields

    def layout(self, height: int, width: int) -> Layout:
        raise NotImplementedError

    def tiles(self, image: Image.Image, layout: Layout) -> list[Image.Image]:
        return [self.resized(image, *layout.shape[1:])]

    def resized(self, image: Image.Image, height: int, width: int) -> Image.Image:
        same = image.size == (width, height)  # Pillow would copy it
        return image if same else image.resize((width, height), self.resample)
