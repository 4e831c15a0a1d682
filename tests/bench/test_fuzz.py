"""The fuzzer's short run, and that its checks can fail. Stalls are for its long run to time."""

import json
import subprocess
import sys

import orjson
import pytest

from bench.fuzz_cases import Case, check
from bench.server import ROOT
from trunkline.bench.client import CHAT, BadAnswer, Reply


def test_requests_near_their_limits_are_answered_rightly_and_end_no_process(bench_model, tmp_path):
    path = tmp_path / "fuzz.jsonl"
    flags = ["--requests", "40", "--work", "1024", "--stall", "600", "--ours=--cpu-threads 1"]
    words = [sys.executable, "-m", "bench.fuzz", bench_model, *flags, "--results", str(path)]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    figures = json.loads(path.read_text())
    assert (figures["processes_ended"], figures["failures"]) == (0, 0)
    assert sum(figures["answers"].values()) == 40 and figures["answers"]["200"] >= 20
    assert figures["watching_requests"] > 0
    assert "Traceback" not in path.with_suffix(".log").read_text()


def answer(*texts, status=200, tokens=2):
    choices = [
        {"index": k, "message": {"content": text}, "finish_reason": "stop", "logprobs": None}
        for k, text in enumerate(texts)
    ]
    body = {"choices": choices, "usage": {"completion_tokens": tokens}, "error": {"message": "No."}}
    return Reply(0, status, [orjson.dumps(body)])


@pytest.mark.parametrize(
    "wrong",
    [
        answer("a"),
        answer("a", "a-x"),
        answer("a", "b", tokens=9),
        answer(status=400),
        answer(status=500),
    ],
)
def test_it_would_notice_a_wrong_answer(wrong):
    case = Case(0, CHAT, {"stream": False}, choices=2, max_tokens=4, stops=["-x"])
    check(case, answer("a", "b"))
    with pytest.raises(BadAnswer):
        check(case, wrong)
