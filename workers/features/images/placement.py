"""Where a job's images lie among its tokens, and whether this worker can take them."""

import hashlib
from dataclasses import dataclass

import msgspec
import numpy as np

from trunkline.protocol.images import Image
from trunkline.protocol.wire import Job
from trunkline.workers.models.vision.interface import Tower
from trunkline.workers.scheduler.groups import DIGEST_BYTES
from trunkline.workers.scheduler.plan import Ints


@dataclass(frozen=True, slots=True, eq=False)
class Placed:
    image: Image
    key: bytes  # of its pixels and outputs. It covers the cache salt, as a page's hash does
    positions: Ints  # of the tokens that take its outputs
    shifts: tuple[int, int]  # of RoPE's positions, in the text before it and after it

    @property
    def tiles(self) -> int:
        return self.image.shape[0]

    @property
    def tile_outputs(self) -> int:
        return len(self.positions) // self.tiles

    @property
    def nbytes(self) -> int:
        tiles, height, width = self.image.shape
        return tiles * height * width * 3


def place_images(job: Job, tower: Tower, most_patches: int, step_tokens: int) -> list[Placed]:
    """Raises ValueError, so that a faulty gateway cannot make a kernel read out of bounds."""
    prompt = np.frombuffer(job.tokens, np.int32)[: job.prompt_length]
    placed, shift, free_from = [], 0, 0
    for number, image in enumerate(job.images, 1):
        try:
            if not free_from <= image.start < image.end <= len(prompt):
                raise ValueError("it does not lie in the prompt, after the one before it")
            positions = _positions(image, prompt, tower)
            _check_size(image, tower, most_patches, step_tokens)
        except ValueError as error:
            raise ValueError(f"Image {number} cannot be used: {error}.") from None
        named = msgspec.msgpack.encode((job.cache_salt, image.digest, image.shape))
        spared = len(positions) - tower.mrope.extent(image.shape) if tower.mrope else 0
        shifts = shift, shift - spared
        placed.append(Placed(image, hashlib.sha256(named).digest(), positions, shifts))
        shift, free_from = shift - spared, image.end
    return placed


def _positions(image: Image, prompt: Ints, tower: Tower) -> Ints:
    if len(image.digest) != DIGEST_BYTES:
        raise ValueError("its digest is no SHA-256")
    tower.check(image.shape)
    own, outputs = prompt[image.start : image.end] == tower.image_token, tower.outputs(image.shape)
    if own.sum() != outputs or not (own[0] and own[-1]):
        raise ValueError(f"its tokens do not match the vision tower's {outputs:,} outputs")
    if (tower.mrope or tower.two_way != "none") and not own.all():
        raise ValueError("other tokens lie among its own")
    return (image.start + np.flatnonzero(own)).astype(np.int32)


def _check_size(image: Image, tower: Tower, most_patches: int, step_tokens: int) -> None:
    _, height, width = image.shape
    if (patches := tower.patches((1, height, width))) > most_patches:
        raise ValueError(
            f"the vision tower takes up to {height * width * most_patches // patches:,} "
            f"pixels here, not {width} x {height}; send it smaller, or start the server with a "
            "lower limit in --mm-processor-kwargs"
        )
    if tower.two_way != "none" and (length := image.end - image.start) > step_tokens:
        raise ValueError(
            f"its {length:,} tokens see one another, and so need a --chunked-prefill-size of "
            f"that many, not {step_tokens:,}"
        )
