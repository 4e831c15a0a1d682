"""A server whose attention groups share their experts, with the features that cross groups.

All of it needs `--sweep 2`; `test_nodes.py` has the default case.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.e2e.test_nodes import COMMON, Client, Pair, checkpoint, stack  # noqa: F401
from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine_cases import Reference
from tests.harness.pooling import tiny_encoder
from tests.harness.probes import scrape
from tests.harness.server import Server, wait_until
from trunkline.shared.transport.keys import make_key_pair

pytestmark = pytest.mark.usefixtures("sweep")
VLLM = "-dp 2 --enable-expert-parallel --load-balance-method round_robin".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    first = checkpoint(folder := tmp_path_factory.mktemp("models"), "qwen3_moe")
    return first, tiny_checkpoint(folder / "other", "qwen3_moe", tokenizer=first, seed=1)


def post(client, path, **body):
    reply = client.call(client.http.post, path, json=body or None)
    assert reply.status_code == 200, reply.text
    return reply.json()


def wait_for_groups(client, count):
    def ready():
        workers = client.call(client.http.get, "/admin/workers").json()["workers"]
        return [worker["state"] for worker in workers] == ["ready"] * count

    wait_until(ready, "every group", 240)


def test_groups_rest_change_weights_together_and_drain_together(folders):
    with Server(folders[0], *COMMON.split(), *VLLM, "-tp", 2) as server:
        client = Client(server.url, folders[0])
        wait_for_groups(client, 2)
        client.check_uneven_load()

        def computed():
            counts = scrape(server.url)
            return [n for name, n in counts.items() if name.startswith("worker_computed_tokens")]

        wait_until(lambda: len(computed()) == 2 and all(computed()), "both groups to count")

        # A group that spun would wake the other, or never sleep itself.
        ranks = [psutil.Process(pid) for pid in server.pids("rank")]
        asleep = 0
        for _ in range(50):
            time.sleep(0.02)
            asleep += all(rank.status() == psutil.STATUS_SLEEPING for rank in ranks)
        assert asleep > 25

        with client.streaming():
            post(client, "/pause?mode=keep")
            post(client, "/resume")
        post(client, "/release_memory_occupation")
        post(client, "/resume_memory_occupation")
        changed = post(client, "/update_weights_from_disk", model_path=str(folders[1]))
        assert changed["left_out"] == {}
        client.reference = Reference(folders[1], 1e-3)
        client.check_uneven_load()

        with client.streaming():  # each new group loads the update before any serves
            ranks[3].kill()
        wait_for_groups(client, 2)
        with client.streaming():
            psutil.Process(server.processes()["worker-0.2"]).terminate()
        wait_until(lambda: "worker-0 has drained" in server.log())
        assert "Crashed" not in server.log().rpartition("restarting")[2]


def test_pages_pass_between_workers_that_span_machines(folders, stack):  # noqa: F811
    """Each role is `trunkline worker` on both machines, and has a group on each."""
    workers, gateways = make_key_pair(), make_key_pair()
    keys = {
        "TRUNKLINE_WORKER_SECRET_KEY": workers.secret,
        "TRUNKLINE_GATEWAY_PUBLIC_KEYS": gateways.public,
        "TRUNKLINE_GATEWAY_SECRET_KEY": gateways.secret,
        "TRUNKLINE_WORKER_PUBLIC_KEY": workers.public,
    }
    pair, urls = Pair(stack, "--host", "0.0.0.0", env=keys), []
    for port, role in enumerate(("prefill", "decode"), 7000):
        flags = "--disaggregation-mode", role, "--dist-init-addr", f"10.0.0.1:{port - 1000}"
        layout = "--tp", 2, "--dp", 2, "--enable-dp-attention", "--port", port
        for node in range(2):
            pair.launch(node, folders[0], *flags, *layout, command="worker")
        urls.append(f"tcp://10.0.0.1:{port}")
    flags = "--worker-urls", *urls, "--tokenizer-worker-num", 1, "--disaggregation-min-tokens", 32
    host = pair.hosts[1]
    with Server(folders[0], *flags, command="gateway", env=keys, program=host.trunkline) as gateway:
        client = Client(gateway.url, folders[0], host.call)
        wait_for_groups(client, 4)
        lengths = range(100, 180, 10)
        with ThreadPoolExecutor(len(lengths)) as threads:
            for finish in threads.map(lambda length: client.begin(length, 8), lengths):
                finish()

        def total(name):
            counts = host.call(scrape, gateway.url)
            return sum(n for key, n in counts.items() if key.startswith(f"worker_{name}"))

        pages = sum(length // 16 for length in lengths)
        wait_until(lambda: total("transferred_pages") == pages, "each page once")
        assert total("failed") == 0


def test_an_encoder_serves_under_vllms_line(tmp_path):
    tiny_encoder(tmp_path)
    with Server(tmp_path, "--device", "cpu", *VLLM) as server:
        url, body = f"{server.url}/v1/embeddings", {"input": "Hello"}
        first, second = (httpx.post(url, json=body, timeout=60).json()["data"] for _ in range(2))
        assert first == second and len(server.pids("rank")) == 2
