"""Starting: from a wheel, from a bare checkout, and when it cannot be done."""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import httpx
import pytest

from tests.harness.probes import stream
from tests.harness.server import ROOT, Server, is_running, wait_until

OUR_FOLDERS = ("gateway", "protocol", "shared", "workers")
USERS_PROGRAM = """
import sys, httpx, trunkline
import gateway.utils, protocol.utils, shared.utils, workers.utils

print(*(each.utils.WHOSE for each in (gateway, protocol, shared, workers)))
with trunkline.Server(sys.argv[1], device="cpu", data_dir=".") as server:
    body = {"text": "Hi", "sampling_params": {"regex": "7"}}  # a grammar has a process of its own
    print(httpx.post(f"{server.url}/generate", json=body, timeout=120).json()["text"])
"""


@pytest.fixture
def environment(tmp_path):
    """A new Python that borrows our dependencies, but not the link to this checkout."""
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder


def failure(model, *flags, **options):
    """The last line of a command that must fail, leaving no process."""
    server = Server(model, *flags, **options).launch()
    try:
        children = set()
        while server.process.poll() is None:
            children |= set(server.processes().values())
            try:
                server.process.wait(0.1)
            except subprocess.TimeoutExpired:
                assert "Serving" not in server.log()
    finally:
        server.close()
    assert server.process.returncode in (1, 2)
    assert "Traceback" not in server.log()
    assert not any(map(is_running, children))
    return server.log().splitlines()[-1]


def wheel(folder):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, check=True)
    return [*folder.glob("*.whl")]


def git_url(folder):
    """Of a new repository, so that it has the files as they are now."""
    git = ["git", f"--git-dir={folder}/source.git", "-c", "user.name=t", "-c", "user.email=t@t"]
    sources = ["README.md", "pyproject.toml", *OUR_FOLDERS, "trunkline"]
    for words in (["init"], ["add", *sources], ["commit", "-m", "All"]):
        subprocess.run([*git, f"--work-tree={ROOT}", *words], cwd=ROOT, check=True)
    return [f"git+file://{folder}/source.git"]


def editable(_):
    return ["--editable", ROOT]


@pytest.mark.parametrize("source", [wheel, git_url, editable])
def test_an_install_serves_beside_a_users_own_packages(tiny_model, environment, tmp_path, source):
    python = environment / "bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-build-isolation"]
    offline = ["--no-deps", "--no-index", "--ignore-installed", "--no-compile"]
    subprocess.run([*pip, *offline, *source(tmp_path)], check=True)
    folder = tmp_path / "project"
    for name in OUR_FOLDERS:
        (folder / name).mkdir(parents=True)
        (folder / name / "utils.py").write_text("WHOSE = 'theirs'")
    for name in ("gateway", "workers"):  # the other two are namespace packages
        (folder / name / "__init__.py").touch()
    options = {"cwd": folder, "env": {"PYTHONPATH": str(folder)}}
    command = environment / "bin/trunkline"

    def output(*words):
        return subprocess.check_output(words, cwd=folder, env=os.environ | options["env"])

    assert output(python, "-c", USERS_PROGRAM, tiny_model).split() == [b"theirs"] * 4 + [b"7"]
    assert b"TRUNKLINE_WORKER_SECRET_KEY" in output(command, "keys")
    if source is wheel:  # from here on the command does as the program did, however installed
        with Server(tiny_model, program=[command], **options) as server:
            last_line = server.log().splitlines()[-1]
            assert server.url in last_line
            answer = output("sh", "-c", last_line.partition("Try: ")[2])
            assert json.loads(answer)["usage"]["completion_tokens"] > 0


def test_children_start_from_a_checkout_that_is_not_installed(tiny_model, environment):
    module = [environment / "bin/python", "-m", "trunkline"]
    with Server(tiny_model, command="gateway", program=module, env={"PYTHONPATH": ""}) as server:
        assert httpx.get(f"{server.url}/health").status_code == 503  # it has no worker


def test_a_gateway_and_a_worker_run_apart_with_new_keys(tiny_model):
    printed = subprocess.check_output(
        [sys.executable, "-m", "trunkline", "keys"], cwd=ROOT
    ).decode()
    for_workers, for_gateways = (
        dict(line.split("=") for line in part.splitlines()[1:]) for part in printed.split("#")[1:]
    )
    with (
        Server(tiny_model, command="worker", env=for_workers) as worker,
        Server(
            tiny_model, "--worker-urls", worker.url, command="gateway", env=for_gateways
        ) as front,
    ):
        wait_until(lambda: httpx.get(f"{front.url}/ready").status_code == 200)
        with stream(front.url, 3) as finish:
            assert finish() == 3
        secret = for_workers["TRUNKLINE_WORKER_SECRET_KEY"]
        assert secret not in Path(f"/proc/{worker.pids('worker')[0]}/environ").read_text()
        assert secret not in worker.log()


def test_a_port_that_another_server_shares_out_is_still_taken(tiny_model):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        port = holder.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is in use" in failure(tiny_model, "--port", port)


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        ("serve", ["--no-such-flag"], "there is no flag --no-such-flag"),
        ("serve", ["--device", "cuda"], "no GPU is visible"),
        ("serve", ["--ssl-certfile", os.devnull], "gateway-0 did not start: Cannot load the TLS"),
        ("worker", ["--host", "0.0.0.0"], "`trunkline keys`"),
        ("gateway", ["--worker-urls", "nonsense"], "'nonsense' is not a worker's URL"),
    ],
)
def test_a_failed_start_ends_with_its_cause(tiny_model, command, flags, cause):
    assert cause in failure(tiny_model, *flags, command=command, env={"CUDA_VISIBLE_DEVICES": ""})


def test_a_missing_model_is_named(tmp_path):
    assert str(tmp_path / "absent") in failure(tmp_path / "absent")


def test_a_worker_that_cannot_load_ends_the_start(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config |= {"architectures": ["BloomForCausalLM"], "model_type": "bloom"}
    (model / "config.json").write_text(json.dumps(config))
    line = failure(model)
    assert "worker-0 did not start" in line
    assert "BloomForCausalLM" in line


def test_a_worker_that_takes_too_long_ends_the_start(tiny_model, tmp_path):
    (tmp_path / "torch.py").write_text("import time; time.sleep(60)")  # the real one may be in time
    options = {"command": "worker", "env": {"PYTHONPATH": str(tmp_path)}}
    assert "--startup-timeout" in failure(tiny_model, "--startup-timeout", 1, **options)
