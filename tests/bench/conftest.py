import pytest

from bench.checkpoint import SHAPES, TOKENIZER, write_checkpoint
from bench.gateways import paced_gateways
from trunkline.shared.checkpoint import resolve


@pytest.fixture(scope="session")
def bench_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench") / "tiny"
    write_checkpoint(SHAPES["tiny"], resolve(TOKENIZER, None, weights=False), folder)
    return str(folder)


@pytest.fixture(scope="module")
def paced_server(bench_model, tmp_path_factory):
    """One gateway, and a worker that takes 5 ms a step."""
    with paced_gateways(bench_model, 1, 1, 5, tmp_path_factory.mktemp("paced") / "log") as running:
        yield running[0]
