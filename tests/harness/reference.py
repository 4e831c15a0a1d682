"""Logits from transformers, and from our model under the real scheduler, for the same tokens."""

from dataclasses import replace

import numpy as np
import torch

from tests.harness.cache import Attention, cache_for
from trunkline.protocol.sampling import Sampling
from trunkline.protocol.wire import Job
from trunkline.shared.settings.model import ModelSettings
from trunkline.workers.attention.recurrent.plain import PlainRecurrence
from trunkline.workers.kernels.plain import PlainKernels
from trunkline.workers.models.loader import load_model
from trunkline.workers.parallel.group import Group
from trunkline.workers.runner.plain import PlainRunner
from trunkline.workers.scheduler.limits import Limits
from trunkline.workers.scheduler.request import Request
from trunkline.workers.scheduler.scheduler import Scheduler

CPU = torch.device("cpu")
SHARED, PROMPT, LENGTH = 37, 45, 90
BRIEF = 52  # for tests of weights and of ranks; an answer still begins a new page


def load(folder, group=None, **settings):
    group = group or Group.single()
    return load_model(folder, ModelSettings(**settings), CPU, PlainKernels(), group).model


def sequences(vocab_size, length=LENGTH):
    """[4, length] tokens. The first three share a prefix that ends inside a page."""
    tokens = np.random.default_rng(0).integers(vocab_size, size=(4, LENGTH), dtype=np.int32)
    tokens[1:3, :SHARED] = tokens[0, :SHARED]
    tokens[3, :2] = 0, vocab_size - 1
    return tokens[:, :length]


@torch.inference_mode()
def reference_logits(folder, tokens):
    """[sequences, positions, vocabulary]"""
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model(torch.from_numpy(tokens).long(), use_cache=False).logits


@torch.inference_mode()
def scheduled_logits(model, tokens):
    """Serve each sequence as a prompt and a dictated answer, with too little room for them all.

    Returns every computed token's sequence, position and logits.
    """
    length = tokens.shape[1]
    limits = Limits(
        rows=3,
        pages={LENGTH: 13, BRIEF: 8}[length],
        context_length=length,
        step_tokens=19,
        queued_requests=9,
        queued_tokens=999,
    )
    specs, recurrent = [each.cache for each in model.attention_layers], model.recurrent_layers
    states = [each.state for each in recurrent]
    group = model.vocabulary.group if states else None
    cache, limits = cache_for(specs, model.dtype, limits, states=states, group=group)
    if all(limits.windows):  # which leave more room
        limits = replace(limits, pages=min(limits.pages, 9))
    recurrence = PlainRecurrence(recurrent, cache.states_of(0))
    attention = Attention(model.attention_layers, cache, recurrence=recurrence).network
    runner = PlainRunner(model, attention, limits, torch.zeros(limits.rows, dtype=torch.int32))
    scheduler = Scheduler(limits)
    requests = []
    for key, prompt in enumerate(tokens[:, :PROMPT]):
        job = Job(prompt.tobytes(), PROMPT, Sampling(max_tokens=length - PROMPT, seed=0))
        job.boundaries = (SHARED,)
        requests.append(Request(key, "gateway", key, job, prompt))
        assert scheduler.add(requests[-1])

    keys, positions, logits = [], [], []
    while step := scheduler.schedule():
        plan = step.plan
        if step.changes:
            cache.apply(step.changes)
        runner.forward(plan)
        if step.snapshots:
            cache.apply(step.snapshots)
        logits.append(runner.logits(np.arange(len(plan.tokens), dtype=np.int32)))
        owners = np.repeat([scheduler.rows.requests[row].key for row in plan.rows], plan.counts)
        keys += owners.tolist()
        positions += plan.positions.tolist()
        drawn = tokens[owners[plan.sample_tokens], plan.positions[plan.sample_tokens] + 1]
        _, full = scheduler.confirm(plan.sample_rows, drawn)
        for row in plan.sample_rows[full]:
            scheduler.remove(scheduler.rows.requests[row])

    assert scheduler.preemptions or limits.state_pages or (length == BRIEF and all(limits.windows))
    assert any(request.cached_tokens for request in requests)
    assert positions.count(length - 2) >= len(tokens)
    return keys, positions, torch.cat(logits)


def assert_matches_reference(folder, model=None, atol=1e-4, length=LENGTH):
    model = model or load(folder)
    tokens = sequences(model.vocab_size, length)
    keys, positions, logits = scheduled_logits(model, tokens)
    expected = reference_logits(folder, tokens)[keys, positions]
    torch.testing.assert_close(logits.float(), expected, atol=atol, rtol=0)
