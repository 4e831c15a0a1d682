"""Whole runs against a small HTTP server that misbehaves on request."""

import argparse
import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.harness.server import ROOT, free_port, wait_until
from trunkline.batch import command
from trunkline.batch.command import read_entries
from trunkline.batch.results import Results
from trunkline.batch.sender import Sender
from trunkline.bench.endpoint import Endpoint, Unusable
from trunkline.flags.given import UsageError


class _Handler(BaseHTTPRequestHandler):
    """A prompt is a name, and then what each attempt gets: a status, `drop` or `hang`."""

    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_GET(self):
        self._answer(200, {"data": []})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        name, *fates = body["prompt"].split()
        fate = [*fates[self.server.asked[name] :], "200"][0]
        self.server.asked[name] += 1
        if self.headers["Authorization"] == "Bearer wrong":
            self._answer(401, {})
        elif fate == "200":
            self._answer(200, {"id": f"cmpl-{name}", "text": name})
        elif fate.isdigit():
            self._answer(int(fate), {"error": {"message": f"no {name}", "code": "refused"}})
        else:
            self.close_connection = True
            if fate == "hang":
                self.rfile.read()

    def _answer(self, status, body):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class _Batch:
    def __init__(self, folder, server):
        self.source, self.target = folder / "in.jsonl", folder / "out.jsonl"
        self.asked = server.asked = Counter()
        self.url = f"http://127.0.0.1:{server.server_port}"
        self.words = [str(self.source), str(self.target), "--url", self.url]

    def write(self, *prompts):
        requests = [
            {"custom_id": prompt.split()[0], "url": "/v1/completions", "body": {"prompt": prompt}}
            for prompt in prompts
        ]
        self.source.write_text("".join(json.dumps(request) + "\n" for request in requests))

    def run(self, *flags):
        return command.run(argparse.ArgumentParser(), [*self.words, *flags])

    def results(self):
        return [json.loads(line) for line in self.target.read_bytes().splitlines()]

    def texts(self):
        return "".join(result["response"]["body"]["text"] for result in self.results())


@pytest.fixture
def batch(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.socket.listen(64)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield _Batch(tmp_path, server)
        server.shutdown()


def test_results_have_openais_shape_and_the_inputs_order(batch, capsys):
    batch.write("a 429 503", "b 400", "c 500 500 500", "d drop", "e drop drop drop")
    batch.source.write_text(batch.source.read_text() + "oops\n")
    assert batch.run() == 1
    a, b, c, d, e, bad = batch.results()
    response = {"status_code": 200, "request_id": "cmpl-a", "body": {"id": "cmpl-a", "text": "a"}}
    assert a == {"id": a["id"], "custom_id": "a", "response": response, "error": None}
    assert b["error"] == {"code": "refused", "message": "no b", "line": 2}
    assert [one["response"]["status_code"] for one in (b, c, d)] == [400, 500, 200]
    assert (e["response"], e["error"]["code"]) == (None, "connection_error")
    assert (bad["custom_id"], bad["response"], bad["error"]["line"]) == (None, None, 6)
    assert batch.asked == {"a": 3, "b": 1, "c": 3, "d": 2, "e": 3}
    said = capsys.readouterr().err
    assert "6/6" in said
    assert "2 answered, 4 failed" in said
    assert "The first failure is on line 2: 'no b'" in said


def test_a_second_run_asks_only_for_what_failed_or_is_new(batch):
    batch.write("a", "b 400", "c")
    assert batch.run() == 1
    batch.write("z", "c", "b", "a")
    assert batch.run() == 0
    assert (batch.texts(), batch.asked) == ("zcba", {"a": 1, "b": 2, "c": 1, "z": 1})
    assert sorted(os.listdir(batch.target.parent)) == ["in.jsonl", "out.jsonl"]


def test_a_run_resumes_from_a_file_cut_anywhere(batch):
    batch.write("a", "b")
    batch.run()
    whole = batch.target.read_bytes()
    first = whole.index(b"\n")
    for cut in (0, 3, 30, first - 1, first, first + 1, first + 9, len(whole) - 2, len(whole) - 1):
        for padding in (b"", b"\0" * 50):
            batch.target.write_bytes(whole[:cut] + padding)
            batch.asked.clear()
            assert batch.run() == 0
            assert batch.target.read_bytes() == whole
            if not padding:
                assert batch.asked.total() == (cut < first) + (cut < len(whole) - 1)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 130)])
def test_an_interrupted_run_goes_on(batch, number, status):
    batch.write("a", "b hang", "c", "d hang")
    process = subprocess.Popen([sys.executable, "-m", "trunkline", "batch", *batch.words], cwd=ROOT)
    try:
        wait_until(lambda: len(batch.asked) == 4 and batch.target.read_text().count("\n") == 2)
        with pytest.raises(UsageError, match="another run is writing"):
            batch.run()
        process.send_signal(number)
        assert process.wait(60) == status
    finally:
        process.kill()
    assert batch.run() == 0
    assert (batch.texts(), batch.asked) == ("abcd", {"a": 1, "b": 2, "c": 1, "d": 2})


def test_a_file_with_other_contents_is_left_alone(batch):
    batch.write("other")
    batch.run()
    for contents in (batch.target.read_bytes(), batch.source.read_bytes(), b"notes"):
        batch.target.write_bytes(contents)
        batch.write("a")
        with pytest.raises(UsageError, match="line 1 does not answer a request of this input"):
            batch.run()
        assert batch.target.read_bytes() == contents


def test_a_server_that_cannot_be_used_fails_the_run_and_not_the_lines(batch, capsys):
    batch.write("a")
    assert batch.run("--api-key", "wrong") == 2
    assert batch.run("--url", f"http://127.0.0.1:{free_port()}") == 2
    assert batch.results() == []
    said = capsys.readouterr().err
    assert "check --api-key" in said
    assert "cannot reach" in said


def test_a_server_that_stays_away_ends_the_run_with_the_answers_so_far(batch):
    batch.write("a", "b" + " 503" * 50)
    entries = read_entries(batch.source)
    with Results(batch.target, entries) as results, pytest.raises(Unusable, match="answers 503"):
        sender = Sender(Endpoint(batch.url, ""), patience=0.01)
        asyncio.run(sender.send(entries, 1, lambda entry, outcome: results.add(entry, *outcome)))
    assert batch.texts() == "a"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("{0} {0} m", "the same file"),
        ("{0} {1}", "name a model to start, or a running server"),
        ("{0} {1} {2}", "a running server with --url"),
        ("-i {0} -o {1} --url {2} --tp 2", "--tp is for starting a server"),
        ("{0}.no {1} --url {2}", "cannot be read"),
        ("{0} {0.parent} --url {2}", "not a regular file"),
    ],
)
def test_wrong_arguments_are_named(batch, words, message):
    batch.write("a")
    batch.words = words.format(batch.source, batch.target, batch.url).split()
    with pytest.raises(UsageError, match=message):
        batch.run()
