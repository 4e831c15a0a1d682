"""What a model with recurrent state must do on any device."""

import random

from tests.harness.engine import Answer, apply_output, job


def conversations(engine, reference, seed, turns=10, repetitive=False):
    """Seeded turns on two system prompts. Some are cancelled in mid-answer and then resumed.

    Every token and logprob must be the reference's. Returns the tokens that came from the cache.
    """
    rng, bias = random.Random(seed), dict.fromkeys((3, 4, 5) * repetitive, 20.0)
    systems = [reference.prompt(length, length) for length in (37, 64)]
    histories, running, cached, sent = [(each, len(each)) for each in systems], {}, 0, 0

    def submit(prompt, system, length, before=()):
        nonlocal sent
        boundaries = (system, len(prompt) - 2) if rng.random() < 0.8 else ()
        options = dict(generated=before, boundaries=boundaries, logit_bias=bias, logprobs=2)
        engine.submit("gateway", sent := sent + 1, job(prompt, length, **options))
        running[sent], answers[sent] = (prompt, system, length, [*before]), Answer()

    def biased(scores, _):
        scores[[*bias]] += 20
        return scores

    answers = {}
    for length in (1, 2, 3):  # which soon outgrow a small cache
        submit(reference.prompt(length + 2, length), 1, 100)
    while turns or running or not engine.idle:
        if turns and len(running) < 2 and rng.random() < 0.5:
            turns -= 1
            history, system = rng.choice([each for each in histories if len(each[0]) < 130])
            prompt = history + reference.prompt(rng.randint(3, 40), rng.randrange(3))
            submit(prompt, system, rng.randint(1, 40))
        for output in engine.step().values():
            apply_output(answers, output)
        for number, (prompt, system, length, before) in [*running.items()]:
            answer = answers[number]
            if not (answer.end or (answer.tokens and number > 3 and rng.random() < 0.03)):
                continue
            del running[number]
            cached += answer.cached_tokens
            reference.assert_greedy(prompt + before, answer, biased)
            if answer.end:
                assert len(before + answer.tokens) == length
                whole, without_answer = prompt + before + answer.tokens, prompt[:-2]
                histories.append((rng.choice([whole, without_answer]), system))
            else:
                engine.abort("gateway", number)
                submit(prompt, system, length, before + answer.tokens)
    engine.scheduler.pool.audit()
    assert engine.scheduler.pool.available == engine.scheduler.pool.capacity
    return cached
