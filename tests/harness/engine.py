"""Drives a real engine in this process, without sockets."""

from collections import defaultdict
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import Job, Pixels
from trunkline.shared.launch import WorkerLaunch
from trunkline.shared.settings import Settings
from trunkline.shared.settings.declare import declared
from trunkline.workers.build import build_grammars, build_rank
from trunkline.workers.engine.engine import Engine
from trunkline.workers.parallel.group import Group


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    routes: bytes = b""
    cached_tokens: int = 0
    wanted: list = field(default_factory=list)  # digests
    end: object = None  # a Finished or a Refused


def job(
    prompt, max_tokens=8, *, generated=(), constraint=None, salt=b"", boundaries=(), **sampling
):
    sampling = Sampling(max_tokens, **{"seed": 0, "temperature": 0.0} | sampling)
    tokens = np.array([*prompt, *generated], np.int32).tobytes()
    return Job(tokens, len(prompt), sampling, constraint, salt, boundaries=boundaries)


def settings_of(folder, **values):
    """`values` are settings of any group, by name."""
    groups = defaultdict(dict, model={"model_path": str(folder)})
    for item in declared(Settings):
        if item.name in values:
            groups[item.group][item.name] = values.pop(item.name)
    assert not values
    return Settings(**{name: replace(getattr(Settings(), name), **groups[name]) for name in groups})


@contextmanager
def open_engine(folder, device="cpu", *, overlap=True, **values):
    values.setdefault("disable_speculative_timing", True)  # which would end a tiny model's drafts
    launch = WorkerLaunch(settings_of(folder, **values), str(folder), 0, "", device=device)
    with torch.inference_mode():
        rank = build_rank(launch, Group.single())
        with closing(Engine(rank, build_grammars(launch, rank), overlap=overlap)) as engine:
            engine.cache = rank.cache  # for tests to look into
            yield engine


def generate(engine, jobs, pixels=None, after_step=lambda: None):
    """Run the jobs together, through two gateways, and audit the pages afterwards.

    `pixels` has their images', by digest.
    """
    answers = [Answer() for _ in jobs]
    for number, each in enumerate(jobs):
        engine.submit(f"gateway{number % 2}", number, each)
    while True:
        for gateway, output in engine.step().items():
            apply_output(answers, output)
            for number, digests in output.wanted.items():
                for digest in digests:
                    engine.supply(gateway, Pixels(number, digest, pixels[digest]))
        after_step()
        if engine.idle:
            break
    engine.scheduler.pool.audit()
    return answers


def apply_output(answers, output):
    for number, digests in output.wanted.items():
        answers[number].wanted += digests
    for number, count in output.cached_tokens.items():
        answers[number].cached_tokens = count
    for number, scores in output.prompt_logprobs.items():
        assert answers[number].prompt_logprobs is None
        answers[number].prompt_logprobs = scores
    for number, routes in output.routes.items():
        answers[number].routes += routes.ids
    tokens = np.frombuffer(output.tokens, np.int32).tolist()
    for index, number in enumerate(np.frombuffer(output.numbers, np.int64).tolist()):
        assert answers[number].end is None
        answers[number].tokens.append(tokens[index])
        if index in output.logprobs:
            answers[number].logprobs.append(output.logprobs[index])
    for end in (*output.refused, *output.finished):
        assert answers[end.number].end is None
        answers[end.number].end = end
