"""What a store must do: keep bytes under a key until they expire."""

from typing import Protocol

FOR_GOOD = 1000 * 365 * 86400  # seconds; such a value is not dropped to make room


class StoreDownError(Exception):
    """The store cannot be used now, but may be later. The message holds no secret."""


class StoreFormatError(StoreDownError):
    """The store holds something that this release must not read or change."""


class Store(Protocol):
    """Every call is atomic across gateways, leaves the loop free and may raise `StoreDownError`."""

    async def start(self) -> None:
        """Connect. If that fails, every later call tries again."""

    async def get(self, key: str) -> bytes | None: ...

    async def put(self, key: str, value: bytes, seconds: float) -> None: ...

    async def create(self, key: str, value: bytes, seconds: float) -> bool:
        """Put the value only if the key has none."""

    async def swap(self, key: str, old: bytes, new: bytes) -> bool:
        """Replace the value only if it is still `old`. It expires when `old` would have."""

    async def delete(self, key: str) -> bool: ...

    async def close(self) -> None: ...
