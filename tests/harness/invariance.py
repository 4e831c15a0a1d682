"""Requests whose every bit must be the same, however an engine comes to compute them."""

import random
from collections import Counter

import msgspec
import numpy as np

from tests.harness.engine import Answer, apply_output, generate, job, open_engine
from trunkline.protocol.wire import Pixels

ON = dict(enable_deterministic_inference=True)
SAMPLINGS = [
    dict(logprobs=3, prompt_logprobs=True),
    dict(logprobs=0, temperature=1.0, top_p=0.9),
    dict(logprobs=1, logit_bias=dict.fromkeys((3, 4), 20.0)),  # it repeats, so that drafts hold
    dict(logprobs=20, temperature=0.7, top_k=30, top_p=0.95, processed_logprobs=True),
    dict(logprobs=2, temperature=1.3, repetition_penalty=1.2, frequency_penalty=0.3),
]


def seeded_jobs(seed, longest=40, answer=12):
    """Their prompts part from one text, within pages and at their ends."""
    rng = random.Random(seed)
    text, jobs = rng.choices(range(5, 256), k=longest), []
    for sampling in SAMPLINGS:
        prompt = text[: rng.randint(longest // 2, longest)] + rng.choices(range(256), k=len(jobs))
        marks = (longest // 2 - 1,)
        jobs.append(job(prompt, answer, seed=rng.getrandbits(64), boundaries=marks, **sampling))
    return jobs


def bits(answer):
    return answer.tokens, msgspec.json.encode([answer.logprobs, answer.prompt_logprobs])


def alone(engine, jobs, pixels=None):
    """Each by itself, with nothing cached."""
    answers = []
    for each in jobs:
        engine.flush_cache()
        answers += generate(engine, [each], pixels)
        assert len(answers[-1].logprobs) == each.sampling.max_tokens, answers[-1].end
    return answers


def disturbed(engine, jobs, seed, seen, pixels=None):
    """They arrive at random, and are preempted, or resumed as after a failover. `seen` counts."""
    rng, scheduler = random.Random(seed), engine.scheduler
    answers, waiting = [Answer() for _ in jobs], rng.sample(range(len(jobs)), len(jobs))
    while waiting or not engine.idle:
        if waiting and rng.random() < 0.4:
            engine.submit("gateway", number := waiting.pop(), jobs[number])
        for output in engine.step().values():
            apply_output(answers, output)
            seen["hits"] += len(output.cached_tokens)
            for number, digests in output.wanted.items():
                for digest in digests:
                    engine.supply("gateway", Pixels(number, digest, pixels[digest]))
        running, fate = list(scheduler.rows.requests.values()), rng.random()
        seen["batches"] += len(running) > 1
        if not running or fate > 0.2:
            continue
        request = rng.choice(running)
        number, tokens = request.number, answers[request.number].tokens
        if fate < 0.1 or not tokens:
            scheduler._preempt(request.row)
            seen["preemptions"] += 1
        else:
            engine.abort("gateway", number)
            sampling = msgspec.structs.replace(jobs[number].sampling, prompt_logprobs=False)
            packed = jobs[number].tokens + np.array(tokens, np.int32).tobytes()
            resumed = msgspec.structs.replace(jobs[number], tokens=packed, sampling=sampling)
            engine.submit("gateway", number, resumed)
            seen["failovers"] += 1
        if rng.random() < 0.5:
            engine.flush_cache()
    seen["drafts"] += engine.load().accepted_drafts
    return answers


def differing(folder, device, seeds, jobs, *, pixels=None, chunks=(9, 40), drafts=None, **settings):
    """How many answers differ from those of the jobs alone; the latter; what disturbed them."""
    settings = dict(max_total_tokens=8192, max_running_requests=8) | settings
    drafts = dict(speculative_algorithm="NGRAM") if drafts is None else drafts
    with open_engine(folder, device, **settings) as engine:
        expected = alone(engine, jobs, pixels)
    count, seen = 0, Counter()
    for seed in seeds:
        chunk = random.Random(seed).randint(*chunks)
        with open_engine(
            folder, device, chunked_prefill_size=chunk, **settings, **drafts
        ) as engine:
            answers = disturbed(engine, jobs, seed, seen, pixels)
        count += sum(bits(a) != bits(b) for a, b in zip(answers, expected, strict=True))
    return count, expected, {what for what, times in seen.items() if times}
