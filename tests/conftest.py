"""Servers that many tests share. A test that kills processes or fills queues starts its own."""

import pytest

from tests.harness.server import Server

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random Llama with Granite's tokenizer and template."""
    from tests.harness.checkpoints import tiny_checkpoint  # imports torch

    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"), "llama", tokenizer="granite")


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    with Server(tiny_model, "--device", "cpu", "--tokenizer-worker-num", 2) as server:
        yield server


@pytest.fixture(scope="session")
def smol_server():
    flags = ("--device", "cpu", "--dtype", "float32", "--tokenizer-worker-num", 2, "--dp-size", 2)
    with Server(SMOL, *flags) as server:
        yield server
