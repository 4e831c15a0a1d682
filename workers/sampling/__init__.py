"""From logits to tokens: logits processors, sampling and logprobs."""
