"""What a store must do: keep bytes under a key until they expire."""

from typing import Protocol

FOR_GOOD = 1000 * 365 * 86400  # seconds; such a value is not dropped to make room
PINNED = "pinned:"  # nor is one whose key starts so, and it does not count as filling the store


class StoreDownError(Exception):
    """The store cannot be used now, but may be later. The message holds no secret."""


class StoreFullError(StoreDownError):
    """There is no room for a write. Reading and deleting go on."""


class StoreFormatError(StoreDownError):
    """The store holds something that this release must not read or change."""


class Store(Protocol):
    """Every call is atomic across gateways, leaves the loop free and may raise `StoreDownError`."""

    async def start(self) -> None:
        """Connect. If that fails, every later call tries again."""

    async def get(self, key: str) -> bytes | None: ...

    async def put(self, key: str, value: bytes, seconds: float, listed: bool = False) -> None:
        """`scan` finds a `listed` value, under its key up to and with the last colon."""

    async def scan(
        self, prefix: str, after: str, limit: int, descending: bool
    ) -> list[tuple[str, bytes]]:
        """Names and values in order, from the start or from `after`. A name follows the prefix."""

    async def create(self, key: str, value: bytes, seconds: float) -> bool:
        """Put the value only if the key has none."""

    async def swap(self, key: str, old: bytes, new: bytes) -> bool:
        """Replace the value only if it is still `old`. It expires when `old` would have."""

    async def keep(self, key: str, seconds: float) -> bool:
        """Make the value expire that long from now."""

    async def delete(self, key: str) -> bool: ...

    async def close(self) -> None: ...
