"""From the settings to the lower tiers: their sizes, and whose pages they may take."""

import logging
import time
from pathlib import Path

from trunkline.shared.child import StartupError
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.pages import PAGE_SIZE
from trunkline.shared.settings import Settings
from trunkline.workers.device.memory import host_memory
from trunkline.workers.features.interface import Feature
from trunkline.workers.features.kv_offload.archive import Archiver
from trunkline.workers.features.kv_offload.bound import Bound
from trunkline.workers.features.kv_offload.fetch import Fetcher
from trunkline.workers.features.kv_offload.files import HEADER_BYTES, PageFiles
from trunkline.workers.features.kv_offload.host import HostTier
from trunkline.workers.features.kv_offload.memory import HostMemory
from trunkline.workers.features.kv_offload.reader import Reader
from trunkline.workers.features.kv_offload.writer import Writer
from trunkline.workers.features.rank import Rank
from trunkline.workers.kv_cache.mover import PageMover

log = logging.getLogger(__name__)

GB = 10**9
MEMORY_SHARE = 0.5  # of what is available, for all ranks that --hicache-ratio sizes


def build_kv_offload(launch: WorkerLaunch, rank: Rank) -> tuple[Feature, ...]:
    """Call on every rank."""
    settings = launch.settings.kv_offload
    mover = PageMover(rank.cache)
    memory = _host_memory(launch, rank, mover)
    host = HostTier(memory, rank.limits)
    if settings.hicache_storage_dir is None:
        return (host,)

    folder = Path(settings.hicache_storage_dir).expanduser().absolute()
    size = int(settings.hicache_storage_size * GB)
    folder_pages = stored_pages(launch.settings, mover.page_bytes)
    files = PageFiles(folder, rank.identity.digest())
    writer = Writer(memory, files, Bound(folder, size), rank.rpc)
    reader = Reader(memory, files, rank.rpc)
    fetcher = Fetcher(host.slots, files, reader, mover.page_bytes, settings.hicache_storage_timeout)
    return Archiver(host, writer, folder_pages), fetcher, host  # a flush empties the last one last


def _host_memory(launch: WorkerLaunch, rank: Rank, mover: PageMover) -> HostMemory:
    pages = rank.limits.pages - 1
    own = host_slots(launch.settings, pages, mover.page_bytes)
    settings = launch.settings.kv_offload
    if not settings.hicache_size and own < int(settings.hicache_ratio * pages) and not launch.rank:
        log.warning(
            "Host memory allows --hicache-ratio %.2f only; --hicache-size can ask for more.",
            own / pages,
        )
    slots, began = rank.group.minimum(own), time.monotonic()
    size = slots * mover.page_bytes / GB
    try:
        memory = HostMemory(mover, slots, rank.rpc)
    except MemoryError as error:
        raise StartupError(
            f"{size:.1f} GB of host memory cannot be had ({error}); lower --hicache-size."
        ) from error
    tokens, seconds = f"{slots // len(rank.limits.groups) * PAGE_SIZE:,}", time.monotonic() - began
    log.info("Host cache: %s tokens, %.1f GB, set aside in %.1f s", tokens, size, seconds)
    return memory


def host_slots(settings: Settings, pages: int, page_bytes: int) -> int:
    """The pages that a rank keeps in host memory, beside so many on its device."""
    check_host_size(settings)
    slots = int((settings.kv_offload.hicache_size or 0) * GB) // page_bytes
    if not settings.kv_offload.hicache_size:
        ranks = max(settings.server.dp_size * settings.model.ranks // settings.nodes.nnodes, 1)
        room = int(host_memory() * MEMORY_SHARE) // (ranks * page_bytes)
        slots = min(room, int(settings.kv_offload.hicache_ratio * pages))
    if not slots:
        raise StartupError(
            f"Host memory for the cache is less than one page of {page_bytes:,} bytes; raise "
            "--hicache-size or --hicache-ratio."
        )
    return slots


def check_host_size(settings: Settings) -> None:
    size, available = settings.kv_offload.hicache_size, host_memory()
    if size and size * GB * settings.node_ranks > available:
        raise StartupError(
            f"--hicache-size asks for {size:g} GB for each rank, but the host has "
            f"{available / GB:.1f} GB available; lower it."
        )


def stored_pages(settings: Settings, page_bytes: int) -> int:
    """That the folder holds for each rank."""
    size, file_bytes = int(settings.kv_offload.hicache_storage_size * GB), HEADER_BYTES + page_bytes
    if not (pages := size // (file_bytes * settings.model.ranks)):
        raise StartupError(
            f"--hicache-storage-size is less than one page of {file_bytes:,} bytes for each rank."
        )
    return pages
