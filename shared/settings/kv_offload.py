"""Settings of KV offload: host memory, and a folder."""

from dataclasses import dataclass

from trunkline.shared.settings.declare import setting


@dataclass(frozen=True)
class KVOffloadSettings:
    enable_hierarchical_cache: bool = setting(
        False, "Keep the pages that the KV cache evicts in host memory."
    )
    hicache_ratio: float = setting(
        2.0,
        "Host memory for pages, as a multiple of the KV cache. It is cut so that all workers "
        "together take at most half of the memory that is available.",
        minimum=0.01,
        maximum=10_000,
    )
    hicache_size: float = setting(
        0.0,
        "Host memory for pages, in GB for each rank. Above 0, it overrides `--hicache-ratio`.",
        minimum=0,
        maximum=1_000_000,
    )
    hicache_storage_dir: str | None = setting(
        None,
        "A folder that also keeps pages, for other workers and later starts: a local disk or a "
        "mount. Implies `--enable-hierarchical-cache`.",
    )
    hicache_storage_size: float = setting(
        100.0,
        "The GB of pages in that folder, past which the least recently used are deleted.",
        minimum=0.000001,
        maximum=1_000_000_000,
    )
    hicache_storage_timeout: float = setting(
        2.0,
        "Seconds that a request may wait for that folder. What has not come by then is computed.",
        minimum=0.001,
        maximum=60,
    )

    def __post_init__(self) -> None:
        if self.hicache_storage_dir == "":
            raise ValueError("--hicache-storage-dir is empty; name a folder or leave it out")

    @property
    def enabled(self) -> bool:
        return self.enable_hierarchical_cache or self.hicache_storage_dir is not None
