"""Drafts are made only while they save time, by a clock that the work moves on."""

from types import SimpleNamespace

import pytest

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.drafting import watch_guesses
from tests.harness.engine import generate, job, open_engine
from tests.harness.heads import exact_head
from tests.harness.tokenizer import write_byte_tokenizer
from trunkline.workers.features.speculation import step_times
from trunkline.workers.runner.plain import PlainRunner

PERIOD, TOKENS = 100, 150


class Clock:
    """The model's pass takes 1, and each guess `drafting`."""

    def __init__(self, engine, monkeypatch):
        self.now, self.drafting, self._engine = 0.0, 0.0, engine
        forward = PlainRunner.forward

        def timed(runner, plan):
            self.now += runner is engine._runner
            forward(runner, plan)

        def guessed(*_):
            self.now += self.drafting

        watch_guesses(monkeypatch, guessed)
        monkeypatch.setattr(PlainRunner, "forward", timed)
        monkeypatch.setattr(step_times, "time", SimpleNamespace(perf_counter=lambda: self.now))
        monkeypatch.setattr(step_times, "PERIOD", PERIOD)

    def drafted(self, tokens=TOKENS):
        """The share of tokens that were drafts."""
        before = self._engine.load().accepted_drafts
        generate(self._engine, [job([0, 1, 2], tokens, temperature=1.0)])
        return (self._engine.load().accepted_drafts - before) / tokens


@pytest.fixture(params=["STANDALONE", "EAGLE3"])
def clock(request, tmp_path, monkeypatch):
    """Of an engine whose drafts all hold."""
    if request.param == "EAGLE3":
        model, settings = exact_head(tmp_path, "EAGLE3")
    else:
        model = tiny_checkpoint(tmp_path / "model", tokenizer=write_byte_tokenizer(tmp_path))
        settings = dict(speculative_algorithm="STANDALONE", speculative_draft_model_path=str(model))
    with open_engine(model, disable_speculative_timing=False, **settings) as engine:
        yield Clock(engine, monkeypatch)


def test_drafts_stop_when_they_cost_more_than_they_gain_and_come_back(clock):
    clock.drafting = 30
    clock.drafted()
    assert clock.drafted() < 0.25
    clock.drafting = 0.1
    clock.drafted()
    assert clock.drafted() > 0.6


def test_new_requests_get_dear_drafts_that_have_repaid_others(clock):
    """Four cost 2.2 tokens, which is more than is expected of drafts without evidence."""
    clock.drafting = 0.55
    clock.drafted()
    assert min(clock.drafted(30) for _ in range(3)) > 0.7


def test_a_brief_slowdown_does_not_end_drafts(clock):
    clock.drafted(60)
    clock.drafting = 30
    clock.drafted(40)
    clock.drafting = 0
    assert clock.drafted(40) > 0.7
