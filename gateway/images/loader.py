"""Takes one image from its source to its pixels, off the event loop and within its key's share."""

import asyncio
import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass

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
from trunkline.gateway.request import Caller
from trunkline.shared.fair_threads import FairThreads
from trunkline.shared.settings.media import MediaSettings

_LARGE_PIXELS = 2**24  # decoding takes up to 16 bytes for each, so few such run at once
_REMOTE = re.compile(r"\s{0,64}https?:", re.I)


@dataclass(slots=True)
class Picture:
    """A measured image. It has either its file or its pixels."""

    key: bytes  # in the cache
    header: Header
    layout: Layout
    file: bytes
    decoded: Decoded | None


class ImageLoader:
    """Its methods raise `BadImage`."""

    def __init__(self, settings: MediaSettings, processor: Processor) -> None:
        self.settings = settings
        self.processor = processor
        self._fetcher = None
        if settings.hosts:
            from trunkline.gateway.images.fetch import Fetcher  # most gateways need no HTTP client

            self._fetcher = Fetcher(settings)
        self._cache = ImageCache(int(settings.mm_processor_cache_gb * 2**30))
        self._readers = FairThreads(4, 2, "image-header")  # so that a hit waits for no decoding
        self._small, self._large = FairThreads(8, 4, "image"), FairThreads(2, 1, "large-image")

    def close(self) -> None:
        for part in (self._fetcher, self._readers, self._small, self._large):
            if part:
                part.close()

    async def measure(
        self, url: str, caller: Caller, salt: str, hold: Callable[[int], None]
    ) -> Picture:
        """Reads only a header. `hold` is told of the bytes that the file takes, and may raise."""
        given = await self._fetch(url, caller, hold) if _REMOTE.match(url) else url
        key = await asyncio.wrap_future(self._readers.submit(caller.share, _key, given, salt))
        if decoded := self._cache.get(caller.tenant, key):
            file, header = b"", decoded.header
        else:
            hold(len(given) * 3 // 4 if isinstance(given, str) else 0)
            reading = self._readers.submit(caller.share, self._read, given)
            file, header = await asyncio.wrap_future(reading)
        layout = self.processor.layout(header.height, header.width)
        return Picture(key, header, layout, file, decoded)

    async def decode(self, picture: Picture, caller: Caller) -> Decoded:
        if picture.decoded is None:
            large = picture.header.height * picture.header.width > _LARGE_PIXELS
            threads = self._large if large else self._small
            job = threads.submit(caller.share, self._decode, picture, caller.tenant)
            picture.decoded, picture.file = await asyncio.wrap_future(job), b""
        return picture.decoded

    async def _fetch(self, url: str, caller: Caller, hold: Callable[[int], None]) -> bytes:
        if self._fetcher is None:
            raise BadImage("is a URL, and --allowed-media-domains names no host; send it as data")
        return await self._fetcher.fetch(url, caller.share, hold)

    def _read(self, given: str | bytes) -> tuple[bytes, Header]:
        if given == "":
            raise BadImage("has no URL and no data; this server takes no file ids for images")
        file = read_data(given) if isinstance(given, str) else given
        check_bytes(len(file), self.settings.max_image_mb << 20)
        return file, read_header(file, self.settings.max_image_pixels)

    def _decode(self, picture: Picture, tenant: str) -> Decoded:
        if decoded := self._cache.get(tenant, picture.key):  # for a request ahead in the queue
            return decoded
        tiles = self.processor.tiles(decode(picture.file, picture.header), picture.layout)
        rgb = b"".join([tile.tobytes() for tile in tiles])
        digest = hashlib.sha256(b"%d,%d,%d:" % picture.layout.shape)
        digest.update(rgb)
        self._cache.put(
            tenant, picture.key, decoded := Decoded(picture.header, digest.digest(), rgb)
        )
        return decoded


def _key(given: str | bytes, salt: str) -> bytes:
    """A data URL is hashed as it stands, which spares a hit the decoding of its base64."""
    digest = hashlib.sha256(hashlib.sha256(salt.encode()).digest())
    digest.update(given.encode(errors="replace") if isinstance(given, str) else given)
    return digest.digest()
