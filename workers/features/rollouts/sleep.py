"""One rank's weights and KV cache, asleep or awake."""

from collections.abc import Collection

from trunkline.protocol.rollouts import MEMORIES, Memory
from trunkline.workers.device.sleep import GpuRegions, discard, trim_heap
from trunkline.workers.device.streams import synchronize
from trunkline.workers.device.traits import HOST
from trunkline.workers.kernels.interface import Kernels
from trunkline.workers.kv_cache.cache import KVCache
from trunkline.workers.weights.parameters import Parameters
from trunkline.workers.weights.spill import Spill


class Sleeper:
    """The weights come back as they were. The cache must hold no page."""

    def __init__(
        self, parameters: Parameters, kernels: Kernels, cache: KVCache, regions: GpuRegions | None
    ) -> None:
        self.asleep: set[Memory] = set()
        self._parameters = parameters
        self._kernels = kernels
        self._cache = cache
        self._regions = regions
        self._spill: Spill | None = None

    def check(self, asleep: Collection[Memory]) -> None:
        """Raises ValueError."""
        if asleep and not self._regions and self._cache.device != HOST:
            raise ValueError("On a GPU, sleep needs a worker started with --enable-sleep-mode")
        if self._regions and (lacking := self._regions.lacking_bytes(self.asleep - {*asleep})):
            raise ValueError(
                f"{self._cache.device} has {lacking / 2**30:.2f} GiB too little free memory to "
                "wake; have the trainer free its own first"
            )

    def become(self, asleep: Collection[Memory]) -> None:
        self.check(asleep)
        for memory in MEMORIES:
            if memory in asleep and memory not in self.asleep:
                self._release(memory)
                self.asleep.add(memory)
            elif memory in self.asleep and memory not in asleep:
                self._restore(memory)
                self.asleep.remove(memory)
        trim_heap()

    def clear_cache(self) -> None:
        """Diverged weights leave NaN in it, and a GPU's kernels read past a row's end."""
        if self._cache.device != HOST and "kv_cache" not in self.asleep:
            synchronize(self._cache.device)  # pages may be on their way to host memory
            self._cache.renew()

    def _release(self, memory: Memory) -> None:
        if self._regions:
            self._regions.release(memory)
        elif memory == "weights":
            self._spill = Spill(self._parameters, self._kernels)
        else:
            for run in self._cache.runs:
                discard(run)

    def _restore(self, memory: Memory) -> None:
        if self._regions:
            self._regions.restore(memory)
            if memory == "kv_cache":
                self._cache.renew()
        elif memory == "weights" and self._spill:
            self._spill.restore()
            self._spill = None
