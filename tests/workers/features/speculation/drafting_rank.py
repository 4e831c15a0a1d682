"""One rank of a worker that drafts, for `test_heads.py`. Rank 0 returns what it saw."""

import json
from contextlib import closing

import torch

from tests.harness.engine import generate, job
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.settings import Settings
from trunkline.shared.settings.model import ModelSettings
from trunkline.shared.settings.speculation import SpeculationSettings
from trunkline.workers.build import build_grammars, build_rank
from trunkline.workers.engine.engine import Engine


def outcome(engine):
    """The batch is too large for drafts at first."""
    jobs = [job([n, 5, 9], 4 if n else 24, temperature=3.0, seed=n) for n in range(10)]
    answers = [answer.tokens for answer in generate(engine, jobs)]
    return answers, engine.load().drafted_tokens, engine.load().accepted_drafts


@torch.inference_mode()
def main(group, folder):
    seen = {}
    for name, (model, drafting) in json.loads((folder / "cases.json").read_text()).items():
        ranks = ModelSettings(model, tp_size=group.size)
        settings = Settings(
            model=ranks,
            speculation=SpeculationSettings(**drafting, disable_speculative_timing=True),
        )
        launch = WorkerLaunch(settings, model, 0, "", group.rank)
        rank = build_rank(launch, group)
        if group.rank:
            rank.rpc.follow()
            continue
        with closing(Engine(rank, build_grammars(launch, rank), overlap=True)) as engine:
            seen[name] = outcome(engine)
        rank.rpc.dismiss()
    return seen
