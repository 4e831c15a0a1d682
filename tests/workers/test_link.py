"""The link against plain ZMQ sockets, which can misbehave in ways that a gateway does not."""

import threading
import time

import msgspec
import pytest
import zmq

from tests.harness.server import free_port
from trunkline.protocol.rollouts import Lock, Order, PoolState, WorkerState
from trunkline.protocol.wire import (
    WIRE_VERSION,
    Abort,
    AskQuarantine,
    EndQuarantine,
    FlushCache,
    Goodbye,
    GoodbyeReason,
    Heartbeat,
    Hello,
    Load,
    Output,
    QuarantineGranted,
    Welcome,
    WorkerInfo,
)
from trunkline.shared.child import StartupError
from trunkline.shared.settings.pool import PoolSettings
from trunkline.shared.transport import frames
from trunkline.workers.link import COMMANDS_PER_TURN, Gone, Link

INFO = WorkerInfo("words", "v1", 100, 64, 16, 8, 4)


class Bench:
    """A link, whose step loop turns only while a test waits for something."""

    def __init__(self):
        self.endpoint = f"tcp://127.0.0.1:{free_port()}"
        self.link = Link(self.endpoint, PoolSettings(heartbeat_timeout=1000), INFO)
        self.context = zmq.Context()
        self.sockets = []
        self.commands = []

    def turn_until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            self.commands += self.link.receive(0.01)
            self.link.progress(Load())

    def connect(self, *commands, sequence=0):
        self.sockets.append(socket := self.context.socket(zmq.DEALER))
        socket.connect(self.endpoint)
        say(socket, sequence, *commands)
        return socket

    def join(self, name):
        socket = self.connect(Hello(WIRE_VERSION, name, "words"))
        assert isinstance(self.hear(socket), Welcome)
        return socket

    def hear(self, socket):
        while True:
            self.turn_until(lambda: socket.poll(0))
            _, message = frames.decode_report(socket.recv())
            if not isinstance(message, Heartbeat):
                return message


def say(socket, sequence, *commands):
    socket.send(msgspec.msgpack.encode((sequence, commands)))


@pytest.fixture
def bench():
    bench = Bench()
    yield bench
    bench.context.destroy(0)
    bench.link.close()


def test_another_wire_version_is_refused_by_name(bench):
    goodbye = bench.hear(bench.connect({"type": "Hello", "version": 99, "novelty": 1}))
    assert goodbye.reason == GoodbyeReason.MISMATCH
    assert f"wire version 99 and the worker {WIRE_VERSION}" in goodbye.message


def test_a_later_release_may_add_fields_and_commands(bench):
    socket = bench.join("a")
    say(socket, 1, {"type": "Novelty"}, {"type": "Abort", "numbers": [1], "novelty": 1})
    bench.turn_until(lambda: bench.commands)
    assert bench.commands == [("a", Abort([1]))]


def test_a_flood_of_commands_comes_in_parts_between_which_the_loop_steps(bench):
    socket, parts = bench.join("a"), []
    for sequence in range(1, 41):
        say(socket, sequence, *[Abort([sequence])] * 128)
    while sum(parts) < 40 * 128:
        parts.append(len(bench.link.receive(1)))
    assert max(parts) <= COMMANDS_PER_TURN


def test_commands_without_a_handshake_are_not_obeyed(bench):
    assert isinstance(bench.hear(bench.connect(FlushCache())), Goodbye)
    assert bench.hear(bench.connect(FlushCache(), sequence=7)).reason == GoodbyeReason.FORGOTTEN
    assert bench.commands == []


@pytest.mark.parametrize("data", [msgspec.msgpack.encode((2, [FlushCache()])), b"\xc1", b""])
def test_a_gap_or_garbage_ends_that_connection_alone(bench, data):
    faulty, sound = bench.join("faulty"), bench.join("sound")
    faulty.send(data)
    assert bench.hear(faulty).reason == GoodbyeReason.FORGOTTEN
    say(sound, 1, FlushCache())
    bench.turn_until(lambda: len(bench.commands) == 2)
    assert bench.commands == [("faulty", Gone()), ("sound", FlushCache())]


def test_a_gateway_that_reads_nothing_is_dropped_and_never_sees_a_gap(bench):
    socket = bench.join("deaf")
    output = Output(Load(), tokens=bytes(1000))
    for _ in range(4 * frames.OUTBOX_MESSAGES):
        bench.link.send("deaf", output)
    assert bench.link.receive(0) == [("deaf", Gone())]
    sequences = [frames.decode_report(socket.recv())[0] for _ in range(frames.OUTBOX_MESSAGES // 2)]
    assert sequences == list(range(1, len(sequences) + 1))


def test_one_gateway_at_a_time_holds_the_quarantine(bench):
    first, second, third = map(bench.join, "abc")
    for socket in (first, second, third):
        say(socket, 1, AskQuarantine(), FlushCache())
        bench.turn_until(lambda: bench.commands)
        bench.commands.clear()
    assert bench.hear(first) == QuarantineGranted()
    for waiting in (second, third):
        while waiting.poll(50):
            assert isinstance(frames.decode_report(waiting.recv())[1], Heartbeat)
    say(first, 2, EndQuarantine())
    assert bench.hear(second) == QuarantineGranted()
    second.close(0)
    assert bench.hear(third) == QuarantineGranted()


def test_another_thread_can_end_one_idle_wait(bench, monkeypatch):
    monkeypatch.setattr("trunkline.workers.link.HEARTBEAT_INTERVAL", 1000)
    threading.Timer(0.01, bench.link.wake).start()
    assert bench.link.receive(1000) == []  # or the test times out
    began = time.monotonic()
    bench.link.receive(0.05)
    assert time.monotonic() - began >= 0.05


def test_a_taken_port_stops_the_start(bench):
    with pytest.raises(StartupError, match=f"Cannot listen on {bench.endpoint}: .*in use"):
        Link(bench.endpoint, PoolSettings(), INFO)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "beyond loopback"),
        ({"worker_secret_key": "0" * 64}, "--gateway-public-keys is missing"),
    ],
)
def test_the_network_needs_a_key_and_a_list_of_gateways(settings, words):
    with pytest.raises(StartupError, match=words):
        Link("tcp://192.0.2.1:1", PoolSettings(**settings), INFO)


def test_a_trainer_and_a_gateway_of_an_earlier_release_exclude_each_other(bench):
    bench.join("earlier")
    later = bench.connect(Hello(WIRE_VERSION, "later", "words", follows=True))
    bench.hear(later)
    say(later, 1, Order(Lock()))
    assert "upgrade it first" in bench.hear(later).error
    bench.link.announce(WorkerState(PoolState(changes=1), "f", "f", 1))
    assert "cannot follow" in bench.hear(bench.connect(Hello(WIRE_VERSION, "e", "words"))).message
