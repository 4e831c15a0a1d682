"""An image as a gateway hands it to a worker: decoded, resized and tiled, but not normalized."""

from msgspec import Struct


class Image(Struct, frozen=True, array_like=True):
    """Its pixels travel apart from this, as bytes: RGB, [tiles, height, width, 3]."""

    digest: bytes  # the SHA-256 of its shape and its pixels
    shape: tuple[int, int, int]  # tiles, height, width
    # Of the prompt's tokens from `start` to `end`, each that is the model's image token takes the
    # vision tower's next output. The first and the last are such; others mark rows and tiles.
    start: int
    end: int
