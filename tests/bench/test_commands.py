import json
import subprocess
import sys
from xml.etree import ElementTree

import psutil
import pytest

from bench import compare, report, results
from bench.probes import KINDS, Answer, Choice, check_answer, make_probes
from bench.results import Launch, Measurement
from bench.server import ROOT
from trunkline.bench.client import BadAnswer
from trunkline.bench.samples import Summary


def run(command, *arguments):
    words = [sys.executable, "-m", f"bench.{command}", *map(str, arguments)]
    return subprocess.run(words, cwd=ROOT, capture_output=True, text=True)


def test_chaos_loses_nothing(bench_model, tmp_path):
    path = tmp_path / "chaos.jsonl"
    flags = ["--requests", 54, "--clients", 9, "--faults", "stop", "kill", "drain"]
    done = run("chaos", bench_model, *flags, "--time-limit", 280, "--results", path)
    assert done.returncode == 0, done.stdout + done.stderr
    figures = json.loads(path.read_text())
    assert (figures["answered"], figures["compared"], figures["failures"]) == (54, 48, 0)
    assert [fault["fault"] for fault in figures["faults"]] == ["stop", "kill", "drain"]
    assert figures["failovers"] > 0


def test_real_schemas_are_judged_by_their_instances(bench_model, tmp_path):
    pair = {
        "properties": {"a": {"type": "integer"}, "b": {"format": "color"}},
        "required": ["a", "b"],
    }
    valid = [{"a": 1, "b": "red"}, {"b": "red", "a": 1}, {"a": 1, "b": "red", "c": 0}]
    tests = [{"data": data, "valid": True} for data in valid]
    tests += [{"data": data, "valid": False} for data in ({"a": 1}, {"a": 1, "b": "loud"})]
    cases = [{"name": "pair", "schema": pair, "tests": tests}, {"name": "none", "schema": False}]
    path = tmp_path / "schemas.jsonl"
    path.write_text("\n".join(map(json.dumps, cases)))
    done = run("schemas", path, "--model", bench_model)
    figures = json.loads(done.stdout)
    assert (done.returncode, figures["schemas_accepted_percent"]) == (0, 50)
    assert figures["instances"] == {
        "valid_admitted": 1,
        "valid_restricted": 2,
        "invalid_rejected": 1,
        "invalid_by_unchecked_format": 1,
        "invalid_stopped": 0,
    }


def test_chaos_would_notice_a_repeated_token():
    probe = make_probes(len(KINDS), "0")[KINDS.index("count")]
    text = probe.body["regex"]
    check_answer(probe, Answer({0: Choice(text, finishes=["stop"])}))
    with pytest.raises(BadAnswer):
        check_answer(probe, Answer({0: Choice(text.replace(" 7", " 7 7"), finishes=["stop"])}))


def test_a_peer_that_fails_loses_no_result_and_leaves_no_process(bench_model, tmp_path):
    path = tmp_path / "results.jsonl"
    peer = "sh -c 'sleep 600 & echo $!; echo out of memory; exit 3'"
    flags = ["--ours=--device cpu", "--peer", peer, "--scale", 0.01, "--results", path]
    done = run("compare", bench_model, "single", *flags)
    assert done.returncode == 1
    assert "status 3" in done.stderr and "out of memory" in done.stderr
    launch, single, failed = results.read(path)
    assert launch.seconds > 0 and failed.seconds is None
    assert (single.summary.ok, single.summary.errors) == (1, 0)
    assert "| tiny | `single` |" in done.stdout
    orphan = int((tmp_path / "results-sglang.log").read_text().splitlines()[1])
    assert not psutil.pid_exists(orphan) or psutil.Process(orphan).status() == "zombie"


@pytest.mark.parametrize("flags", [["--quantization", "fp8"], ["--ours=--quantization=fp8"]])
def test_a_precision_goes_to_both_servers_and_into_the_label(flags, tmp_path, monkeypatch):
    commands = []

    def refuse(recipe, *_):
        commands.append(recipe.command)
        raise compare.ServerFailed("not started")

    path = tmp_path / "results.jsonl"
    monkeypatch.setattr(compare, "serve", refuse)
    monkeypatch.setattr(compare, "exit_on_sigterm", lambda: None)
    monkeypatch.setattr(compare, "resolve", lambda name, *_, **__: name)
    for side in ("ours", "peer"):
        words = ["/models/8b", *flags, "--only", side, "--results", str(path)]
        monkeypatch.setattr(sys, "argv", ["compare", *words])
        assert compare.main() == 1
    assert [" ".join(words).count("--quantization fp8") for words in commands] == [1, 1]
    assert [record.model for record in results.read(path)] == ["8b-fp8"] * 2


def test_the_report_takes_medians_and_shows_errors(tmp_path):
    def measured(server, rate, errors=0):
        summary = Summary(1, errors, out_tok_s=rate, ttft_p99_ms=20, gap_max_ms=rate / 100)
        return Measurement("8b", server, "chat", summary, limit=8000)

    path = tmp_path / "results.jsonl"
    runs = [measured("Trunkline", rate) for rate in (3000, 4000, 9000)]
    for record in [Launch("8b", "Peer", "", "H100", "", 99), measured("Peer", 1600, 2), *runs]:
        results.append(path, record)
    results.append(path, Measurement("8b-fp8", "Trunkline", "chat", Summary(1, 0, out_tok_s=7000)))
    records = results.read(path)
    assert "| 8b-fp8 | `chat` | 7,000 |" in report.tables(records)
    row = "| 4,000 (3 runs) | 1,600 **2 errors** | 2.50x | 50% / 20% | 20 / 20 | 90 / 16 |"
    assert row in report.tables(records)
    report.write_chart(records, tmp_path / "chart.svg")
    texts = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"4,000  2.50x", "8b-fp8", "7,000"} <= texts
