"""One rank of a worker that takes images, for `test_families.py`. Rank 0 returns the answers."""

from contextlib import closing

import msgspec
import torch

from tests.harness.engine import generate
from trunkline.protocol.wire import Job
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.settings import Settings
from trunkline.shared.settings.engine import EngineSettings
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.build import build_grammars, build_rank
from trunkline.workers.engine.engine import Engine

FAMILIES = "qwen3_vl", "gemma3"
Cases = tuple[dict[str, Job], dict[str, dict[bytes, bytes]]]


def write_cases(folder, jobs, pixels):
    (folder / "cases").write_bytes(msgspec.msgpack.encode((jobs, pixels)))


@torch.inference_mode()
def main(group, folder):
    jobs, pixels = msgspec.msgpack.decode((folder / "cases").read_bytes(), type=Cases)
    answers, sizes = {}, EngineSettings(chunked_prefill_size=38, max_total_tokens=1024)
    for family, job in jobs.items():
        model = str(folder / family)
        settings = Settings(model=ModelSettings(model, tp_size=group.size), engine=sizes)
        launch = WorkerLaunch(settings, model, 0, "", group.rank)
        rank = build_rank(launch, group)
        if group.rank:
            rank.rpc.follow()
            continue
        with closing(Engine(rank, build_grammars(launch, rank), overlap=True)) as engine:
            answers[family] = generate(engine, [job], pixels[family])
            engine.flush_cache()
            answers[family] += generate(engine, [job], pixels[family])
        rank.rpc.dismiss()
    return answers
