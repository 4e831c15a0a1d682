"""What sliding windows must do on any device, in a model with gpt-oss's pattern of layers."""

import torch

from tests.harness.checkpoints import tiny_checkpoint
from tests.harness.engine import generate, job, open_engine
from tests.harness.engine_cases import Reference

LENGTH = 16_000


class LongReference(Reference):
    def logits(self, tokens):
        """In parts, since transformers holds a score for each pair of tokens."""
        from transformers import DynamicCache

        cache, parts = DynamicCache(config=self.model.config), torch.tensor([tokens]).split(500, 1)
        with torch.no_grad():
            return torch.cat([self.model(part, None, None, cache).logits[0] for part in parts])


def two_long_requests_fit_where_one_would(folder, device, tolerance, length=LENGTH, **shape):
    pattern = dict(sliding_window=128, rope_scaling=None, max_position_embeddings=32_768)
    tiny_checkpoint(folder, "gpt_oss", tokenizer=None, swiglu_limit=7.0, **pattern | shape)
    reference = LongReference(folder, tolerance)
    prompts = [reference.prompt(length, number) for number in range(2)]
    room = length + 480  # one request in every layer, and the windows of two
    sizes = dict(max_total_tokens=room, chunked_prefill_size=256, max_running_requests=4)
    with open_engine(folder, device, **sizes) as engine:
        first, second = generate(engine, [job(prompt, 400, logprobs=1) for prompt in prompts])
        # Only a request that was running beside the other can have been preempted.
        assert engine.scheduler.preemptions == 1
        assert engine.load().computed_tokens > 2 * (length + 399)
        longer = prompts[1] + second.tokens
        (third,) = generate(engine, [job(longer, 20, logprobs=1)])
    assert third.cached_tokens >= len(longer) - 16
    reference.assert_greedy(prompts[0], first)
    second.tokens += third.tokens
    second.logprobs += third.logprobs
    reference.assert_greedy(prompts[1], second)
