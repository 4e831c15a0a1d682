"""The growth check's two kinds of run, briefly."""

import asyncio
from dataclasses import replace

import pytest

from bench.checkpoint import TOKENIZER
from bench.growth import CASES, cost, endurance, fresh_gateway
from trunkline.shared.checkpoint import resolve


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    log = tmp_path_factory.mktemp("growth") / "log"
    with fresh_gateway(resolve(TOKENIZER, None, weights=False), log) as gateway:
        yield gateway


@pytest.mark.parametrize("name", CASES)
def test_each_case_is_a_request_that_a_gateway_takes(gateway, name):
    assert min(asyncio.run(cost(gateway, replace(CASES[name], requests=2), size=4))) >= 0


def test_abandoned_requests_leave_nothing_running_or_open(gateway):
    figures = asyncio.run(endurance(gateway, 300))
    assert figures["disconnects"] > 60
    assert figures["left_running"] == 0
    assert figures["files_added"] < 10
