"""A last check of a job, so that a faulty gateway cannot make a kernel read out of bounds."""

import numpy as np

from protocol.sampling import MAX_STOP_TOKEN_IDS, MAX_TOP_LOGPROBS
from protocol.wire import Job
from workers.scheduler.plan import Ints


def checked_tokens(job: Job, vocab_size: int, context_length: int) -> Ints:
    """The job's tokens. Raises ValueError with the reason if it cannot run here."""
    tokens, sampling = np.frombuffer(job.tokens, np.int32), job.sampling
    limit = job.prompt_length + sampling.max_tokens
    if not 0 < job.prompt_length <= len(tokens) < limit:
        raise ValueError("a job needs a prompt, and at least one token left to generate")
    if limit > context_length:
        raise ValueError(
            f"This model's maximum context length is {context_length} tokens, but the prompt and "
            f"max_tokens come to {limit}."
        )
    named = (*sampling.stop_token_ids, *sampling.logit_bias)
    if tokens.view(np.uint32).max() >= vocab_size or not all(0 <= i < vocab_size for i in named):
        raise ValueError(f"a token id lies outside the vocabulary of {vocab_size}")
    if not (
        len(sampling.stop_token_ids) <= MAX_STOP_TOKEN_IDS
        and 0 <= (sampling.logprobs or 0) <= MAX_TOP_LOGPROBS
        and 0 <= sampling.min_tokens <= sampling.max_tokens
        and 0 <= sampling.seed < 2**64
        and sampling.top_k >= 0
        and 0 <= sampling.top_p <= 1
        and 0 <= sampling.min_p <= 1
    ):
        raise ValueError("a sampling value is out of range")
    return tokens
