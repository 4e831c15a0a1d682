"""The manual's links lead somewhere, and its launch lines are ones that the command takes."""

import re
import shlex

import pytest

from tests.harness.server import ROOT
from trunkline.cli import launch_settings

PAGES = [ROOT / "README.md", ROOT / "bench/README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def launch_lines():
    for page in PAGES:
        for block in BLOCK.findall(page.read_text()):
            joined = block.replace("\\\n", " ")
            yield from re.findall(r"trunkline (serve|worker|gateway) (.*)", joined)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text()))
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize(("command", "line"), [*launch_lines()])
def test_launch_lines(command, line):
    reading = launch_settings(command, shlex.split(line, comments=True), {})
    assert reading.settings.model.model_path and not reading.warnings
