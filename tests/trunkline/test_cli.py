"""The command itself: its subcommands, help and exit statuses."""

import subprocess
import sys

import pytest

from tests.harness.server import ROOT
from trunkline import cli, commands
from trunkline.shared.settings import Settings
from trunkline.shared.settings.declare import declared


@pytest.fixture
def trunkline(monkeypatch, capsys):
    """Runs the command here, with the launches recorded. Gives its status and all that it wrote."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["trunkline", *words])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, "".join(capsys.readouterr())

    run.launched = []
    for name in ("serve", "gateway", "worker"):
        monkeypatch.setattr(commands, name, lambda s, name=name: run.launched.append((name, s)))
    for name in ("setproctitle", "configure_logging"):
        monkeypatch.setattr(cli, name, lambda *_: None)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    monkeypatch.setenv("SPT_NOENV", "1")
    return run


@pytest.mark.parametrize(
    ("line", "command"),
    [
        ("serve m", "serve"),
        ("--model-path m", "serve"),
        ("gateway m", "gateway"),
        ("worker m", "worker"),
        ("--model-path m --disaggregation-mode decode", "worker"),
    ],
)
def test_what_a_line_launches(trunkline, line, command):
    assert trunkline(*line.split())[0] == 0
    [(name, settings)] = trunkline.launched
    assert (name, settings.model.model_path) == (command, "m")


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("", 2, "doctor"),
        ("--help", 0, "batch"),
        ("--version", 0, "0."),
        ("sevre m", 2, "did you mean `serve`?"),
        ("org/model", 2, "trunkline serve MODEL"),
        ("serve", 2, "name a model"),
        ("worker m --ray-address auto", 2, "goes with `trunkline serve` only"),
        ("keys", 0, "TRUNKLINE_WORKER_SECRET_KEY="),
        ("batch -h", 0, "--concurrency"),
        ("run-batch", 2, "name two files"),
        ("bench -h", 0, "--seconds"),
        ("bench serve --model m", 2, "give a URL"),
        ("--he", 0, "batch"),
        ("doctor -h", 0, "--tp-size"),
    ],
)
def test_statuses_and_messages(trunkline, line, status, text):
    found, output = trunkline(*line.split())
    assert (found, trunkline.launched) == (status, [])
    assert text in output


@pytest.mark.parametrize("program", ["trunkline serve", "trunkline.launch_server"])
def test_help_lists_every_flag_and_the_command_imports_nothing_heavy(program):
    command = [sys.executable, "-X", "importtime", "-m", *program.split(), "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert all(item.flag in result.stdout for item in declared(Settings))
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "trunkline.cli" in imported
    assert not imported & {"torch", "numpy", "ray", "huggingface_hub", "starlette", "zmq", "yaml"}
