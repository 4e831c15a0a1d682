"""What KV offload must do on any device. The device's cache holds `CACHE_TOKENS`."""

from tests.harness.engine import generate, job
from tests.harness.server import wait_until

CACHE_TOKENS = 640
LENGTH, FULL_PAGES = 200, 12


def prompts(reference, name, count=8):
    """More than the device holds."""
    return [reference.prompt(LENGTH, f"{name} {number}") for number in range(count)]


def ask(engine, reference, texts, **options):
    """Each one's cached tokens, once its answer has been checked."""
    answers = generate(engine, [job(text, 6, logprobs=1, **options) for text in texts])
    for text, answer in zip(texts, answers, strict=True):
        assert len(answer.tokens) == 6
        reference.assert_greedy(text, answer)
    return [answer.cached_tokens for answer in answers]


def await_load(engine, name, value):
    """Wait for one of the counters that threads raise."""
    wait_until(lambda: getattr(engine.load(), name) >= value, f"{name} to reach {value}")


def evicted_pages_come_back(engine, reference):
    texts = prompts(reference, "evicted")
    assert ask(engine, reference, texts) == [0] * len(texts)
    assert ask(engine, reference, texts) == [16 * FULL_PAGES] * len(texts)
    assert engine.load().host_hit_pages >= FULL_PAGES * len(texts) - CACHE_TOKENS // 16


def preempted_requests_resume_from_the_host(engine, reference):
    texts = [reference.prompt(100, f"preempted {number}") for number in range(5)]
    before = engine.load()
    answers = generate(engine, [job(text, 70, logprobs=1) for text in texts])
    for text, answer in zip(texts, answers, strict=True):
        reference.assert_greedy(text, answer)
    assert engine.load().preemptions > before.preemptions
    assert engine.load().host_hit_pages > before.host_hit_pages


CASES = [evicted_pages_come_back, preempted_requests_resume_from_the_host]
