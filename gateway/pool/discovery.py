"""Which workers a gateway should be connected to: its URLs, and what they stand for now."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec import Struct

from trunkline.shared.transport.addresses import Address, parse_address

REFRESH_INTERVAL = 1.0  # seconds

log = logging.getLogger(__name__)


class WorkerOverrides(Struct, frozen=True):
    """What the admin routes have changed. This is a stored format."""

    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()


class WorkerDiscovery:
    def __init__(
        self, configured: Iterable[Address], on_change: Callable[[dict[Address, Address]], None]
    ) -> None:
        """`on_change` gets each worker's address, with the URL that led to it."""
        self._configured = tuple(configured)
        self._on_change = on_change
        self.overrides = WorkerOverrides()
        self._found: dict[Address, list[Address]] = {}  # by name or file
        self._followers: dict[Address, asyncio.Task[None]] = {}
        # Not the loop's own threads, which a slow name server could take from the tokenizer.
        self._threads = ThreadPoolExecutor(4, "discovery")

    def set_overrides(self, overrides: WorkerOverrides) -> None:
        """Raises ValueError, and changes nothing, if a URL is malformed."""
        sources = self._sources(overrides)
        self.overrides = overrides
        for source in self._followers.keys() - sources:
            self._followers.pop(source).cancel()
            self._found.pop(source, None)
        for source in sources:
            if not _is_endpoint(source) and source not in self._followers:
                self._followers[source] = asyncio.create_task(self._follow(source))
        self._on_change(self._workers(self.overrides))

    def lists(self, address: Address, overrides: WorkerOverrides) -> bool:
        """Whether, with these overrides, it would be a URL or one of the workers behind one."""
        return address in self._sources(overrides) or address in self._workers(overrides)

    def close(self) -> None:
        for follower in self._followers.values():
            follower.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _sources(self, overrides: WorkerOverrides) -> list[Address]:
        added = map(parse_address, overrides.added)
        return [s for s in (*self._configured, *added) if str(s) not in overrides.removed]

    def _workers(self, overrides: WorkerOverrides) -> dict[Address, Address]:
        workers: dict[Address, Address] = {}
        for source in self._sources(overrides):
            for address in [source] if _is_endpoint(source) else self._found.get(source, []):
                if str(address) not in overrides.removed:
                    workers.setdefault(address, source)
        return workers

    async def _follow(self, source: Address) -> None:
        loop = asyncio.get_running_loop()
        trouble = ""
        while True:
            try:
                found = await loop.run_in_executor(self._threads, look_up, source)
            except (OSError, ValueError) as error:
                if str(error) != trouble:
                    log.warning("Cannot look up %s, so its workers stay: %s", source, error)
                trouble = str(error)
            else:
                trouble = ""
                if found != self._found.get(source):
                    log.info("%s lists %d workers", source, len(found))
                    self._found[source] = found
                    self._on_change(self._workers(self.overrides))
            await asyncio.sleep(REFRESH_INTERVAL)


def look_up(source: Address) -> list[Address]:
    """Blocks. ZMQ could resolve names itself, but would stall every connection meanwhile."""
    if source.scheme == "file":
        lines = (line.strip() for line in Path(source.host).read_text("utf-8-sig").splitlines())
        listed = [parse_address(line) for line in lines if line and not line.startswith("#")]
        if any(address.scheme == "file" for address in listed):
            raise ValueError("a list of workers cannot name another list")
        return [address for entry in listed for address in look_up(entry)]
    if _is_endpoint(source):
        return [source]
    try:
        answers = socket.getaddrinfo(source.host, source.port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):
            return []  # as for a headless service with no ready pod
        raise
    # A dual-stack name lists each worker twice.
    preferred = [answer for answer in answers if answer[0] == socket.AF_INET] or answers
    hosts = sorted({str(answer[4][0]) for answer in preferred})
    addresses = [Address("tcp", host, source.port) for host in hosts]
    return addresses if source.scheme == "dns" else addresses[:1]


def _is_endpoint(address: Address) -> bool:
    return address.scheme == "ipc" or (address.scheme == "tcp" and address.ip is not None)
