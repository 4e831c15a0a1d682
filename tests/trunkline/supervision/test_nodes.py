"""The supervisors of a worker's nodes, on real sockets, with ranks that only stand in."""

import socket
from contextlib import closing

import pytest

from tests.harness.flags import read
from tests.harness.server import free_port, wait_until
from trunkline.shared.child import StartupError
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.transport.keys import make_key_pair
from trunkline.supervision import meeting
from trunkline.supervision.meeting import Client, Server
from trunkline.supervision.nodes import FirstNode, OtherNode
from trunkline.supervision.roles import NodesError, check_nodes
from trunkline.supervision.supervisor import WorkerService

RANK = """
import os, signal, sys
channel = int(os.environ["_TRUNKLINE_CHANNEL"])
if b"/broken" in open(channel, "rb", closefd=False).read():
    os.write(channel, b"failed no room\\n")
    sys.exit(1)
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
os.write(channel, b"ready\\n")
signal.pause()
"""


class Nodes:
    def __init__(self):
        self.line = f"m --tp 6 --dist-init-addr 127.0.0.1:{free_port()} --watchdog-timeout 600"
        self.running, self.errors = {}, {}

    def start(self, node, flags="--nnodes 2", folder="/sound"):
        settings = read(f"{self.line} --node-rank {node} {flags}")
        end = (Client if node else Server)(settings)
        ranks = [WorkerLaunch(settings, folder, 0, "", rank=node)]
        service = (OtherNode if node else FirstNode)(ranks, end)
        self.running[service] = end
        return service

    def end(self, service):
        service.kill()
        self.running.pop(service).close()
        wait_until(lambda: all(p.check(0) or p.status is not None for p in service._processes))

    def until(self, condition, frozen=()):
        def tick():
            for service in [each for each in self.running if each not in frozen]:
                try:
                    service.check(0.1)
                except StartupError as error:
                    self.errors[service] = error
                    self.end(service)
            return condition()

        wait_until(tick)

    def until_all_serve(self, starts):
        first = next(each for each in self.running if isinstance(each, FirstNode))
        self.until(lambda: first.starts == starts and all(each.ready for each in self.running))
        assert len({each._status.attempt for each in self.running if each is not first}) == 1


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    (tmp_path / "stand_in.py").write_text(RANK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(WorkerService, "module", "stand_in")
    nodes = Nodes()
    yield nodes
    for service in [*nodes.running]:
        nodes.end(service)


def test_all_ranks_start_again_whatever_ends(nodes, caplog):
    three = "--nnodes 3"
    last, first = nodes.start(2, three), nodes.start(0, three)
    nodes.until(lambda: 2 in first._members)
    assert not first.running
    second = nodes.start(1, three)
    nodes.until_all_serve(1)

    last._processes[0].kill()
    nodes.until_all_serve(2)
    assert second.starts == 2 and "node 2: worker-0.2: ended by signal 9" in caplog.text

    nodes.end(second)
    nodes.until(lambda: not (first.running or last.running))
    second = nodes.start(1, three)
    nodes.until_all_serve(3)

    nodes.end(first)
    first = nodes.start(0, three)
    nodes.until_all_serve(1)
    assert (second.starts, last.starts, nodes.errors) == (2, 4, {})


def test_each_side_gives_up_a_silent_other_and_takes_it_back(nodes, caplog):
    first, second = (nodes.start(node, "--nnodes 2 --heartbeat-timeout 3") for node in range(2))
    nodes.until_all_serve(1)
    nodes.until(lambda: not first.running, frozen=[second])
    assert "node 1: it was silent for 3 s" in caplog.text
    nodes.until_all_serve(2)
    nodes.until(lambda: not second.running, frozen=[first])
    nodes.until_all_serve(3)


def test_a_node_that_stops_has_the_worker_drain(nodes, caplog):
    caplog.set_level("INFO")
    first, second = nodes.start(0), nodes.start(1)
    nodes.until_all_serve(1)
    second.stop()
    nodes.until(lambda: not (first.running or second.running))
    assert "worker-0 has drained" in caplog.text and first.starts == 1


@pytest.mark.parametrize("broken", [0, 1])
def test_a_failed_start_is_explained_on_every_node(nodes, broken):
    for node in range(2):
        nodes.start(node, folder="/broken" if node == broken else "/sound")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FirstNode, "ready", False)
        nodes.until(lambda: len(nodes.errors) == 2)
    assert all("no room" in str(error) for error in nodes.errors.values())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--nnodes 3", "--nnodes: node 0 has 2, and node 1 has 3."),
        (
            "--nnodes 2 --kv-cache-dtype fp8",
            "--kv-cache-dtype: node 0 has auto, and node 1 has fp8",
        ),
        ("--nnodes 2 --context-length 99", "--context-length: node 0 has none, and node 1 has 99"),
        ("--nnodes 2", "Trunkline's release: node 0 has"),
    ],
)
def test_a_difference_is_named_on_both_nodes(nodes, monkeypatch, flags, words):
    nodes.start(0)
    if "release" in words:
        monkeypatch.setattr(meeting, "release", lambda: "99")
    nodes.start(1, flags)
    nodes.until(lambda: len(nodes.errors) == 2)
    assert all(
        isinstance(each, NodesError) and words in str(each) for each in nodes.errors.values()
    )


