"""One rank of a worker with two attention groups, for `test_attention_groups.py`.

The first group is busy and the second has one short request, or the case says otherwise. Each
group's first rank checks its own answers against transformers, and returns how that failed.
"""

import json
import traceback
from contextlib import closing
from dataclasses import replace

import msgspec
import numpy as np
import torch

from tests.harness.adapters import Merged, assert_mixed_batch
from tests.harness.engine import generate, job, settings_of
from tests.harness.engine_cases import Reference
from tests.harness.image_cases import Seeing, chunks_hits_and_a_preemption
from trunkline.shared.launch import WorkerLaunch
from trunkline.workers.build import build_grammars, build_rank
from trunkline.workers.engine.engine import Engine
from trunkline.workers.parallel.attention_groups import join_ranks
from trunkline.workers.parallel.group import Spread


def join(launch):
    model = replace(launch.settings.model, dp_attention_size=2)
    return join_ranks(
        msgspec.structs.replace(launch, settings=replace(launch.settings, model=model))
    )


def uneven(engine, folder, index):
    reference = Reference(folder, 1e-3)
    sizes = [[(50, 3), (1, 7), (18, 5)], [(5, 3)]][index]
    prompts = [reference.prompt(length, length) for length, _ in sizes]
    jobs = [job(prompt, n, logprobs=2) for prompt, (_, n) in zip(prompts, sizes, strict=True)]
    for prompt, answer in zip(prompts, generate(engine, jobs), strict=True):
        assert answer.tokens
        reference.assert_greedy(prompt, answer)


def drafts(engine, folder, index):
    """The groups draft to other depths, so they want different networks at once."""
    reference = Reference(folder, 1e-3)
    prompts = [[7, 8] * 3, *[reference.prompt(40, 0)] * 3][: 4 if index else 1]
    jobs = [job(prompt, 6 if index else 14, logprobs=1) for prompt in prompts]
    for prompt, answer in zip(prompts, generate(engine, jobs), strict=True):
        reference.assert_greedy(prompt, answer)
    assert index or engine.load().drafted_tokens > 0


def adapters(engine, folder, index):
    """The first group goes idle with an adapter selected."""
    base = Reference(folder, 1e-3)
    if index:
        prompt = base.prompt(9, 0)
        base.assert_greedy(prompt, *generate(engine, [job(prompt, 60, logprobs=1)]))
    else:
        assert_mixed_batch(engine, [base, Merged(base, folder / "tuned", r".*\.[qo]_proj")], (30,))


def routes(engine, folder, index):
    reference = Reference(folder, 1e-3)
    prompt = reference.prompt(5 if index else 40, 0)
    (answer,) = generate(engine, [msgspec.structs.replace(job(prompt, 1), routes_from=0)])
    routers = reference.model(torch.tensor([prompt]), output_router_logits=True).router_logits
    expected = torch.stack(routers, 1).topk(reference.model.config.num_experts_per_tok).indices
    chosen = np.frombuffer(answer.routes, np.int16).reshape(expected.shape)
    assert (np.sort(chosen) == expected.sort().values.numpy()).all()


def images(engine, folder, index):
    if index:
        chunks_hits_and_a_preemption(engine, Seeing(folder, folder.name.partition("-")[0]))


def in_step(engine, lockstep):
    """As the step loop does."""
    step = engine.step

    def step_and_turn():
        outputs = step()
        lockstep.turn()
        return outputs

    engine.step = step_and_turn


@torch.inference_mode()
def main(joined, folder):
    seen, (own, group, lockstep), ranks = {}, joined, joined.group.spread.ranks
    for name, (case, values) in json.loads((folder / "cases.json").read_text()).items():
        model, overlap = folder / name, values.pop("overlap", False)
        whole = settings_of(model, tp_size=ranks.size, dp_attention_size=2, **values)
        launch = WorkerLaunch(whole.of_attention_group(), str(model), own.index, "", group.rank)
        group.spread = Spread(ranks, whole.model.ep_groups, lockstep)
        rank = build_rank(launch, group)
        seen[name] = dict(held=rank.rollouts.updater._parameters.nbytes, failure="")
        if group.rank:
            rank.rpc.follow()
            continue
        with closing(Engine(rank, build_grammars(launch, rank), overlap=overlap)) as engine:
            in_step(engine, lockstep)
            try:
                globals()[case](engine, model, lockstep.index)
            except AssertionError:
                seen[name]["failure"] = traceback.format_exc()
        lockstep.own.weights = name
        while any(each.weights != name for each in lockstep.standings):
            lockstep.turn(1)
        lockstep.run_empty.clear()
        rank.rpc.dismiss()
    return seen
