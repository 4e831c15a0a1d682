"""One worker on two machines, which are network namespaces or Ray's nodes, against transformers.

Every layout and kind of model runs under `--sweep 2`.
"""

import contextlib
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import Answer
from tests.harness.engine_cases import Reference
from tests.harness.network import Host
from tests.harness.ray_cluster import kill_tree, ours, ray_cluster
from tests.harness.server import Server, is_running, wait_until
from tests.harness.tokenizer import write_byte_tokenizer

LAYOUTS = {
    "tensor": "--tp 2",
    "stages": "--pp 2",
    "groups": "--tp 2 --dp 2 --enable-dp-attention --load-balance-method round_robin",
}
FAMILIES = ["deepseek_v3", "llama", "qwen3_next"]
COMMON = "--device cpu --chunked-prefill-size 64 --tokenizer-worker-num 1 --max-total-tokens 4096"
LOAD = [(3, 40), (150, 4), (40, 12), (1, 1), (70, 25)]  # tokens of a prompt, and of its answer
BY_DEFAULT = ("groups", "deepseek_v3")


def checkpoint(folder, family, **options):
    tokenizer = write_byte_tokenizer(folder)
    return tiny_checkpoint(folder / "model", family, tokenizer=tokenizer, **options)


class Client:
    def __init__(self, url, model, call=lambda function, *args, **more: function(*args, **more)):
        self.reference, self.call = Reference(model, tolerance=1e-3), call
        self.http = httpx.Client(base_url=url, timeout=240, trust_env=False)

    def states(self):
        workers = self.call(self.http.get, "/admin/workers").json()["workers"]
        return {worker["state"] for worker in workers}

    def begin(self, length, tokens):
        """Returns, once its first token is here, a function that checks all of it."""
        prompt = self.reference.prompt(length, length)
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "stream": True}
        request = self.http.build_request("POST", "/generate", json=body)
        lines = self.call(self.http.send, request, stream=True).iter_lines()
        events = (json.loads(line[6:]) for line in lines if line.startswith("data: {"))
        first = next(events)

        def finish():
            answer = [first, *events][-1]["output_ids"]
            assert len(answer) == tokens
            self.reference.assert_greedy(prompt, Answer(answer))

        return finish

    def check_uneven_load(self):
        self.begin(20, 6)()  # alone, so that any other attention group is idle
        with ThreadPoolExecutor(len(LOAD)) as threads:
            for finish in threads.map(lambda sizes: self.begin(*sizes), LOAD):
                finish()

    @contextlib.contextmanager
    def streaming(self):
        """Answers that begin before the block, and must end well after it."""
        begun = [self.begin(length, 150) for length in (5, 33)]
        yield
        for finish in begun:
            finish()


class Pair:
    """SGLang's two launch lines."""

    def __init__(self, stack, *flags, env=None):
        self.hosts = [Host(stack), Host(stack)]
        self.hosts[0].connect(self.hosts[1])
        self._stack, self._env = stack, env
        self._flags = [*COMMON.split(), "--nnodes", 2, "--dist-init-addr", "10.0.0.1:5000", *flags]

    def launch(self, node, model, *flags, **options):
        flags = *self._flags, "--node-rank", node, *flags
        server = Server(model, *flags, program=self.hosts[node].trunkline, env=self._env, **options)
        self._stack.callback(server.launch().close)
        return server

    def serve(self, model):
        nodes = [self.launch(node, model) for node in (1, 0)][::-1]
        self._stack.enter_context(nodes[0])
        wait_until(lambda: "as node 1" in nodes[1].log(), "node 1 to say that it serves")
        return Client(nodes[0].url, model, self.hosts[0].call), *nodes


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_machines_give_transformers_text_and_outlive_a_rank(
    request, stack, tmp_path, layout, family
):
    if (layout, family) != BY_DEFAULT:
        request.getfixturevalue("sweep")
    pair = Pair(stack, *LAYOUTS[layout].split())
    client, first, second = pair.serve(checkpoint(tmp_path, family))
    client.check_uneven_load()

    ranks = first.pids("rank") + second.pids("rank")
    assert pair.hosts[0].listening() == {"10.0.0.1", "127.0.0.1"}  # the second for HTTP
    assert pair.hosts[1].listening() == {"10.0.0.2"}

    with client.streaming():
        os.kill(ranks[-1], signal.SIGKILL)
    assert not any(map(is_running, ranks))
    assert "requests to move" in first.log()


def test_a_partition_a_lost_node_and_a_drain_lose_no_request(sweep, stack, tmp_path):
    model = checkpoint(tmp_path, BY_DEFAULT[1])
    pair = Pair(stack, *LAYOUTS[BY_DEFAULT[0]].split(), "--heartbeat-timeout", 4)
    client, first, second = pair.serve(model)

    with client.streaming():
        pair.hosts[1].ip("link set cable down")
        wait_until(lambda: not first.pids("rank") + second.pids("rank"), "all ranks to end")
        pair.hosts[1].ip("link set cable up")
    with client.streaming():
        second.process.kill()
        second = pair.launch(1, model)
    with client.streaming():
        second.process.terminate()
    assert second.process.wait(60) == 0
    wait_until(lambda: "has drained" in first.log())


def test_other_weights_are_named_on_both_nodes(sweep, stack, tmp_path):
    pair = Pair(stack, "--tp", 2)
    tokenizer = write_byte_tokenizer(tmp_path)
    models = [tiny_checkpoint(tmp_path / f"{n}", tokenizer=tokenizer, seed=n) for n in range(2)]
    for node in [pair.launch(node, model) for node, model in enumerate(models)]:
        assert node.process.wait(240) == 1
        assert "The nodes differ in the model's weights or config: node 0 has" in node.log()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ray_spreads_a_worker_and_replaces_its_parts(sweep, tmp_path, layout, family):
    model = checkpoint(tmp_path, family)
    flags = *COMMON.split(), *LAYOUTS[layout].split(), "--nnodes", 2
    with (
        ray_cluster() as (address, environment, (head, other)),
        Server(model, *flags, "--ray-address", address, env=environment) as server,
    ):
        client = Client(server.url, model)
        assert len(ours(head, "worker")) == len(ours(other, "worker")) > 0
        client.check_uneven_load()
        with client.streaming():
            ours(other, "worker")[0].kill()
        if family == FAMILIES[0]:
            with client.streaming():
                kill_tree(other)
        with client.streaming():
            server.process.terminate()
        assert server.process.wait(60) == 0
        wait_until(lambda: not ours(head, "worker"), "all to end")
