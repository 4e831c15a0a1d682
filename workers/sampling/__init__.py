"""From logits to tokens: adjustments, the draw and logprobs."""
