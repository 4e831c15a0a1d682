"""A worker of two stages gives one rank's answers, and loses none when a stage dies."""

import os
import signal

import pytest

from tests.e2e import test_disaggregation as split
from tests.e2e.test_tensor_parallel import answers, ask, endless
from tests.harness.server import Server, is_running, wait_until

FLAGS = "--device", "cpu", "--pipeline-parallel-size", 2, "--tokenizer-worker-num", 1


@pytest.mark.parametrize("victim", ["worker-0.1", "worker-0"])
def test_streams_go_on_after_a_stage_is_killed(tiny_model, tiny_server, request, victim):
    if victim == "worker-0":
        request.getfixturevalue("sweep")
    options = {"max_tokens": 150, "extra_body": {"ignore_eos": True}, "temperature": 1}
    stories = [options | {"seed": seed} for seed in range(3)]
    expected = [
        ask(tiny_server, "Tell a story.", each).choices[0].message.content for each in stories
    ]
    with Server(tiny_model, *FLAGS, "--chunked-prefill-size", 32) as server:
        before = server.processes()
        streams = [ask(server, "Tell a story.", each | {"stream": True}) for each in stories]
        os.kill(before[victim], signal.SIGKILL)
        for stream, text in zip(streams, expected, strict=True):
            assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == text
        with endless(server):
            assert answers(server) == answers(tiny_server)
        assert not any(is_running(before[name]) for name in ("worker-0", "worker-0.1"))


def test_stages_hand_their_pages_to_another_workers(sweep, tiny_model, tiny_server):
    with Server(tiny_model, *FLAGS, "--prefill-workers", 1, "--decode-workers", 1) as server:
        wait_until(lambda: split.roles(server.url) == ["prefill", "decode"], "both workers")
        split.assert_same(split.ask(server, "a"), split.ask(tiny_server, "a"))
        wait_until(lambda: split.total(server, "transferred_pages") > 0, "the pages' count")
        assert split.total(server, "failed") == 0
