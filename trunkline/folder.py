"""The private folder of one supervisor: its sockets and counters."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "trunkline-run-"
_LOCK = "supervisor.lock"
_LONGEST_PARENT = 56  # a socket's whole path must fit in 107 bytes


@contextmanager
def private_folder() -> Iterator[Path]:
    """Make the folder, and remove those that killed supervisors left behind."""
    parent = Path(tempfile.gettempdir())
    if len(bytes(parent)) > _LONGEST_PARENT:
        parent = Path("/tmp")
    for folder in parent.glob(f"{_PREFIX}*"):
        _remove_if_abandoned(folder)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    with (folder / "new").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "new").rename(folder / _LOCK)  # nobody may see it unlocked
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _remove_if_abandoned(folder: Path) -> None:
    with suppress(OSError):  # it is in use, just being made, or already gone
        if folder.lstat().st_uid == os.getuid():
            with (folder / _LOCK).open() as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
