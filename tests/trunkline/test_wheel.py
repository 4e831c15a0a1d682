"""A wheel claims one name, and holds every file of the source folders, data included."""

import shutil
import tarfile
import zipfile

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

from tests.harness.server import ROOT

LINKED = ("gateway", "protocol", "shared", "workers")


def files(folder):
    found = (file for file in folder.rglob("*") if "__pycache__" not in file.parts)
    return {str(file.relative_to(ROOT)) for file in found if file.is_file()}


def unpacked_sdist(folder):
    [path] = SdistBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with tarfile.open(path) as archive:
        archive.extractall(folder / "source", filter="data")
    return next((folder / "source").iterdir())


def unpacked_zip(folder):
    """As pip leaves it: each link is a file that holds its target."""
    source = folder / "source"
    for name in "trunkline", *LINKED:
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    for name in "pyproject.toml", "README.md", ".gitignore":
        shutil.copy(ROOT / name, source)
    for name in LINKED:
        (source / "trunkline" / name).unlink()
        (source / "trunkline" / name).write_text(f"../{name}")
    return source


@pytest.mark.parametrize(
    "source", [lambda _: ROOT, unpacked_sdist, unpacked_zip], ids=["checkout", "sdist", "zip"]
)
def test_the_wheel_has_one_package_whole_and_nothing_else(tmp_path, source):
    builder = WheelBuilder(str(source(tmp_path)))
    [path] = builder.build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(path) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
        [scripts] = [wheel.read(name) for name in wheel.namelist() if "entry_points" in name]
    linked = {f"trunkline/{name}" for folder in LINKED for name in files(ROOT / folder)}
    assert names == files(ROOT / "trunkline") | linked
    assert any("/kernels/tiles/" in name and ".json" in name for name in names)
    assert any("/gateway/dashboard/" in name and ".html" in name for name in names)
    assert b"trunkline = trunkline.cli:main" in scripts
