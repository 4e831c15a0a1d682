"""What trainers ask of the engine on any device, checked against transformers in float32."""

import math
from array import array

import numpy as np
import torch
from msgspec.structs import replace
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.harness.engine import generate, job


def packed(ids):
    return array("i", ids).tobytes()


def routed(prompt, tokens, first=0, **options):
    return replace(job(prompt, tokens, **options), routes_from=first)


def reference_routes(reference, tokens):
    """[tokens, layers, top_k], with each token's experts in ascending order."""
    layers, top_k = reference.model.model.layers, reference.model.config.num_experts_per_tok
    routes = np.zeros((len(tokens), len(layers), top_k), np.int16)

    def noting(index):
        return lambda _, inputs: routes.__setitem__((slice(None), index), inputs[1].sort().values)

    hooks = [
        layer.mlp.experts.register_forward_pre_hook(noting(index))
        for index, layer in enumerate(layers)
        if hasattr(layer.mlp, "experts")
    ]
    reference.logits(tokens)
    for hook in hooks:
        hook.remove()
    return routes


def assert_routes(reference, tokens, routes, first=0):
    """`tokens` are the prompt and the whole answer."""
    expected = reference_routes(reference, tokens[:-1])[first:]
    assert np.array_equal(np.sort(np.reshape(routes, expected.shape)), expected)


def check_routed(engine, reference, jobs):
    answers = generate(engine, jobs)
    for each, answer in zip(jobs, answers, strict=True):
        tokens, routes = [*array("i", each.tokens), *answer.tokens], array("h", answer.routes)
        assert_routes(reference, tokens, routes, each.routes_from)
    return answers


def routes_through_the_cache(engine, reference):
    prompt = reference.prompt(70, "routed")
    (unasked,) = generate(engine, [job(prompt, 3)])
    assert not unasked.routes
    (first,) = check_routed(engine, reference, [routed(prompt, 30)])
    assert first.cached_tokens == 0  # its KV was cached, but not its routes
    jobs = [
        routed(prompt, 4),
        routed([*prompt, *first.tokens, 5], 4, first=21),
        routed(prompt, 30, first=79, generated=first.tokens[:10]),  # as after a failover
    ]
    answers = check_routed(engine, reference, jobs)
    assert [answer.cached_tokens for answer in answers] == [64, 96, 70]
    engine.flush_cache()
    generate(engine, [job(prompt, 1)])
    (late,) = check_routed(engine, reference, [routed(prompt, 2, first=37)])
    assert late.cached_tokens == 37


def bans(engine, reference):
    """Kept to three tokens, an answer repeats itself, so that drafts hold."""
    allowed, words = [3, 4, 5, 6], ((6,), (3, 3, 3), (4, 4), (5, 5, 5, 5), (3, 4, 3))
    prompts = [[*reference.prompt(length, length), 4] for length in (5, 30, 47)]

    def adjust(scores, answer):
        banned = [w[-1] for w in words if len(w) == 1 or tuple(answer[1 - len(w) :]) == w[:-1]]
        scores[[id_ for id_ in range(len(scores)) if id_ not in allowed] + banned] = -math.inf
        return scores

    options = dict(allowed_ids=packed(allowed), bad_words=words, logprobs=1)
    *answers, free = generate(engine, [*(job(p, 60, **options) for p in prompts), job([7], 60)])
    for prompt, answer in zip(prompts, answers, strict=True):
        reference.assert_greedy(prompt, answer, adjust)
    reference.assert_greedy([7], free)
    (stuck,) = generate(engine, [job([7], 9, allowed_ids=packed([4]), bad_words=words)])
    assert (stuck.tokens, stuck.end.of_grammar) == ([4], True)


def processed_logprobs(engine, reference):
    prompt, every = reference.prompt(9, "processed"), packed(range(reference.vocab))
    filters = [(0, 1, 0), (7, 1, 0), (0, 0.6, 0), (0, 1, 0.2), (40, 0.8, 0.05)]
    common = dict(temperature=0.7, logit_bias={3: 2.0}, logprobs=2, scored_ids=every)
    jobs = [
        job(prompt, 6, seed=k, top_k=k, top_p=p, min_p=m, processed_logprobs=True, **common)
        for k, p, m in filters
    ]
    *answers, raw = generate(engine, [*jobs, job(prompt, 6, top_k=3, **common)])
    for (top_k, top_p, min_p), answer in zip(filters, answers, strict=True):
        scores = reference.logits(prompt + answer.tokens)[len(prompt) - 1 : -1]
        scores[:, 3] += 2
        scores = TopKLogitsWarper(top_k or reference.vocab)(None, scores / 0.7)
        scores = MinPLogitsWarper(min_p)(None, TopPLogitsWarper(top_p)(None, scores))
        ours = torch.tensor([logprob.scored for logprob in answer.logprobs])
        assert (ours.exp() - scores.softmax(1)).abs().max() < reference.tolerance
        assert [one.value for one in answer.logprobs] == ours[range(6), answer.tokens].tolist()
    logits = reference.logits(prompt + raw.tokens)[len(prompt) - 1 : -1]
    reference.assert_logprobs(logits, raw.tokens, raw.logprobs)


def ranked_prompt(engine, reference):
    prompt = reference.prompt(40, "ranked")
    options = dict(prompt_logprobs=True, prompt_top_logprobs=3, scored_ids=packed([9, 2]))
    (answer,) = generate(engine, [job(prompt, 2, logprobs=1, **options)])
    scores = reference.logits(prompt)[:-1].log_softmax(1)
    reference.assert_logprobs(scores, prompt[1:], answer.prompt_logprobs)
    for row, token, ours in zip(scores, prompt[1:], answer.prompt_logprobs, strict=True):
        best, worst = ((row > row[token] + sign * reference.tolerance).sum() for sign in (1, -1))
        assert best < ours.rank <= worst and len(ours.top_ids) == 3
        assert (torch.tensor(ours.scored) - row[[9, 2]]).abs().max() < reference.tolerance
    assert len(answer.logprobs[0].top_ids) == 1
