"""One rank of a deterministic worker. Rank 0 returns its answers: alone, and disturbed."""

from collections import Counter
from contextlib import closing

import torch

from tests.harness.invariance import ON, alone, disturbed, seeded_jobs
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.settings import EngineSettings, Settings
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.build import build_grammars, build_rank
from trunkline.workers.engine.engine import Engine

JOBS = seeded_jobs(3, longest=24, answer=4)[:3]


@torch.inference_mode()
def main(group, folder):
    model = ModelSettings(str(folder), tp_size=group.size, **ON)
    settings = Settings(model=model, engine=EngineSettings(max_total_tokens=1024))
    launch = WorkerLaunch(settings, str(folder), 0, "", group.rank)
    rank = build_rank(launch, group)
    if group.rank:
        return rank.rpc.follow()
    with closing(Engine(rank, build_grammars(launch, rank), overlap=True)) as engine:
        answers = alone(engine, JOBS), disturbed(engine, JOBS, 0, Counter())
    rank.rpc.dismiss()
    return answers
