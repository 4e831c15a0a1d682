"""Seeded JPEGs that cost as much to send and to decode as photographs do."""

import base64
import functools
import random
from io import BytesIO

from PIL import Image

_MARGIN = 256


def new_picture(rng: random.Random, side: int) -> str:
    """A data URL. Its first pixels are its own, so no cache holds any part of its prompt."""
    left, top = rng.randrange(_MARGIN), rng.randrange(_MARGIN)
    image = _scene(side + _MARGIN).crop((left, top, left + side, top + side))
    image.paste(_noise(rng, 16))
    image.save(file := BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


@functools.cache
def _scene(side: int) -> Image.Image:
    """Blurs of colour, with finer detail and grain on them."""
    rng = random.Random(0)
    coarse, fine = (_noise(rng, cells).resize((side, side)) for cells in (12, side // 6 + 1))
    return Image.blend(Image.blend(coarse, fine, 0.3), _noise(rng, side), 0.06)


def _noise(rng: random.Random, side: int) -> Image.Image:
    return Image.frombytes("RGB", (side, side), rng.randbytes(3 * side * side))
