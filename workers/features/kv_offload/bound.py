"""Keeps a folder of pages within its size, however many workers and hosts write to it."""

import os
import re
import threading
from array import array
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

_TALLY = "trunkline-tally-v1"
_MARKS = 100  # in the tally, before a sweep is due
_SLACK = 0.1  # the share of the bound that a sweep leaves free, and that those marks stand for
_SUBFOLDER = re.compile(r"[0-9a-f]{2}")
_FILE = re.compile(r"[0-9a-f]{62}\.page(\.[0-9a-f]{16})?")  # a killed writer's draft too


class Bound:
    """Writers add marks to a shared tally, and the one that fills it sweeps for all.

    No lock is taken on the folder, so a writer that dies holds up nobody. Every call may block,
    or raise OSError.
    """

    def __init__(self, folder: Path, size: int) -> None:
        self._folder = folder
        self._kept_bytes = int(size * (1 - _SLACK))
        self._mark_bytes = max(int(size * _SLACK / _MARKS), 1)
        self._unmarked = 0
        self._lock = threading.Lock()  # this process's writers wait for its sweep

    def make_room(self, size: int) -> None:
        """Call before writing this many bytes."""
        with self._lock:
            marks, self._unmarked = divmod(self._unmarked + size, self._mark_bytes)
            if marks and self._fill_tally(marks):
                self.sweep(size)

    def sweep(self, room: int = 0) -> None:
        """Delete the least recently used pages, of any model or version, and no other file."""
        # In arrays: sorting a million tuples would hold the interpreter, and so the steps.
        paths, times, sizes = [], array("q"), array("q")
        for entry in self._files():
            with suppress(FileNotFoundError):
                status = entry.stat()
                paths.append(entry.path)
                times.append(status.st_mtime_ns)
                sizes.append(status.st_size)
        newest_first = np.argsort(times)[::-1]
        beyond = np.asarray(sizes)[newest_first].cumsum() > self._kept_bytes - room
        for index in newest_first[beyond]:
            with suppress(FileNotFoundError):
                os.unlink(paths[index])

    def _fill_tally(self, marks: int) -> bool:
        tally = self._folder / _TALLY
        try:
            with tally.open("ab", buffering=0) as file:
                file.write(b"." * min(marks, _MARKS))
                if file.tell() < _MARKS:
                    return False
            tally.unlink()
        except FileNotFoundError:  # no folder yet, or another writer has taken this sweep
            return False
        return True

    def _files(self) -> Iterator[os.DirEntry[str]]:
        for subfolder in _entries(self._folder, _SUBFOLDER):
            yield from _entries(Path(subfolder), _FILE)


def _entries(folder: Path, name: re.Pattern[str]) -> Iterator[os.DirEntry[str]]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        yield from (entry for entry in entries if name.fullmatch(entry.name))
