"""`trunkline gateway` and `trunkline worker` in separate network namespaces, joined by cables."""

import contextlib
import sys

import httpx
import pytest

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.network import Host
from tests.harness.server import Server, wait_until
from trunkline.shared.transport.keys import make_key_pair

PORT = 7000
WORKERS = [f"tcp://10.0.{n}.2:{PORT}" for n in range(2)]
WORKER_KEYS, GATEWAY_KEYS = make_key_pair(), make_key_pair()


class Deployment:
    def __init__(self, stack, model, folder):
        self.front, self.backs = Host(stack), [Host(stack), Host(stack)]
        self.hosts_file = folder / "hosts"
        self.name_workers(0, 1)
        self.workers = []
        for n, back in enumerate(self.backs):
            self.front.connect(back, n)
            keys = {
                "TRUNKLINE_WORKER_SECRET_KEY": WORKER_KEYS.secret,
                "TRUNKLINE_GATEWAY_PUBLIC_KEYS": GATEWAY_KEYS.public,
            }
            flags = ("--host", "0.0.0.0", "--port", PORT, "--device", "cpu")
            worker = Server(model, *flags, command="worker", env=keys, program=back.trunkline)
            stack.callback(worker.launch().close)
            self.workers.append(worker)
        self.server = stack.enter_context(self.gateway(model, GATEWAY_KEYS))

    def gateway(self, model, keys):
        """It finds the workers by a name in a hosts file that only it sees."""
        mount = 'mount --bind "$0" /etc/hosts && exec "$@"'
        program = [*self.front.enter, "unshare", "--mount", "sh", "-c", mount, self.hosts_file]
        return Server(
            model,
            *("--worker-urls", f"dns://workers:{PORT}", "--tokenizer-worker-num", 1),
            *("--heartbeat-timeout", 2, "--load-balance-method", "round_robin"),
            command="gateway",
            env={
                "TRUNKLINE_GATEWAY_SECRET_KEY": keys.secret,
                "TRUNKLINE_WORKER_PUBLIC_KEY": WORKER_KEYS.public,
            },
            program=[*program, sys.executable, "-m", "trunkline"],
        )

    def name_workers(self, *numbers):
        self.hosts_file.write_text("".join(f"10.0.{n}.2 workers\n" for n in numbers))

    def get(self, path, gateway=None):
        url = (gateway or self.server).url + path
        return self.front.call(httpx.get, url, timeout=60, trust_env=False)

    def ready(self):
        workers = self.get("/admin/workers").json()["workers"]
        return [worker["url"] for worker in workers if worker["state"] == "ready"]

    def begin(self, seed):
        """The first piece of a stream, and an iterator over the rest."""
        stream = self.front.call(
            self.server.client.chat.completions.create,
            model="default",
            messages=[{"role": "user", "content": "Once"}],
            max_tokens=400,
            seed=seed,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        pieces = (chunk.choices[0].delta.content or "" for chunk in stream)
        return next(pieces), pieces


def texts(begun):
    return [first + "".join(rest) for first, rest in begun]


@pytest.fixture(scope="module")
def deployment(tiny_model, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        deployment = Deployment(stack, tiny_model, tmp_path_factory.mktemp("deployment"))
        wait_until(lambda: deployment.ready() == WORKERS, "both workers", timeout=240)
        yield deployment


def test_streams_survive_a_partition_from_one_worker_and_then_from_both(deployment):
    expected = texts([deployment.begin(seed) for seed in range(2)])

    begun = [deployment.begin(seed) for seed in range(2)]  # one on each worker
    deployment.backs[0].ip("link set cable down")
    wait_until(lambda: deployment.ready() == WORKERS[1:])
    assert texts(begun) == expected

    begun = [deployment.begin(seed) for seed in range(2)]
    deployment.backs[1].ip("link set cable down")
    wait_until(lambda: deployment.get("/health").status_code == 503)
    deployment.backs[0].ip("link set cable up")
    assert texts(begun) == expected
    assert "with 1 requests to move" in deployment.server.log()
    assert "with 2 requests to move" in deployment.server.log()

    deployment.backs[1].ip("link set cable up")
    wait_until(lambda: deployment.ready() == WORKERS)


def test_workers_leave_and_join_with_their_name(deployment):
    deployment.name_workers(1)
    wait_until(lambda: deployment.ready() == WORKERS[1:])
    deployment.name_workers(0, 1)
    wait_until(lambda: deployment.ready() == WORKERS)


def test_a_gateway_without_the_key_or_with_another_model_is_refused(
    deployment, tiny_model, tmp_path
):
    other_model = tiny_checkpoint(tmp_path, tokenizer="smollm2", abridged=True)
    refused = {
        "not in its --gateway-public-keys": deployment.gateway(tiny_model, make_key_pair()),
        "different models": deployment.gateway(other_model, GATEWAY_KEYS),
    }
    with contextlib.ExitStack() as stack:
        for gateway in refused.values():
            stack.callback(gateway.launch().close)
        for words, gateway in refused.items():
            wait_until(lambda words=words, gateway=gateway: words in gateway.log(), words)
            with gateway:
                assert deployment.get("/health", gateway).status_code == 503
    assert deployment.ready() == WORKERS
