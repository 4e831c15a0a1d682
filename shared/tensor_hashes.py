"""The SHA-256 of every tensor of a checkpoint, remembered until its file changes."""

import fcntl
import hashlib
import logging
import os
import time
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import msgspec

from trunkline.shared.child import StartupError
from trunkline.shared.tensor_index import StoredTensor

# Fingerprints depend on it. Blocks are hashed apart, so that one large tensor uses many threads.
_BLOCK_BYTES = 8 << 20
_THREADS = 32
# Nanoseconds within which a file system may give two writes the same time.
_TICK, _COARSE_TICK = 20_000_000, 2_000_000_000

# Inode, size, and the times of modification and of change. No program can set the last.
_Stamp: TypeAlias = tuple[int, int, int, int]

log = logging.getLogger(__name__)


class _Record(msgspec.Struct):
    stamp: _Stamp
    hashes: dict[str, bytes]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trunkline"


def tensor_hashes(tensors: Mapping[str, StoredTensor]) -> dict[str, bytes]:
    by_file: dict[Path, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        by_file[tensor.file][name] = tensor
    hashes: dict[str, bytes] = {}
    forgotten = None
    for file, own in by_file.items():
        try:
            hashes |= _remembered(file, own)
        except OSError as error:
            hashes, forgotten = hashes | _hash_file(file, own).hashes, error
    if forgotten:
        log.warning(
            "The weights' hashes cannot be stored (%s), so each start reads them twice; set "
            "XDG_CACHE_HOME to a writable folder.",
            forgotten,
        )
    return hashes


def _remembered(file: Path, tensors: Mapping[str, StoredTensor]) -> dict[str, bytes]:
    """Of processes that start together, one reads the file while the others wait for its record."""
    name = hashlib.sha256(os.fsencode(file.resolve())).hexdigest()
    path = cache_folder() / "tensor-hashes-v1" / name
    if (hashes := _read_record(path, file, tensors)) is not None:  # also from a read-only folder
        return hashes
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX)
        if (hashes := _read_record(path, file, tensors)) is not None:
            return hashes
        record = _hash_file(file, tensors)
        stream.truncate(0)
        stream.write(msgspec.json.encode(record))
        return record.hashes


def _read_record(
    path: Path, file: Path, tensors: Mapping[str, StoredTensor]
) -> dict[str, bytes] | None:
    with suppress(FileNotFoundError, msgspec.DecodeError):  # as is one that is half written
        record = msgspec.json.decode(path.read_bytes(), type=_Record)
        if record.stamp == _stamp(file) and record.hashes.keys() == tensors.keys():
            return record.hashes
    return None


def _hash_file(file: Path, tensors: Mapping[str, StoredTensor]) -> _Record:
    def hash_block(start: int, end: int) -> bytes:
        return hashlib.sha256(os.pread(stream.fileno(), end - start, start)).digest()

    try:
        stamp = _stamp(file)
        _outwait_tick(stamp[-1])
        threads = min(len(os.sched_getaffinity(0)) + 2, _THREADS)  # some wait for the disk
        with file.open("rb", buffering=0) as stream, ThreadPoolExecutor(threads) as pool:
            blocks = {
                name: [pool.submit(hash_block, *block) for block in _blocks(tensor)]
                for name, tensor in tensors.items()
            }
        hashes = {
            name: hashlib.sha256(b"".join(block.result() for block in own)).digest()
            for name, own in blocks.items()
        }
        if _stamp(file) != stamp:
            raise StartupError(f"{file} changed while it was read; wait until it is written.")
    except OSError as error:
        raise StartupError(f"{file} cannot be read: {error.strerror}.") from error
    return _Record(stamp, hashes)


def _blocks(tensor: StoredTensor) -> list[tuple[int, int]]:
    end = tensor.offset + tensor.size
    return [(at, min(at + _BLOCK_BYTES, end)) for at in range(tensor.offset, end, _BLOCK_BYTES)]


def _stamp(file: Path) -> _Stamp:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _outwait_tick(changed: int) -> None:
    """So that any write from now on gives the file another time."""
    tick = _TICK if changed % 10**9 else _COARSE_TICK
    time.sleep(min(max(changed + tick - time.time_ns(), 0), tick) / 1e9)
