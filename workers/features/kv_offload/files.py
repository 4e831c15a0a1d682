"""The stored format: a file for each rank's share of a page. `docs/kv-offload.md` lays it out."""

import hashlib
import os
import secrets
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trunkline.workers.scheduler.groups import DIGEST_BYTES

VERSION = 2  # raise it also when the bytes of a cache change their meaning, but not their shape
_MAGIC = b"TLKVPAGE"
_HEADER = struct.Struct("<8sI32s32sQI")  # magic, version, fingerprint, hash, length, CRC-32
HEADER_BYTES = _HEADER.size


class PageFiles:
    """The pages of one fingerprint in a folder. Every call may block, or raise OSError."""

    def __init__(self, folder: Path, fingerprint: bytes) -> None:
        self._folder = str(folder)
        self._fingerprint = fingerprint
        # With the version in their names, two releases can share a folder.
        self._stem = VERSION.to_bytes(4, "little") + fingerprint

    def path(self, name: bytes) -> str:
        file = hashlib.sha256(self._stem + name).hexdigest()
        return f"{self._folder}/{file[:2]}/{file[2:]}.page"

    def has(self, name: bytes) -> bool:
        return os.path.exists(self.path(name))

    def touch(self, name: bytes) -> bool:
        """Mark the page as used just now, and say whether it is there."""
        try:
            os.utime(self.path(name))
        except FileNotFoundError:
            return False
        return True

    def read(self, name: bytes, contents: memoryview) -> None:
        """Fill `contents`. A file that is not exactly this page is deleted, to be written anew."""
        path = self.path(name)
        with open(path, "rb") as file:
            header, size, excess = file.read(HEADER_BYTES), file.readinto(contents), file.read(1)
        if size != len(contents) or excess or header != self._header(name, contents):
            with suppress(OSError):
                os.unlink(path)
            raise OSError(f"{path} is damaged, or not the page that its name says")

    def write(self, name: bytes, contents: memoryview, unchanged: Callable[[], bool]) -> None:
        """Store a page whole or not at all; not if `contents` changed while they were read.

        Nothing is synced: the checksum finds what a power cut leaves.
        """
        path = self.path(name)
        draft = f"{path}.{secrets.token_hex(8)}"
        try:
            with open(draft, "xb", opener=self._create) as file:
                file.write(self._header(name, contents))
                file.write(contents)
            if not unchanged():
                raise OSError("host memory was reused before its page was written")
            os.replace(draft, path)
        except OSError:
            with suppress(OSError):
                os.unlink(draft)
            raise

    def _header(self, name: bytes, contents: memoryview) -> bytes:
        checksum = zlib.crc32(contents)
        hashed = name if len(name) == DIGEST_BYTES else hashlib.sha256(name).digest()
        fields = VERSION, self._fingerprint, hashed, len(contents), checksum
        return _HEADER.pack(_MAGIC, *fields)

    def _create(self, path: str, flags: int) -> int:
        try:
            return os.open(path, flags, 0o666)
        except FileNotFoundError:
            os.makedirs(self._folder, 0o700, exist_ok=True)  # a page gives away its prompt
            os.makedirs(os.path.dirname(path), exist_ok=True)
            return os.open(path, flags, 0o666)
