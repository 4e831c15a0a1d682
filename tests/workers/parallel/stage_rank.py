"""One of four ranks that form one pipeline after another, for `test_stages.py`.

Rank 0 runs each case against transformers, and returns how it failed.
"""

import itertools
import json
import random
import time
import traceback
from contextlib import closing

import torch

from tests.harness import engine_cases, offload_cases
from tests.harness.adapters import Merged, assert_mixed_batch
from tests.harness.engine import generate, job, settings_of
from tests.harness.engine_cases import Reference
from tests.harness.hybrid_cases import conversations
from tests.harness.image_cases import Seeing, chunks_hits_and_a_preemption
from trunkline.protocol.constraints import Constraint
from trunkline.protocol.rollouts import MEMORIES, Check, Folder
from trunkline.protocol.wire import Finish
from trunkline.shared.launch import WorkerLaunch
from trunkline.workers.build import build_grammars, build_rank
from trunkline.workers.engine.engine import Engine
from trunkline.workers.features.rollouts.tasks import Become, Fill

RANKS = 4


def preempt_every(engine, period):
    """Beside those that a small cache brings about."""
    rng, step, rows = random.Random(0), engine.step, engine.scheduler.rows.requests
    turns = itertools.count(1)

    def preempt_and_step():
        if next(turns) % period == 0 and rows:
            engine.scheduler._preempt(rng.choice([*rows]))
        return step()

    engine.step = preempt_and_step


def uneven(engine, folder):
    """Long prompts in chunks beside short ones, with prefix hits and preemption."""
    reference = Reference(folder, 1e-3)
    shared = reference.prompt(50, "shared")
    prompts = [[7], [*shared, 1, 2], reference.prompt(17, 0), shared + reference.prompt(40, 1), [8]]
    preempt_every(engine, 11)
    jobs = [job(each, 14 - 3 * n, boundaries=(50,), logprobs=2) for n, each in enumerate(prompts)]
    answers = generate(engine, jobs)
    for n, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        assert len(answer.tokens) == 14 - 3 * n
        reference.assert_greedy(prompt, answer)
    assert answers[3].cached_tokens >= 48 and engine.scheduler.preemptions > 0


def crowded(engine, folder):
    """Conversations that outgrow the cache, of which some are aborted and resumed."""
    preempt_every(engine, 97)
    conversations(engine, Reference(folder, 1e-3), folder.name, turns=4)
    assert engine.scheduler.preemptions > 0


def sampling(engine, folder):
    reference = Reference(folder, 1e-3)
    for case in engine_cases.CASES:
        case(engine, reference)


def seeds_and_grammars(engine, folder):
    """Rows change hands while their last owners' steps are still in the pipeline."""
    rng, hot = random.Random(0), dict(temperature=1.5, frequency_penalty=0.7)
    digits = dict(constraint=Constraint(lark=("start: /([0-9][a-f]){4}/",)), stop_token_ids=(2,))
    jobs = []
    for n in range(6):
        prompt = [rng.randrange(256) for _ in range(rng.randint(2, 60))]
        more = (digits, dict(prompt_logprobs=True), dict(bad_words=((5, 6),)))[n % 3]
        jobs.append(job(prompt, 10, seed=n, **hot, **more))
    alone = [generate(engine, [each])[0] for each in jobs]
    preempt_every(engine, 7)
    together = generate(engine, jobs)
    assert [each.tokens for each in together] == [each.tokens for each in alone]
    assert {(len(each.tokens), each.end.reason) for each in together[::3]} == {(9, Finish.STOP)}
    reference = Reference(folder, 1e-3)
    for each, answer in zip(jobs[1::3], together[1::3], strict=True):
        prompt = torch.frombuffer(bytearray(each.tokens), dtype=torch.int32).tolist()
        logits = reference.logits(prompt)[:-1]
        reference.assert_logprobs(logits, prompt[1:], answer.prompt_logprobs)


def adapters(engine, folder):
    """One has nothing for rank 0."""
    base = Reference(folder, 1e-3)
    patterns = {"all": r".*\.(q|down)_proj", "last": r".*\.3\..*_proj"}
    tuned = [Merged(base, folder / name, pattern) for name, pattern in patterns.items()]
    assert_mixed_batch(engine, [base, *tuned])


def offload(engine, folder):
    reference = Reference(folder, 1e-3)
    for case in offload_cases.CASES:
        case(engine, reference)


def update_and_sleep(engine, folder):
    def run(task):
        engine.rollouts.start(task, lambda: None)
        while (outcome := engine.rollouts.poll()) is None:
            time.sleep(0.005)
        assert not outcome.error
        return outcome.fingerprint

    origin, updated = Folder(str(folder / "updated")), Reference(folder / "updated", 1e-3)
    run(Fill(origin, run(Check(origin)), missed=True))
    assert not engine.rollouts.updater.incomplete
    run(Become(MEMORIES))
    run(Become(()))
    prompt = updated.prompt(30, 0)
    updated.assert_greedy(prompt, *generate(engine, [job(prompt, logprobs=2)]))


def images(engine, folder):
    chunks_hits_and_a_preemption(engine, Seeing(folder, folder.name.partition("-")[0]))


@torch.inference_mode()
def main(group, folder):
    seen = {}
    for name, (case, stages, values) in json.loads((folder / "cases.json").read_text()).items():
        model, overlap = folder / name, values.pop("overlap", False)
        settings = settings_of(model, tp_size=RANKS // stages, pp_size=stages, **values)
        launch = WorkerLaunch(settings, str(model), 0, "", group.rank)
        rank = build_rank(launch, group)
        held = rank.rollouts.updater._parameters.nbytes, len(rank.cache.layout.layers)
        seen[name] = dict(limits=rank.limits, held=held, failure="")
        if group.rank:
            rank.rpc.follow()
            continue
        with closing(Engine(rank, build_grammars(launch, rank), overlap=overlap)) as engine:
            try:
                globals()[case](engine, model)
            except AssertionError:
                seen[name]["failure"] = traceback.format_exc()
        rank.rpc.dismiss()
    return seen
