"""`make test-clients`: the examples run in an environment of their own, against real servers."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.harness.server import ROOT, Server
from trunkline.shared.checkpoint import resolve

MODEL = "ibm-granite/granite-4.0-350m"
KEY = "examples-key"
BIN = ROOT / ".venv-clients" / "bin"


@pytest.fixture(scope="session")
def folder():
    return resolve(MODEL, None, weights=True)


@pytest.fixture(scope="session")
def server():
    flags = ("--device", "cpu", "--dtype", "float32", "--context-length", 2048, "--api-key", KEY)
    flags += ("--max-total-tokens", 8192)
    with Server(MODEL, *flags) as server:
        yield server


@pytest.fixture
def example(server, tmp_path):
    """Runs one, and gives the lines that it printed."""
    assert BIN.exists(), "the clients are not installed; run `make test-clients`"
    strays = tmp_path / "strays"
    environment = os.environ | {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(Path(__file__).with_name("fence")),
        "FENCE_LOG": str(strays),
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": KEY,
        "HF_DATASETS_CACHE": str(tmp_path / "datasets"),
    }

    def run(name, *arguments, **variables):
        program = "sh" if name.endswith(".sh") else "python"
        command = [program, ROOT / "examples" / name, *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment | variables, capture_output=True, text=True
        )
        assert not strays.exists(), f"it tried to reach {strays.read_text()}"
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.splitlines()

    return run
