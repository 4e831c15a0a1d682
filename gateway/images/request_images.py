"""One request's images, and the limits on them all together.

`measure` reads only headers. That is enough to count tokens, and to refuse a request that is too
large before it has cost a pixel. `decode` does the rest.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable

from trunkline.gateway.errors import ApiError
from trunkline.gateway.images.decode import BadImage
from trunkline.gateway.images.loader import ImageLoader, Picture
from trunkline.gateway.images.processors.base import Layout
from trunkline.gateway.limits.budget import Budget, Holding
from trunkline.gateway.request import Request
from trunkline.protocol.images import Image

REQUEST_PIXELS = 16  # times those of one image
_AT_ONCE = 8


class TooManyImageTokens(Exception):
    """A request's images alone are over its limit."""


class RequestImages:
    """Close it when the request has ended, since a worker may ask for pixels until then."""

    def __init__(self, request: Request, loader: ImageLoader, memory: Budget) -> None:
        self._request, self._sources, self._loader = request, request.images, loader
        self._most_bytes = memory.capacity // 2
        self._memory = Holding(memory, request.caller.share)
        self._pictures: dict[int, Picture] = {}  # by index; equal files share one

    def close(self) -> None:
        self._memory.resize(0)

    async def measure(self, max_tokens: int) -> list[Layout]:
        sources, loader, request = self._sources, self._loader, self._request
        if len(sources) > (most := loader.settings.max_images):
            raise ApiError(
                f"The request has {len(sources):,} images, and --limit-mm-per-prompt allows "
                f"{most:,}. The first too many is `{sources[most].field}`.",
                param=sources[most].field,
            )
        max_pixels, tokens, pixels = REQUEST_PIXELS * loader.settings.max_image_pixels, 0, 0
        distinct: dict[bytes, Picture] = {}

        async def measure_one(index: int) -> None:
            nonlocal tokens, pixels
            url, salt = sources[index].url, request.cache_salt or ""
            picture = await loader.measure(url, request.caller, salt, self._hold)
            self._pictures[index] = distinct.setdefault(picture.key, picture)
            tokens += picture.layout.text.count(loader.processor.image_token)
            pixels += picture.header.height * picture.header.width
            if tokens > max_tokens:
                raise TooManyImageTokens
            if pixels > max_pixels:
                raise BadImage(f"takes the request's images over {max_pixels:,} pixels in all")

        await self._for_each(range(len(sources)), measure_one)
        return [self._pictures[index].layout for index in range(len(sources))]

    async def decode(
        self, spans: Iterable[tuple[int, int, int]]
    ) -> tuple[tuple[Image, ...], dict[bytes, bytes]]:
        """A job's images and their pixels by digest, from each one's index, start and end."""
        pictures = self._pictures
        firsts = {pictures[index].key: index for index in sorted(pictures, reverse=True)}
        size = sum(3 * math.prod(pictures[k].layout.shape) for k in firsts.values())
        # The request keeps its data URLs, and in the background no body's budget counts them.
        self._hold(size := size + sum(len(source.url) for source in self._sources))
        digests: dict[bytes, bytes] = {}  # by key
        pixels: dict[bytes, bytes] = {}

        async def decode_one(index: int) -> None:
            decoded = await self._loader.decode(pictures[index], self._request.caller)
            digests[pictures[index].key], pixels[decoded.digest] = decoded.digest, decoded.rgb

        await self._for_each(firsts.values(), decode_one)
        self._memory.resize(size)  # without the files
        images = tuple(
            Image(digests[pictures[index].key], pictures[index].layout.shape, start, end)
            for index, start, end in spans
        )
        return images, pixels

    def _hold(self, more: int) -> None:
        if (size := self._memory.amount + more) > self._most_bytes:
            raise ApiError(
                f"This request's images take over {self._most_bytes >> 20:,} MiB, half of "
                "--max-image-memory-mb. Send fewer.",
                status=413,
            )
        if more and not self._memory.fits(size):
            message = "This API key's images fill its share of --max-image-memory-mb; try again."
            raise ApiError(message, status=429, code="overloaded")
        self._memory.resize(size)

    async def _for_each(
        self, indices: Iterable[int], action: Callable[[int], Awaitable[None]]
    ) -> None:
        """A few at a time. The first failure cancels the rest and is raised as itself."""
        waiting = sorted(indices, reverse=True)

        async def work() -> None:
            while waiting:
                field = self._sources[index := waiting.pop()].field
                try:
                    await action(index)
                except BadImage as problem:
                    message = f"The image `{field}` {problem}."
                    raise ApiError(message, param=field, code="invalid_image") from None

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(len(waiting), _AT_ONCE)):
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
