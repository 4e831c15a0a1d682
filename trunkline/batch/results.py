"""The output file, which is also the only record of how far a run has come.

A line is added as each answer arrives, and its `id` is its request's. So a later run keeps the
answers, and asks again for whatever is missing, failed or torn.
"""

import fcntl
import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

import orjson

from trunkline.flags.given import UsageError
from trunkline.protocol.batches import Entry
from trunkline.shared.batch_lines import ID_PREFIX, Outcome, result_line

_OPENING = b'{"id":"' + ID_PREFIX.encode()


class Results:
    def __init__(self, path: Path, entries: Sequence[Entry]) -> None:
        self.failures = 0
        self.first_failure: tuple[int, str] | None = None  # in the input's order: line and message
        self._path = path.resolve()  # a link stays a link when the file is replaced
        self._entries = entries
        self._places: dict[str, tuple[int, int]] = {}  # by id: the line's offset and size
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a regular file, which a run needs in order to resume")
        self._file = _locked(self._path)
        try:
            if self._read_answers():
                self.tidy()
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __contains__(self, entry: Entry) -> bool:
        return entry.id in self._places

    def __len__(self) -> int:
        return len(self._places)

    def add(
        self, entry: Entry, response: dict[str, Any] | None, error: tuple[str, str] | None
    ) -> None:
        line = result_line(entry, Outcome(response, error)) + b"\n"
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(line)
        self._file.flush()
        self._places[entry.id] = offset, len(line)
        if error:
            self.failures += 1
            failure = entry.line, error[1]
            self.first_failure = min(self.first_failure or failure, failure)

    def tidy(self) -> None:
        """Replace the file, in one step, by the lines that count, in the input's order."""
        draft_path = self._path.with_name(f".{self._path.name}.draft")
        draft, places = _locked(draft_path), {}
        try:
            draft.truncate(0)
            os.fchmod(draft.fileno(), stat.S_IMODE(os.fstat(self._file.fileno()).st_mode))
            offset = 0
            for entry in filter(self.__contains__, self._entries):
                start, size = self._places[entry.id]
                line = os.pread(self._file.fileno(), size, start).rstrip() + b"\n"
                places[entry.id] = offset, len(line)
                offset += draft.write(line)
            draft.flush()
            os.fsync(draft.fileno())
            draft_path.replace(self._path)
        except BaseException:
            draft_path.unlink(missing_ok=True)
            draft.close()
            raise
        self._file.close()
        self._file, self._places = draft, places

    def _read_answers(self) -> bool:
        """Whether the file has anything in it. It is left alone if it is not this input's."""
        wanted, offset = {entry.id for entry in self._entries}, 0
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            start, offset = offset, offset + len(line)
            if line.startswith(b"\xef\xbb\xbf"):  # an editor's byte-order mark
                start, line = start + 3, line[3:]
            try:
                result = orjson.loads(line)
                name, failed = str(result["id"]), result["error"] is not None
            except (orjson.JSONDecodeError, KeyError, TypeError):
                head = line.lstrip(b"\0").rstrip(b"\0\r\n ")[: len(_OPENING)]
                if _OPENING.startswith(head):  # blank, torn, or zeroed by a loss of power
                    continue
                name, failed = "", False
            if failed and name.startswith(ID_PREFIX):
                continue
            if name not in wanted:
                raise UsageError(
                    f"{self._path}, line {number} does not answer a request of this input; name "
                    "another output file, or remove that line"
                )
            self._places[name] = start, len(line)
        return offset > 0


def _locked(path: Path) -> BinaryIO:
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise BlockingIOError  # its holder has just replaced it
    except BlockingIOError:
        file.close()
        raise UsageError(f"another run is writing {path}") from None
    return file
