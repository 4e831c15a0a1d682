"""Disk space that SQLite keeps in hand, since it needs some even to open a file or delete a row."""

import errno
import fcntl
import os
import resource
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

FILE_NAME = "store.reserve"
MOST_BYTES = 64 << 20  # deleting the largest record logs up to three times its size
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_STEP = 1 << 18


class Reserve:
    """A file of zeros. Nothing else may grow while it is short, or it could be spent only once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / FILE_NAME
        self._bytes = 0  # known once the folder exists

    def require(self) -> None:
        """Raises `OSError` if the disk lacks the room to make it whole."""
        if not self._bytes or self._size() < self._bytes:
            with locked(self._folder):
                self._fill()

    @contextmanager
    def spent(self) -> Iterator[None]:
        """Give its space to the block, and take back what is left. The caller locks the folder."""
        self._path.unlink(missing_ok=True)
        try:
            yield
        finally:
            with suppress(OSError):
                self._fill()

    def _size(self) -> int:
        try:
            return self._path.stat().st_size
        except FileNotFoundError:
            return 0

    def _fill(self) -> None:
        self._bytes = min(MOST_BYTES, shutil.disk_usage(self._folder).total // 4)
        if (largest := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
            self._bytes = min(self._bytes, largest // _STEP * _STEP)
        file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            # In steps, since one that fails may allocate nothing.
            for offset in range(self._size() // _STEP * _STEP, self._bytes, _STEP):
                os.posix_fallocate(file, offset, _STEP)
        finally:
            os.close(file)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Against the other gateways."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