def test_a_wrong_node_or_stray_bytes_do_not_disturb_a_worker_that_serves(nodes):
    first = nodes.start(0)
    nodes.start(1, "--nnodes 2 --port 1 --served-model-name other --mem-fraction-static 0.5")
    nodes.until_all_serve(1)
    with socket.create_connection(first._server.address[1:]) as stray:
        stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
    with closing(Client(read(f"{nodes.line} --nnodes 2"))) as garbled:
        twice = nodes.start(1)
        nodes.until(lambda: garbled.send([1, "x"]) or twice in nodes.errors)
    assert "Two nodes have --node-rank 1" in str(nodes.errors[twice])
    nodes.until_all_serve(1)


def test_with_a_key_only_its_holders_are_heard(nodes):
    ours, other = (f"--nnodes 2 --worker-secret-key {make_key_pair().secret}" for _ in range(2))
    first = nodes.start(0, ours)
    strangers = [nodes.start(1, f"{flags} --startup-timeout 2") for flags in (other, "--nnodes 2")]
    nodes.until(lambda: nodes.errors.keys() == {*strangers})
    assert not first.starts and "the same --dist-init-addr" in str(nodes.errors[strangers[0]])
    nodes.start(1, ours)
    nodes.until_all_serve(1)


def test_node_0_names_the_nodes_that_never_came(nodes):
    first = nodes.start(0, "--nnodes 3 --startup-timeout 1")
    nodes.until(lambda: nodes.errors)
    assert "No word from nodes 1, 2 after 1 s (--startup-timeout)" in str(nodes.errors[first])


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        line = f"m --tp 2 --nnodes 2 --dist-init-addr localhost:{taken.getsockname()[1]}"
        with pytest.raises(NodesError, match=r"Cannot listen at .* in use"):
            Server(read(line))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--tp 3 --dist-init-addr h:1", "--nnodes 2 must divide the worker's 3 ranks"),
        ("--tp 2 --node-rank 2", "must be below --nnodes 2"),
        ("--tp 2", "needs --dist-init-addr HOST:PORT"),
        *((f"--tp 2 --dist-init-addr {bad}", "not '") for bad in ("h", "h:99999", "::1:5", "h:x")),
        ("--tp 2 --dist-init-addr h:0", "not 0"),
        ("--tp 2 --ray-address auto --node-rank 1", "leave --node-rank out"),
        ("--tp 2 --dist-init-addr h:1 --disaggregation-mode decode", "--worker-secret-key"),
    ],
)
def test_a_line_that_cannot_span_is_refused(flags, words):
    with pytest.raises(StartupError, match=words):
        check_nodes(read(f"m --nnodes 2 {flags}"))
