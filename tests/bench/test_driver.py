import socket
from dataclasses import replace

from trunkline.bench.client import Address
from trunkline.bench.driver import Target, closed_loop, open_loop
from trunkline.bench.schemas import ORDER
from trunkline.bench.workloads import Workload

SMALL = Workload(clients=3, requests=20, prompt_tokens=20, max_tokens=10)


def test_a_counted_run_sends_its_count_and_later_turns_carry_the_earlier(paced_server):
    target = Target(paced_server.address, processes=2)
    once = closed_loop(target, SMALL, "a", 0, 1)
    assert (once.ok, once.errors) == (20, 0)
    turns = closed_loop(target, replace(SMALL, turns=5), "a", 0, 1)
    assert (turns.ok, turns.errors) == (20, 0)
    assert turns.mean_in > once.mean_in + 50  # two earlier turns of 30 tokens, on average


def test_a_timed_run_counts_no_more_than_the_worker_makes(paced_server):
    load = replace(SMALL, beside=Workload(1, 1, 400, 2))
    summary = closed_loop(Target(paced_server.address, processes=2), load, "b", 1, 1)
    assert (summary.seconds, summary.errors, summary.beside.errors) == (1, 0, 0)
    assert 0 < summary.out_tok_s <= 1.05 * load.clients / 0.005
    assert summary.mean_in < 200 < summary.beside.mean_in


def test_an_open_loop_offers_its_rate(paced_server):
    summary = open_loop(Target(paced_server.address, processes=2), SMALL, "c", 1, 50)
    assert summary.errors == 0
    assert 25 < summary.req_s < 75


def test_text_that_breaks_the_schema_is_an_error(paced_server):
    summary = closed_loop(Target(paced_server.address), replace(SMALL, item=ORDER), "d", 0, 0.1)
    assert summary.errors == SMALL.clients
    assert "breaks its schema" in summary.first_error


def test_a_server_that_never_answers_ends_the_run_at_its_limit():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        target = Target(Address(*deaf.getsockname()), patience=0.3)
        summary = closed_loop(target, SMALL, "e", 0.2, 1)
    assert (summary.ok, summary.errors) == (0, SMALL.clients)
