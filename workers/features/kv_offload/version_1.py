"""Reads the files of format 1, whose pages hold all layers, whatever their cache group."""

from pathlib import Path

from msgspec.structs import replace

from trunkline.workers.features.kv_offload.files import PageFiles
from trunkline.workers.kv_cache.cache import KVCache
from trunkline.workers.kv_cache.identity import CacheIdentity, describe_layers
from trunkline.workers.scheduler.groups import split_name


class WithVersion1(PageFiles):
    """A page that is read from an old file is soon written as a new one, and the old ages out."""

    def __init__(self, folder: Path, identity: CacheIdentity, cache: KVCache, dtype: str) -> None:
        """`dtype` is `--dtype` as it was given, since format 1 did not resolve `auto`."""
        super().__init__(folder, identity.digest())
        old = replace(identity, layout=describe_layers(cache), dtype=dtype)
        self._old = PageFiles(folder, old.digest(), version=1)
        self._layout = cache.layout

    def has(self, name: bytes) -> bool:
        return super().has(name) or self._old.has(split_name(name)[0])

    def read(self, name: bytes, contents: memoryview) -> None:
        try:
            super().read(name, contents)
        except FileNotFoundError:
            self._read_old(*split_name(name), contents)

    def _read_old(self, digest: bytes, group: int, contents: memoryview) -> None:
        layout = self._layout
        rest = memoryview(bytearray(sum(layer.page_bytes for layer in layout.layers)))
        self._old.read(digest, rest)
        for layer, place in zip(layout.layers, layout.places, strict=True):
            own, rest = rest[: layer.page_bytes], rest[layer.page_bytes :]
            if place.group == group:
                contents[layout.page_offset(place) :][: len(own)] = own
