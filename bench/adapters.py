"""What adapters cost a worker's engine: `python -m bench.adapters FOLDER [WORKLOAD...]`.

Each workload runs on an engine without LoRA; then on one with it, first with no request naming an
adapter, and then with each naming one of several at random. The adapters are random, and cover
every projection.
"""

import argparse
import gc
import json
import math
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from bench.step import LOADS, ClosedLoop
from trunkline.bench.workloads import Workload
from trunkline.protocol.adapters import Adapter
from trunkline.protocol.wire import Job
from trunkline.shared.adapters import CONFIG_FILE, WEIGHTS_FILE, preload
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.settings import Settings
from trunkline.shared.settings.engine import EngineSettings
from trunkline.shared.settings.lora import LoraSettings
from trunkline.shared.tensor_index import index_tensors
from trunkline.workers.build import build_engine, build_grammars, build_rank
from trunkline.workers.engine.engine import Engine
from trunkline.workers.parallel.group import Group

WARM_STEPS = 50  # past the first burst of prompts


class AdaptedLoop(ClosedLoop):
    """Seeded, so that every run takes the same steps with the same requests."""

    def __init__(
        self, engine: Engine, load: Workload, vocab_size: int, adapters: Sequence[Adapter]
    ) -> None:
        super().__init__(engine, load, vocab_size, seed=0)
        self._adapters = adapters

    def _job(self) -> Job:
        job, (which, left) = super()._job(), self._rng.random(2).tolist()
        if not self.tokens:  # the first requests are part done, as at any moment of a long run
            tokens = math.ceil(left * job.sampling.max_tokens)
            job = replace(job, sampling=replace(job.sampling, max_tokens=tokens))
        if not self._adapters:
            return job
        return replace(job, adapter=self._adapters[int(which * len(self._adapters))])

    def throughput(self, steps: int) -> int:
        """Output tokens per second."""
        for _ in range(WARM_STEPS):
            self.step()
        start, before = time.perf_counter(), self.tokens
        for _ in range(steps):
            self.step()
        rate = (self.tokens - before) / (time.perf_counter() - start)
        self.close()
        return round(rate)


def write_adapter(model: Path, folder: Path, rank: int) -> None:
    tensors = {}
    for name, stored in index_tensors(model).items():
        if name.endswith("_proj.weight") and ".experts." not in name:
            layer, (outputs, inputs) = name.removesuffix(".weight"), stored.shape
            for matrix, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                noise = torch.randn(shape, device="cuda", dtype=torch.bfloat16) * 0.02
                tensors[f"base_model.model.{layer}.lora_{matrix}.weight"] = noise.cpu()
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS_FILE)
    (folder / CONFIG_FILE).write_text(json.dumps({"r": rank, "lora_alpha": 2 * rank}))


def measure(
    launch: WorkerLaunch, runs: dict[str, Sequence[Adapter]], workloads: list[str], steps: int
) -> dict[tuple[str, str], int]:
    """By workload and run, on an engine of its own."""
    gc.unfreeze()
    gc.collect()  # any engine before this one
    rank = build_rank(launch, Group.single())
    with closing(build_engine(rank, build_grammars(launch, rank))) as engine:
        gc.freeze()
        return {
            (name, run): AdaptedLoop(engine, LOADS[name], rank.vocab_size, used).throughput(steps)
            for name in workloads
            for run, used in runs.items()
        }


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("workloads", nargs="*", default=["chat"], help=", ".join(LOADS))
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--max-total-tokens", type=int, default=131072)
    args = parser.parse_args()

    def launch(lora: LoraSettings) -> WorkerLaunch:
        settings = Settings(
            engine=EngineSettings(max_total_tokens=args.max_total_tokens), lora=lora
        )
        preloaded = preload(settings)
        return WorkerLaunch(settings, str(args.folder), 0, "", device="cuda:0", preloaded=preloaded)

    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(number)) for number in range(args.adapters)]
        for folder in folders:
            write_adapter(args.folder, folder, args.rank)
        paths = tuple(map(str, folders))
        tuned = launch(LoraSettings(lora_paths=paths, max_loras_per_batch=args.adapters))
        assert tuned.preloaded
        runs: dict[str, Sequence[Adapter]] = {"unused": (), "used": tuned.preloaded.adapters}
        rates = measure(launch(LoraSettings()), {"off": ()}, args.workloads, args.steps)
        rates |= measure(tuned, runs, args.workloads, args.steps)
    for name in args.workloads:
        row = {run: rates[name, run] for run in ("off", *runs)}
        ratio = round(row["used"] / row["off"], 3)
        print(json.dumps({"workload": name, "tokens_per_s": row, "ratio": ratio}))


if __name__ == "__main__":
    main()
