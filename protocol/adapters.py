"""LoRA adapters: as a job names one, as a command starts with some, and as stores hold them."""

from msgspec import Struct


class Adapter(Struct, frozen=True):
    name: str
    folder: str  # as every worker finds it
    digest: bytes  # SHA-256 of its name and contents


class Preloaded(Struct, frozen=True):
    """What `--lora-paths` named when the command started. Restarted processes keep to it."""

    at: float
    adapters: tuple[Adapter, ...]
    max_rank: int


# The rest is stored, in version 1. Fields are only ever added, with defaults.


class Change(Struct, frozen=True, omit_defaults=True):
    """The last load of a name, or without a folder, the unloading of a preloaded adapter."""

    at: float
    folder: str = ""
    digest: bytes = b""


class GatewayAck(Struct, frozen=True, omit_defaults=True):
    """What a gateway has made of the changes."""

    alive_until: float
    revision: int
    finishing: tuple[str, ...] = ()  # names that its requests still use as they were before


class RegistryRecord(Struct, frozen=True):
    revision: int = 0  # counts the changes
    changes: dict[str, Change] = {}  # by the adapter's name
    gateways: dict[str, GatewayAck] = {}
