"""The stored format, and the folder's bound."""

import os
import shutil
from pathlib import Path

import pytest

from trunkline.workers.features.kv_offload.bound import Bound
from trunkline.workers.features.kv_offload.files import HEADER_BYTES, PageFiles

FINGERPRINT, DIGEST, CONTENTS = bytes(range(32)), bytes(range(32, 64)), bytes(range(256))


def write(files, digest=DIGEST, contents=CONTENTS):
    files.write(digest, memoryview(contents), lambda: True)
    return Path(files.path(digest))


def read(files, digest=DIGEST):
    contents = bytearray(len(CONTENTS))
    files.read(digest, memoryview(contents))
    return contents


def test_version_2_opens_and_is_still_what_is_written(tmp_path):
    sample = Path(__file__).with_name("version-2")  # of those three; never rewrite it
    files = PageFiles(shutil.copytree(sample, tmp_path / "old"), FINGERPRINT)
    assert read(files) == CONTENTS
    written = write(PageFiles(tmp_path / "new", FINGERPRINT))
    assert written.read_bytes() == Path(files.path(DIGEST)).read_bytes()
    assert (tmp_path / "new").stat().st_mode & 0o077 == 0


def test_a_file_with_any_byte_changed_cut_or_added_is_refused_and_deleted(tmp_path):
    files = PageFiles(tmp_path, FINGERPRINT)
    path = write(files)
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 3]) + whole[at + 1 :] for at in range(len(whole))]
    assert flipped[8][8:12] == (1).to_bytes(4, "little")  # another version is among them
    for damaged in (*flipped, *(whole[:end] for end in range(len(whole))), whole + b"\0"):
        path.write_bytes(damaged)
        with pytest.raises(OSError, match="damaged"):
            read(files)
        assert not files.has(DIGEST)


@pytest.mark.parametrize("owner", [(bytes(32), DIGEST), (FINGERPRINT, bytes(32))])
def test_a_sound_file_of_another_model_or_page_is_refused(tmp_path, owner):
    files = PageFiles(tmp_path, FINGERPRINT)
    write(PageFiles(tmp_path, owner[0]), owner[1]).replace(write(files))
    with pytest.raises(OSError, match="not the page"):
        read(files)


def test_a_page_that_changed_while_it_was_written_leaves_no_file(tmp_path):
    with pytest.raises(OSError, match="reused"):
        PageFiles(tmp_path, FINGERPRINT).write(DIGEST, memoryview(CONTENTS), lambda: False)
    assert not list(tmp_path.glob("*/*"))


def test_writers_keep_one_bound_together_and_delete_only_the_least_used_pages(tmp_path):
    size = HEADER_BYTES + len(CONTENTS)
    writers = [(PageFiles(tmp_path, bytes([n]) * 32), Bound(tmp_path, 50 * size)) for n in range(3)]
    favourite = write(writers[0][0])
    others = [tmp_path / "notes.page", favourite.with_name("notes.page")]
    draft = favourite.with_name(f"{favourite.name}.{'0' * 16}")
    for path in (*others, draft):
        path.write_bytes(CONTENTS)
        os.utime(path, (0, 0))
    paths = []
    for number in range(200):
        files, bound = writers[number % 3]
        bound.make_room(size)
        paths.append(write(files, number.to_bytes(32)))
        os.utime(paths[-1], (number + 1, number + 1))
        assert writers[0][0].touch(DIGEST)
        assert sum(path.exists() for path in paths) < 50
    assert all(path.exists() for path in (*paths[-40:], *others))
    assert not draft.exists()
