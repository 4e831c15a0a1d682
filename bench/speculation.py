"""Speculative decoding in a worker's engine, beside the same engine without it.

`python -m bench.speculation cost FOLDER` times steps that verify four drafts for each request.
`python -m bench.speculation acceptance MODEL [--draft MODEL]` counts the drafts that hold.
"""

import argparse
import gc
import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final

import numpy as np
import torch
from msgspec import structs

from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import Job, Load, Output
from trunkline.shared.checkpoint import resolve
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.settings import Settings
from trunkline.shared.settings.engine import EngineSettings
from trunkline.shared.settings.model import ModelSettings
from trunkline.shared.settings.speculation import SpeculationSettings
from trunkline.workers.build import build_engine, build_grammars, build_rank
from trunkline.workers.engine.engine import Engine
from trunkline.workers.features.interface import Feature
from trunkline.workers.parallel.group import Group
from trunkline.workers.scheduler.scheduler import Step

BATCHES, PROMPT_TOKENS, ANSWER_TOKENS = (1, 2, 4, 8), 512, 160
DELAY_CYCLES = 4_000_000  # 2 ms
QUESTIONS = (
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists.",
    "Give me five tips for a job interview.",
    "Write a short poem about a lighthouse.",
    "Correct the spelling, and change nothing else: The comittee will meet on Wensday to discus "
    "the new budget, and every member is expected to bring a copy of last year's report.",
    "Rename the variable n to count in this code:\ndef total(items):\n    n = 0\n    for item in "
    "items:\n        n += item.size\n    return n",
)


@dataclass(frozen=True)
class Run:
    answers: list[list[int]]
    step_ms: float  # the median
    drafted: int
    accepted: int
    seconds: float


class Stopwatch(Feature):
    """The device's own time for each step, which a delay keeps from waiting for the host."""

    def __init__(self) -> None:
        self.running = False
        self._events: list[torch.cuda.Event] = []

    def prepare(self, step: Step) -> None:
        if self.running:
            torch.cuda._sleep(DELAY_CYCLES)
            self._mark()

    def report(self, load: Load) -> None:
        if len(self._events) % 2:
            self._mark()

    def median_ms(self) -> float:
        torch.cuda.synchronize()
        pairs, self._events = zip(self._events[::2], self._events[1::2], strict=True), []
        return float(statistics.median(start.elapsed_time(end) for start, end in pairs))

    def _mark(self) -> None:
        self._events.append(torch.cuda.Event(enable_timing=True))
        self._events[-1].record()


class Engines:
    """One model in memory, under an engine that drafts and one that does not."""

    def __init__(
        self, folder: str, speculation: SpeculationSettings, rows: int, deterministic: bool = False
    ) -> None:
        engine = EngineSettings(max_total_tokens=16_384, max_running_requests=rows)
        model = ModelSettings(enable_deterministic_inference=deterministic)
        settings = Settings(model=model, engine=engine, speculation=speculation)
        device = "cuda:0" if torch.cuda.is_available() else "cpu"
        launch = WorkerLaunch(settings, folder, 0, "", device=device)
        rank = build_rank(launch, Group.single())
        self.stopwatch = Stopwatch()
        rank = replace(rank, features=(*rank.features, self.stopwatch))
        self.drafting = build_engine(rank, build_grammars(launch, rank))
        alone = replace(rank, features=())
        self.plain = build_engine(alone, build_grammars(launch, rank))
        gc.freeze()


def run(engine: Engine, prompts: Sequence[Sequence[int]], sampling: Sampling) -> Run:
    engine.flush_cache()  # the other engine has written to the same pages
    for number, prompt in enumerate(prompts):
        own = structs.replace(sampling, seed=sampling.seed + number)
        engine.submit("", number, Job(np.array(prompt, np.int32).tobytes(), len(prompt), own))
    outputs: list[Output] = []
    before, times = engine.load(), [time.perf_counter()]
    while not engine.idle:
        outputs += engine.step().values()
        times.append(time.perf_counter())
    answers: list[list[int]] = [[] for _ in prompts]
    for output in outputs:
        numbers, drawn = memoryview(output.numbers).cast("q"), memoryview(output.tokens).cast("i")
        for number, token in zip(numbers, drawn, strict=True):
            answers[number].append(token)
    after = engine.load()
    return Run(
        answers,
        1e3 * statistics.median(np.diff(times).tolist()),
        after.drafted_tokens - before.drafted_tokens,
        after.accepted_drafts - before.accepted_drafts,
        times[-1] - times[0],
    )


def cost(engines: Engines) -> None:
    """A bias makes each answer one token over and over, so that no draft is ever cut back."""
    rng = np.random.default_rng(0)
    sampling = Sampling(ANSWER_TOKENS, 0, temperature=0.7, logit_bias={7: 100.0})
    run(engines.drafting, [[7] * 20], sampling)  # warms up
    for batch in BATCHES:
        prompts = rng.integers(1000, size=(batch, PROMPT_TOKENS)).tolist()
        plain, drafting = (
            run(each, prompts, sampling) for each in (engines.plain, engines.drafting)
        )
        engines.stopwatch.running = True
        run(engines.drafting, prompts, sampling)
        engines.stopwatch.running = False
        figures = {
            "requests": batch,
            "plain_ms": round(plain.step_ms, 2),
            "verifying_ms": round(drafting.step_ms, 2),
            "of_which_device_ms": round(engines.stopwatch.median_ms(), 2),
            "ratio": round(drafting.step_ms / plain.step_ms, 3),
            "drafted": drafting.drafted,
        }
        print(json.dumps(figures), flush=True)


def acceptance(engines: Engines, folder: str, max_tokens: int) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    for temperature in (0.0, 0.7):
        sampling = Sampling(max_tokens, 0, temperature, stop_token_ids=(tokenizer.eos_token_id,))
        plain, drafting = (
            run(each, prompts, sampling) for each in (engines.plain, engines.drafting)
        )
        tokens = sum(map(len, drafting.answers))
        figures = {
            "temperature": temperature,
            "tokens": tokens,
            "drafted": drafting.drafted,
            "acceptance": round(drafting.accepted / max(drafting.drafted, 1), 3),
            "tokens_per_step": round(tokens / (tokens - drafting.accepted), 2),
            "same_answers": drafting.answers == plain.answers,
        }
        print(json.dumps(figures), flush=True)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=("cost", "acceptance"))
    parser.add_argument("model")
    parser.add_argument("--draft", help="a draft model or a head")
    parser.add_argument("--algorithm", choices=("NGRAM", "STANDALONE", "NEXTN", "EAGLE", "EAGLE3"))
    parser.add_argument("--max-tokens", type=int, default=96)
    args = parser.parse_args()
    folder = resolve(args.model, None, weights=True)
    usual: Final = "STANDALONE" if args.draft else "NGRAM"
    speculation = SpeculationSettings(
        args.algorithm or usual, args.draft, disable_speculative_timing=True
    )
    if args.measure == "cost":
        cost(Engines(folder, speculation, rows=max(BATCHES)))
    else:
        acceptance(Engines(folder, speculation, rows=3), folder, args.max_tokens)


if __name__ == "__main__":
    main()
