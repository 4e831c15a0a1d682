"""Takes a request's images through two stages, off the event loop and within its key's share.

`measure` reads only headers. That is enough to count tokens, and to refuse a request that is too
large before it has cost a pixel. `decode` does the rest.
"""

import asyncio
import hashlib
import math
import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from trunkline.gateway.errors import ApiError
from trunkline.gateway.images.cache import Decoded, ImageCache
from trunkline.gateway.images.decode import (
    BadImage,
    Header,
    check_bytes,
    decode,
    read_data,
    read_header,
)
from trunkline.gateway.images.processors.base import Layout, Processor
from trunkline.gateway.limits.budget import Budget, Holding
from trunkline.gateway.request import ImageSource, Request
from trunkline.shared.fair_threads import FairThreads
from trunkline.shared.settings.media import MediaSettings

T = TypeVar("T")

REQUEST_PIXELS = 16  # times those of one image
_LARGE_PIXELS = 2**24  # decoding takes up to 16 bytes for each, so few such run at once
_AT_ONCE = 8  # of one request's images
_REMOTE = re.compile(r"\s*https?:", re.I)


class TooManyImageTokens(Exception):
    """A request's images alone are over its limit."""


@dataclass(slots=True)
class Picture:
    """A measured image. It has either its file or its pixels."""

    field: str
    key: bytes  # in the cache
    header: Header
    layout: Layout
    file: bytes
    decoded: Decoded | None


class ImageLoader:
    def __init__(self, settings: MediaSettings, processor: Processor, memory: Budget) -> None:
        self.processor = processor
        self._settings = settings
        self._fetcher = None
        if settings.hosts:
            from trunkline.gateway.images.fetch import Fetcher  # most gateways need no HTTP client

            self._fetcher = Fetcher(settings)
        self._cache = ImageCache(int(settings.mm_processor_cache_gb * 2**30))
        self._memory = memory
        self._readers = FairThreads(4, 2, "image-header")  # so that a hit waits for no decoding
        self._small, self._large = FairThreads(8, 4, "image"), FairThreads(2, 1, "large-image")

    def close(self) -> None:
        for part in (self._fetcher, self._readers, self._small, self._large):
            if part:
                part.close()

    async def measure(self, request: Request, max_tokens: int, memory: Holding) -> list[Picture]:
        """One for each of its images; equal files share one."""
        sources, most = request.images, self._settings.max_images
        if len(sources) > most:
            raise ApiError(
                f"The request has {len(sources):,} images, and --limit-mm-per-prompt allows "
                f"{most:,}. The first too many is `{sources[most].field}`.",
                param=sources[most].field,
            )
        max_pixels, tokens, pixels = REQUEST_PIXELS * self._settings.max_image_pixels, 0, 0
        distinct: dict[bytes, Picture] = {}
        found: dict[int, Picture] = {}

        async def measure_one(index: int) -> None:
            nonlocal tokens, pixels
            source = sources[index]
            try:
                picture = await self._measure(source, request, memory)
            except BadImage as problem:
                raise _refusal(source.field, problem) from None
            found[index] = distinct.setdefault(picture.key, picture)
            tokens += picture.layout.text.count(self.processor.image_token)
            pixels += picture.header.height * picture.header.width
            if tokens > max_tokens:
                raise TooManyImageTokens
            if pixels > max_pixels:
                excess = BadImage(f"takes the request's images over {max_pixels:,} pixels in all")
                raise _refusal(source.field, excess)

        await _for_each(range(len(sources)), measure_one)
        return [found[index] for index in range(len(sources))]

    async def decode(
        self, request: Request, pictures: list[Picture], memory: Holding
    ) -> list[Decoded]:
        caller, distinct = request.caller, {each.key: each for each in pictures}.values()
        size = sum(3 * math.prod(each.layout.shape) for each in distinct)
        self._hold(memory, size)

        async def decode_one(picture: Picture) -> None:
            large = picture.header.height * picture.header.width > _LARGE_PIXELS
            job = (self._large if large else self._small).submit(caller.share, self._tile, picture)
            try:
                picture.decoded, picture.file = await asyncio.wrap_future(job), b""
            except BadImage as problem:
                raise _refusal(picture.field, problem) from None
            self._cache.put(caller.tenant, picture.key, picture.decoded)

        await _for_each([each for each in distinct if not each.decoded], decode_one)
        memory.resize(size)  # without the fetched files
        return [each.decoded for each in pictures if each.decoded]

    async def _measure(self, source: ImageSource, request: Request, memory: Holding) -> Picture:
        caller, settings = request.caller, self._settings

        async def on_thread(function: Callable[..., T], *arguments: object) -> T:
            return await asyncio.wrap_future(
                self._readers.submit(caller.share, function, *arguments)
            )

        given: str | bytes = source.url
        if not source.url:
            raise BadImage("has no URL and no data; this server takes no file ids for images")
        if _REMOTE.match(source.url):
            if self._fetcher is None:
                raise BadImage(
                    "is a URL, and --allowed-media-domains names no host; send it as data"
                )
            given = await self._fetcher.fetch(
                source.url, caller.share, lambda size: self._hold(memory, size)
            )
        key = await on_thread(_key, given, request.cache_salt or "")
        if decoded := self._cache.get(caller.tenant, key):
            file, header = b"", decoded.header
        else:
            file, header = await on_thread(_read, given, settings)
        layout = self.processor.layout(header.height, header.width)
        return Picture(source.field, key, header, layout, file, decoded)

    def _tile(self, picture: Picture) -> Decoded:
        tiles = self.processor.tiles(decode(picture.file, picture.header), picture.layout)
        rgb = b"".join([tile.tobytes() for tile in tiles])
        digest = hashlib.sha256(b"%d,%d,%d:" % picture.layout.shape)
        digest.update(rgb)
        return Decoded(picture.header, digest.digest(), rgb)

    def _hold(self, memory: Holding, more: int) -> None:
        size, most = memory.amount + more, self._memory.capacity // 2
        if size > most:
            raise ApiError(
                f"This request's images take over {most >> 20:,} MiB, half of "
                "--max-image-memory-mb. Send fewer.",
                status=413,
            )
        if not memory.fits(size):
            message = "This API key's images fill its share of --max-image-memory-mb; try again."
            raise ApiError(message, status=429, code="overloaded")
        memory.resize(size)


def _key(given: str | bytes, salt: str) -> bytes:
    """A data URL is hashed as it stands, which spares a hit the decoding of its base64."""
    digest = hashlib.sha256(hashlib.sha256(salt.encode()).digest())
    digest.update(given.encode(errors="replace") if isinstance(given, str) else given)
    return digest.digest()


def _read(given: str | bytes, settings: MediaSettings) -> tuple[bytes, Header]:
    file = read_data(given) if isinstance(given, str) else given
    check_bytes(len(file), settings.max_image_mb << 20)
    return file, read_header(file, settings.max_image_pixels)


def _refusal(field: str, problem: BadImage) -> ApiError:
    return ApiError(f"The image `{field}` {problem}.", param=field, code="invalid_image")


async def _for_each(items: Iterable[T], action: Callable[[T], Awaitable[None]]) -> None:
    """A few at a time. The first failure cancels the rest and is raised as itself."""
    waiting = list(items)[::-1]

    async def work() -> None:
        while waiting:
            await action(waiting.pop())

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(len(waiting), _AT_ONCE)):
                group.create_task(work())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
