"""Servers that many tests share. A test that kills processes or fills queues starts its own."""

import functools
import gc
import sys

import pytest

from tests.harness.server import Server

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each process of pytest-xdist would start these for itself, so files that share one stay together.
SHARED = {
    "tiny_server": "servers",
    "smol_server": "servers",
    "tools": "dialects",
    "seeing": "seeing",
}


def pytest_addoption(parser):
    parser.addoption("--sweep", type=int, default=1, help="N times the seeds, and whole models")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports torch, transformers and the SDKs, whose objects are never garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports at exit that its objects have leaked


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.pluginmanager.hasplugin("xdist"):
        return
    groups = {
        item.path: SHARED[name] for item in items for name in SHARED.keys() & item.fixturenames
    }
    for item in items:
        item.add_marker(pytest.mark.xdist_group(groups.get(item.path, item.location[0])))


@pytest.fixture(scope="session", autouse=True)
def _read_certificates_once():
    """Or every `httpx.get` takes 50 ms to read the system's, even for plain HTTP."""
    if transport := sys.modules.get("httpx._transports.default"):
        transport.create_ssl_context = functools.cache(transport.create_ssl_context)


@pytest.fixture(scope="session")
def seeds(pytestconfig):
    """`seeds(count, case)` gives each case of a test its own, and more of them under `--sweep`."""
    times = pytestconfig.getoption("sweep")
    return lambda count, case=0: range(case * count, (case + times) * count)


@pytest.fixture
def sweep(pytestconfig):
    if pytestconfig.getoption("sweep") == 1:
        pytest.skip("only with --sweep")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama with Granite's template and a tenth of its tokens."""
    from tests.harness.checkpoints import tiny_checkpoint  # imports torch

    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"), tokenizer="granite", abridged=True)


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    with Server(tiny_model, "--device", "cpu", "--tokenizer-worker-num", 2) as server:
        yield server


@pytest.fixture(scope="session")
def seeing():
    """A real gateway for SmolVLM's tokenizer and template, before a worker that has no model."""
    from tests.harness.pictures import seeing_gateway

    with seeing_gateway() as running:
        yield running


@pytest.fixture(scope="session")
def smol_server():
    flags = ("--device", "cpu", "--dtype", "float32", "--tokenizer-worker-num", 2, "--dp-size", 2)
    with Server(SMOL, *flags) as server:
        yield server
