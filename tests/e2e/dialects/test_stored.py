"""Stored responses and batches while gateways and the store die."""

import copy
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import psutil
import pytest

from tests.harness.batches import check_growing, ended, growing, line, start
from tests.harness.dialects import check_life_cycle
from tests.harness.redis_server import RedisServer
from tests.harness.server import Server, wait_until

SHORT = {"model": "default", "input": "Hello", "max_output_tokens": 4, "temperature": 0}
ENDLESS = {"model": "default", "input": "Go on", "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as redis:
        yield redis


@pytest.fixture(scope="module")
def redis_backed(tiny_model, redis):
    flags = ["--device", "cpu", "--tokenizer-worker-num", 2, "--store", redis.url]
    flags += ["--max-running-requests", 16]
    with Server(
        tiny_model, *flags, "--background-lease-seconds", 3, "--drain-timeout", 2
    ) as server:
        yield server


def replace_gateway(server, name, sign):
    old = server.processes()[name]
    os.kill(old, sign)
    wait_until(lambda: server.processes().get(name, old) != old, f"a new {name}")


def test_sqlite_serves_them_after_every_gateway_is_killed(server, one, doors):
    response = one.responses.create(**SHORT)
    for name in "gateway-0", "gateway-1":
        replace_gateway(server, name, signal.SIGKILL)
    for door in doors(server, "ann-key"):
        assert door.responses.retrieve(response.id) == response


def test_redis_is_shared_and_its_password_stays_secret(redis_backed, redis, doors):
    one, other = doors(redis_backed)
    first = one.responses.create(**SHORT)
    assert other.responses.retrieve(first.id) == first
    second = other.responses.create(**SHORT, previous_response_id=first.id)
    assert len(one.responses.input_items.list(second.id).data) == 3
    running = one.responses.create(**ENDLESS, background=True)
    assert other.responses.cancel(running.id).status == "cancelled"
    assert redis.password not in one.http.get("/server_info").text + redis_backed.log()


def test_a_batch_on_redis_outlives_its_gateway(redis_backed, doors):
    one, other = (door.openai for door in doors(redis_backed))
    lines = growing(12)
    with slowed(psutil.Process(*redis_backed.pids("worker"))):
        name = start(one, lines).id
        wait_until(lambda: other.batches.retrieve(name).request_counts.completed)
        replace_gateway(redis_backed, "gateway-0", signal.SIGKILL)
    assert other.batches.retrieve(name).status == "in_progress"
    check_growing(other, name, lines)


def test_a_batch_outlives_the_whole_server(tiny_model, tmp_path):
    flags = ["--device", "cpu", "--data-dir", tmp_path, "--background-lease-seconds", 2]
    lines = growing(12)
    with Server(tiny_model, *flags) as server:
        with slowed(psutil.Process(*server.pids("worker"))):
            name = start(server.client, lines).id
            wait_until(lambda: server.client.batches.retrieve(name).request_counts.completed)
            running = server.client.responses.create(**ENDLESS, background=True).id
            _, heard = first_delta(server.client, running)
        killed_at = time.time()
        for pid in [server.process.pid, *server.processes().values()]:
            os.kill(pid, signal.SIGKILL)
    with Server(tiny_model, *flags) as server:
        results = check_growing(server.client, name, lines)
        made = [result["response"]["body"]["created"] for result in results]
        assert made[0] < killed_at < made[-1]  # what was done is not done again
        server.client.responses.cancel(running)
        rest = server.client.responses.retrieve(running, stream=True, starting_after=len(heard) - 1)
        assert (
            check_life_cycle(heard + [event.to_dict() for event in rest])["status"] == "cancelled"
        )


def test_a_request_does_not_wait_behind_a_batch(redis_backed, doors):
    client = doors(redis_backed)[0].openai
    endless = [line(str(k), prompt="Go", max_tokens=8000, ignore_eos=True) for k in range(20)]
    name = start(client, endless).id
    wait_until(lambda: httpx.get(f"{redis_backed.url}/load").json()["server_load"] == 20)
    assert client.responses.create(**SHORT).output_text
    assert client.batches.cancel(name).request_counts.completed == 0
    assert len(ended(client, name)[2]) == 20


def test_without_redis_only_what_needs_it_fails(redis_backed, redis, doors):
    door, _ = doors(redis_backed)
    cut_short = door.responses.create(**ENDLESS, stream=True, extra_headers={"x-request-id": "cut"})
    door.responses.create(**ENDLESS, background=True)
    redis.kill()
    try:
        for fields in {}, {"stream": True}, {"background": True}:
            with pytest.raises(openai.InternalServerError) as caught:
                door.responses.create(**SHORT, **fields)
            assert (caught.value.status_code, caught.value.code) == (503, "store_unavailable")
        assert door.responses.create(**SHORT, store=False).output_text
        assert door.http.get("/health").status_code == 200
        door.post("/abort_request", rid="cut")
        response = check_life_cycle([event.to_dict() for event in cut_short])
        assert "store is unavailable" in response["error"]["message"]
        door.wait_for_idle_workers()  # the background response has lost its lease
    finally:
        redis.start()
    assert door.responses.retrieve(door.responses.create(**SHORT).id).output_text
    assert redis.password not in redis_backed.log()


def first_delta(door, name):
    """The stream, and its events until there is some output."""
    stream, events = door.responses.retrieve(name, stream=True), []
    while not events or "delta" not in events[-1]:
        events.append(next(stream).to_dict())
    return stream, events


def gist(response):
    """All that does not differ between two runs of one seeded request."""
    output = copy.deepcopy(response["output"])
    for item in output:
        item.pop("call_id", None)
        del item["id"]
        for part in item.get("content", ()):
            part["logprobs"] = [entry["bytes"] for entry in part.get("logprobs", ())]
    usage = response["usage"]
    return response["status"], output, usage["total_tokens"], usage["output_tokens_details"]


def test_a_killed_gateways_responses_are_carried_on_unchanged(server, one, other, doors):
    long = {"type": "array", "items": {"type": "boolean"}, "minItems": 200}
    schema = {"type": "object", "properties": {"a": long}, "required": ["a"]}
    kinds = [
        {"top_logprobs": 1, "extra_body": {"ignore_eos": True, "stop": ["e zzz"]}},
        {"reasoning": {"effort": "low"}, "extra_body": {"thinking_budget": 280}},
        {"tools": [{"type": "function", "name": "f", "parameters": schema}]},
    ]
    kinds[2] |= {"tool_choice": "required", "extra_body": {}}
    for fields in kinds:
        fields |= {"model": "default", "input": "Go on", "max_output_tokens": 300}
        fields["extra_body"]["seed"] = 7
    [worker] = map(psutil.Process, server.pids("worker"))
    with ThreadPoolExecutor() as threads:
        undisturbed = list(threads.map(lambda fields: other.responses.create(**fields), kinds))
    with slowed(worker):
        names = [one.responses.create(**fields, background=True).id for fields in kinds]
        begun = [first_delta(other, name) for name in names]
        replace_gateway(server, "gateway-0", signal.SIGKILL)
    assert {other.responses.retrieve(name).status for name in names} == {"in_progress"}
    for expected, name, (stream, heard) in zip(undisturbed, names, begun, strict=True):
        unbroken = heard + [event.to_dict() for event in stream]
        response = check_life_cycle(unbroken)
        resumed = one.responses.retrieve(name, stream=True, starting_after=len(heard) - 1)
        assert heard + [event.to_dict() for event in resumed] == unbroken
        assert gist(response) == gist(expected.to_dict())


@contextmanager
def slowed(process):
    """It runs for a tenth of the time, so that no answer ends too soon."""
    over = threading.Event()

    def throttle():
        while not over.wait(0.01):
            process.suspend()
            over.wait(0.09)
            process.resume()

    with ThreadPoolExecutor() as threads:
        threads.submit(throttle)
        try:
            yield
        finally:
            over.set()


def test_a_takeover_makes_no_tool_call_twice(server, one, other, tools, asking):
    tools.log.clear()
    adding = asking("add", bias={"<|end_of_text|>": -50}, max_tool_calls=1)
    names = [one.responses.create(**adding, background=True).id]
    wait_until(lambda: other.responses.retrieve(names[0]).output_text, "the second turn")
    with slowed(psutil.Process(*server.pids("worker"))):
        names.append(one.responses.create(**asking("hang"), background=True).id)
        wait_until(lambda: len(tools.log) == 2, "the call that hangs")
        replace_gateway(server, "gateway-0", signal.SIGKILL)
    before = other.responses.retrieve(names[0])
    wait_until(lambda: other.responses.retrieve(names[0]).output_text != before.output_text)
    added = other.responses.cancel(names[0])
    assert added.output[:2] == before.output[:2]
    assert added.output_text.startswith(before.output_text)
    hung = check_life_cycle([e.to_dict() for e in other.responses.retrieve(names[1], stream=True)])
    assert hung["status"] == "completed"
    assert "may or may not" in hung["output"][1]["error"]["content"]
    assert sorted(entry[0] for entry in tools.log if entry[0] != "cancelled") == ["add", "hang"]


def test_a_draining_gateway_works_on_then_hands_over_what_is_left(redis_backed, doors):
    one, other = doors(redis_backed)
    timed = ENDLESS | {"extra_body": {"ignore_eos": True, "timeout": 1.5}}
    endless, timed = [one.responses.create(**f, background=True).id for f in (ENDLESS, timed)]
    [worker] = map(psutil.Process, redis_backed.pids("worker"))
    with slowed(worker):
        replace_gateway(redis_backed, "gateway-0", signal.SIGTERM)
        wait_until(lambda: f"Taking over {endless}" in redis_backed.log(), "the hand-over")
    assert "deadline" in other.responses.retrieve(timed).error.message
    before = other.responses.retrieve(endless).output_text
    wait_until(lambda: other.responses.retrieve(endless).output_text != before, "more text")
    assert other.responses.cancel(endless).output_text.startswith(before)
