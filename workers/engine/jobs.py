"""Whether a worker takes a job, and the job that carries a request on."""

from itertools import chain

import numpy as np
from msgspec.structs import replace

from trunkline.protocol.sampling import MAX_SCORED_IDS, MAX_STOP_TOKEN_IDS, MAX_TOP_LOGPROBS
from trunkline.protocol.wire import Job, Refusal, Refused
from trunkline.workers.scheduler.plan import Ints
from trunkline.workers.scheduler.request import NO_ROW, Request
from trunkline.workers.scheduler.scheduler import Scheduler


def checked_tokens(job: Job, vocab_size: int, context_length: int) -> Ints:
    """A last check, so that a faulty gateway cannot make a kernel read out of bounds.

    Raises ValueError with the reason if the job cannot run here.
    """
    tokens, sampling = np.frombuffer(job.tokens, np.int32), job.sampling
    limit = job.prompt_length + sampling.max_tokens
    if not 0 < job.prompt_length <= len(tokens) < limit:
        raise ValueError("a job needs a prompt, and at least one token left to generate")
    if limit > context_length:
        raise ValueError(
            f"This model's maximum context length is {context_length} tokens, but the prompt and "
            f"max_tokens come to {limit}."
        )
    named = (0, *sampling.stop_token_ids, *sampling.logit_bias, *chain(*sampling.bad_words))
    packed = np.frombuffer(job.tokens + sampling.allowed_ids + sampling.scored_ids, np.uint32)
    highest = packed.item(packed.argmax())  # for a short prompt, `max` takes longer to set up
    if highest >= vocab_size or min(named) < 0 or max(named) >= vocab_size:
        raise ValueError(f"a token id lies outside the vocabulary of {vocab_size}")
    if not (
        len(sampling.stop_token_ids) <= MAX_STOP_TOKEN_IDS
        and 0 <= (sampling.logprobs or 0) <= MAX_TOP_LOGPROBS
        and 0 <= (sampling.prompt_top_logprobs or 0) <= MAX_TOP_LOGPROBS
        and len(sampling.scored_ids) <= 4 * MAX_SCORED_IDS
        and all(sampling.bad_words)
        and 0 <= (job.routes_from or 0) <= len(tokens)
        and 0 <= sampling.min_tokens <= sampling.max_tokens
        and 0 <= sampling.seed < 2**64
        and sampling.top_k >= 0
        and 0 <= sampling.top_p <= 1
        and 0 <= sampling.min_p <= 1
    ):
        raise ValueError("a sampling value is out of range")
    return tokens


def decline(request: Request, scheduler: Scheduler) -> Refused | None:
    """A decode worker's refusal of a job that would compute its `prefill_limit` of tokens."""
    limit = request.job.prefill_limit
    if not limit:
        return None
    if len(request.tokens) - scheduler.lookup(request).longest().tokens < limit:
        return None
    # It would come back resumed, which no queue refuses, so this is the time to say no.
    if not scheduler.waiting.has_room(request, len(scheduler.rows.free)):
        return Refused(request.number, Refusal.OVERLOADED, "The queue is full.")
    return Refused(request.number, Refusal.UNCACHED, "")


def resumed(request: Request, scheduler: Scheduler, routes_from: int | None) -> Job:
    """Of an accepted request, as after a failover. A token in flight is sampled again."""
    job, rows, tokens = request.job, scheduler.rows, request.tokens
    if request.row != NO_ROW:
        tokens = rows.tokens[request.row, : rows.confirmed[request.row]]
    if tokens.nbytes > len(job.tokens):  # the prompt's logprobs left with the first token
        job = replace(job, sampling=replace(job.sampling, prompt_logprobs=False))
    job = replace(job, tokens=tokens.tobytes(), routes_from=routes_from)
    return replace(job, resumed=True, prefill_limit=0, pages_from="")
