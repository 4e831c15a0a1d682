"""A line whose head or prediction layer cannot work serves without drafts, as it once did."""

import signal
from dataclasses import replace

import pytest

from tests.harness.flags import read
from trunkline import commands
from trunkline.shared.child import StartupError
from trunkline.supervision.local import LocalDeployment

HEAD = "--speculative-algorithm EAGLE3 --speculative-draft-model-path"
SIGNALS = signal.SIGTERM, signal.SIGINT


@pytest.fixture
def started(monkeypatch):
    """The settings of each start. No process runs: one that drafts fails, and others are ended."""
    seen, handlers = [], [signal.getsignal(each) for each in SIGNALS]

    def check(deployment):
        seen.append(deployment._settings)
        if seen[-1].speculation.speculative_algorithm:
            raise StartupError("worker-0 did not start: no room")
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(LocalDeployment, "check", check)
    yield seen
    for number, handler in zip(SIGNALS, handlers, strict=True):
        signal.signal(number, handler)


@pytest.fixture
def line(tmp_path):
    """Of a model that is only as real as a supervisor looks."""
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "tokenizer.json").write_text("{}")
    (tmp_path / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    (tmp_path / "pickled").mkdir()
    (tmp_path / "pickled/pytorch_model.bin").touch()
    return f"{tmp_path} --device cpu --port 0"


@pytest.mark.parametrize("command", [commands.serve, commands.worker])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{HEAD} FOLDER/pickled", "s.save_file(torch.load("),
        (f"{HEAD} FOLDER/absent", "neither a folder nor a Hub name"),
        (f"{HEAD} FOLDER/. --speculative-num-steps 9", "no room"),
        ("--speculative-config.method qwen3_next_mtp", "no room"),
    ],
)
def test_a_start_that_fails_is_repeated_without_drafts(
    started, line, tmp_path, caplog, command, flags, cause
):
    asked = read(f"{line} {flags.replace('FOLDER', str(tmp_path))}")
    command(asked)
    assert started[-1] == read(line)
    [warning] = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert f"without --speculative-algorithm {asked.speculation.speculative_algorithm}" in warning
    assert cause in warning


def test_other_drafters_are_not_left_out(started, line):
    before = [signal.getsignal(each) for each in SIGNALS]
    with pytest.raises(StartupError, match="no room"):
        commands.serve(read(f"{line} --speculative-algorithm NGRAM"))
    assert len(started) == 1
    assert [signal.getsignal(each) for each in SIGNALS] == before


def test_no_start_follows_a_signal(started, line, monkeypatch):
    check = LocalDeployment.check
    monkeypatch.setattr(
        LocalDeployment, "check", lambda own: (signal.raise_signal(signal.SIGTERM), check(own))
    )
    commands.serve(read(f"{line} --speculative-algorithm NEXTN"))
    assert len(started) == 1


def test_a_program_may_name_a_head_in_its_models_place(started, line, tmp_path):
    """`trunkline.Server` and `batch` call `serve` too."""
    named = f'{{"speculators_config": {{"verifier": {{"name_or_path": "{tmp_path}"}}}}}}'
    (tmp_path / "pickled/config.json").write_text(named)
    settings = read(line)
    head = replace(settings.model, model_path=str(tmp_path / "pickled"))
    commands.serve(replace(settings, model=head))
    assert started[-1].model == settings.model
