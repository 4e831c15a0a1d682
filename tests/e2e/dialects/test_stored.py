"""Stored responses while gateways and the store die."""

import os
import signal

import openai
import pytest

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


def test_a_dead_gateways_background_response_fails(redis_backed, doors):
    one, other = doors(redis_backed)
    name = one.responses.create(**ENDLESS, background=True).id
    stream = other.responses.retrieve(name, stream=True)
    events = [next(stream).to_dict() for _ in range(5)]
    replace_gateway(redis_backed, "gateway-0", signal.SIGKILL)
    response = check_life_cycle(events + [event.to_dict() for event in stream])
    assert "is gone" in response["error"]["message"]
    assert other.responses.retrieve(name).status == "failed"


def test_a_draining_gateway_works_on_then_fails_what_is_left(redis_backed, doors):
    one, other = doors(redis_backed)
    # Its deadline can only end the second if the gateway is still at work a second later.
    timed = ENDLESS | {"extra_body": {"ignore_eos": True, "timeout": 1.5}}
    names = [one.responses.create(**fields, background=True).id for fields in (ENDLESS, timed)]
    replace_gateway(redis_backed, "gateway-0", signal.SIGTERM)
    for name, cause in zip(names, ("has stopped", "deadline"), strict=True):
        *_, last = other.responses.retrieve(name, stream=True)
        assert cause in last.response.error.message
