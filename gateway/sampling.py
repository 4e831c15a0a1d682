"""Checks a request's options against the model, and fills in the model's defaults."""

import fcntl
import hashlib
import math
import mmap
import os
import random
import socket
import sys
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from trunkline.gateway.errors import ApiError
from trunkline.gateway.prompt.builder import Prompt
from trunkline.gateway.request import Options
from trunkline.protocol.sampling import MAX_SCORED_IDS, MAX_STOP_TOKEN_IDS, Sampling
from trunkline.protocol.wire import WorkerInfo
from trunkline.shared.launch import GatewayLaunch

MAX_N = 128
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_LOGIT_BIASES = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 256
# So that the choices of nearby seeds do not coincide. With the sampler's stride for positions, one
# choice's noise would be the next one's, a token later.
_SEED_STRIDE = 0xD1342543DE82EF95


def check_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    if value is not None and not low <= value <= high:  # NaN fails too
        wanted = f"at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
        raise ApiError(f"`{name}` must be {wanted}, not {value}.", param=name)


def check_ids(name: str, ids: Collection[int], vocab_size: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        raise ApiError(
            f"`{name}` has a token id outside the vocabulary, which is 0 to {vocab_size - 1}.",
            param=name,
        )


def context_exceeded(context_length: int, problem: str, param: str) -> ApiError:
    """Client libraries recognize this error by its code and by "maximum context length"."""
    message = f"This model's maximum context length is {context_length} tokens. {problem}"
    return ApiError(message, param=param, code="context_length_exceeded")


def check_options(options: Options, vocab_size: int) -> None:
    check_range("n", options.n, 1, MAX_N)
    check_range("max_tokens", options.max_tokens, 0)
    check_range("min_tokens", options.min_tokens, 0)
    check_range("temperature", options.temperature, 0, 100)
    check_range("top_p", options.top_p, 0, 1)
    check_range("top_k", options.top_k, -1)
    check_range("min_p", options.min_p, 0, 1)
    check_range("presence_penalty", options.presence_penalty, -2, 2)
    check_range("frequency_penalty", options.frequency_penalty, -2, 2)
    check_range("repetition_penalty", options.repetition_penalty, 0.01, 10)
    if len(options.logit_bias) > MAX_LOGIT_BIASES:
        raise ApiError(f"`logit_bias` may hold at most {MAX_LOGIT_BIASES} ids.", param="logit_bias")
    check_ids("logit_bias", options.logit_bias, vocab_size)
    for bias in options.logit_bias.values():
        check_range("logit_bias", bias, -100, 100)
    check_ids("stop_token_ids", options.stop_token_ids, vocab_size)
    stops = options.stop
    if len(stops) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_CHARACTERS for stop in stops):
        raise ApiError(
            f"`stop` takes at most {MAX_STOPS} strings of 1 to {MAX_STOP_CHARACTERS} characters.",
            param="stop",
        )
    _check_token_lists(options, vocab_size)
    check_range("routed_experts_start_len", options.routes_from, 0)
    if options.truncate_prompt != -1:
        check_range("truncate_prompt_tokens", options.truncate_prompt, 1)


def _check_token_lists(options: Options, vocab_size: int) -> None:
    check_ids("allowed_token_ids", memoryview(options.allowed_ids).cast("i")[-1:], vocab_size)
    if len(options.scored_ids) > 4 * MAX_SCORED_IDS:
        message = f"`token_ids_logprob` may hold at most {MAX_SCORED_IDS:,} ids."
        raise ApiError(message, param="token_ids_logprob")
    check_ids("token_ids_logprob", memoryview(options.scored_ids).cast("i"), vocab_size)
    words, longest = options.bad_words, MAX_BAD_WORD_CHARACTERS
    if len(words) > MAX_BAD_WORDS or not all(w.strip() and len(w) <= longest for w in words):
        raise ApiError(
            f"`bad_words` takes at most {MAX_BAD_WORDS:,} strings of up to {longest} characters, "
            "none of them blank.",
            param="bad_words",
        )


class SeedSeries:
    """The seeds that `--seed` stands for. The gateways of one command draw from one series."""

    def __init__(self, launch: GatewayLaunch) -> None:
        assert launch.metrics_folder
        self._name = str(launch.settings.api.seed)
        if not launch.worker_endpoints:  # or its replicas would give a prompt the same answers
            self._name += f" {socket.gethostname()}:{launch.settings.server.port}"
        self._file = os.open(Path(launch.metrics_folder, "seeds"), os.O_RDWR | os.O_CREAT, 0o600)
        os.posix_fallocate(self._file, 0, 8)
        self._drawn = memoryview(mmap.mmap(self._file, 8)).cast("Q")

    def __call__(self) -> int:
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        self._drawn[0] = count = self._drawn[0] + 1
        fcntl.lockf(self._file, fcntl.LOCK_UN)
        return int.from_bytes(hashlib.sha256(f"{self._name} {count}".encode()).digest()[:8])


class SamplingDefaults:
    """The model's own values, from its `generation_config.json`."""

    def __init__(
        self,
        config: dict[str, Any],
        eos_ids: tuple[int, ...],
        *,
        next_seed: Callable[[], int] | None = None,
        processed_logprobs: bool = False,
    ) -> None:
        """`next_seed` gives the seeds of requests that have none."""
        self._eos_ids = eos_ids
        self._next_seed = next_seed or partial(random.getrandbits, 63)
        self._processed_logprobs = processed_logprobs
        self._max_tokens: int = config.get("max_new_tokens") or sys.maxsize
        self._temperature: float = _first(config.get("temperature"), 1.0)
        self._top_p: float = _first(config.get("top_p"), 1.0)
        self._top_k: int = config.get("top_k") or 0
        self._min_p: float = config.get("min_p") or 0.0
        self._repetition_penalty: float = config.get("repetition_penalty") or 1.0

    def resolve(
        self,
        options: Options,
        prompt: Prompt,
        info: WorkerInfo,
        field: str,
        bad_words: tuple[tuple[int, ...], ...] = (),
    ) -> Iterator[Sampling]:
        """The sampling of each of a prompt's choices. `field` names the prompt in an error."""
        max_tokens = self._answer_length(options, len(prompt), info.context_length, field)
        # A finished grammar allows nothing but an end, so the end is put off, not removed.
        puts_off_end = options.ignore_eos and prompt.plan.constraint is not None
        eos = () if options.ignore_eos and not puts_off_end else self._eos_ids
        stop_ids = {*options.stop_token_ids, *(id_ for id_ in eos if 0 <= id_ < info.vocab_size)}
        if len(stop_ids) > MAX_STOP_TOKEN_IDS:
            raise ApiError(
                f"`stop_token_ids` may hold at most {MAX_STOP_TOKEN_IDS}, with the model's own.",
                param="stop_token_ids",
            )
        top_p = _first(options.top_p, self._top_p)
        top_k = int(_first(options.top_k, self._top_k)) if top_p else 1
        seed = self._next_seed() if options.seed is None else options.seed
        sampling = Sampling(
            max_tokens=max_tokens,
            seed=seed % 2**63,
            temperature=_first(options.temperature, self._temperature),
            top_k=top_k if 0 < top_k < info.vocab_size else 0,
            top_p=top_p or 1.0,
            min_p=_first(options.min_p, self._min_p),
            presence_penalty=options.presence_penalty or 0.0,
            frequency_penalty=options.frequency_penalty or 0.0,
            repetition_penalty=options.repetition_penalty or self._repetition_penalty,
            logit_bias=options.logit_bias,
            min_tokens=max_tokens if puts_off_end else options.min_tokens,
            stop_token_ids=tuple(stop_ids),
            logprobs=options.logprobs,
            prompt_logprobs=options.prompt_logprobs,
            prompt_top_logprobs=options.prompt_top_logprobs,
            processed_logprobs=self._processed_logprobs and options.logprobs is not None,
            scored_ids=options.scored_ids,
            allowed_ids=options.allowed_ids,
            bad_words=bad_words,
        )
        yield sampling
        for sample in range(1, options.n):
            own_seed = (seed + sample * _SEED_STRIDE) % 2**63
            yield replace(sampling, seed=own_seed, prompt_logprobs=False)  # the first scores it

    def _answer_length(self, options: Options, prompt: int, context: int, field: str) -> int:
        room, asked = context - prompt, options.max_tokens
        if room < 1:
            problem = f"The prompt has {prompt} tokens and leaves no room for an answer."
            raise context_exceeded(context, problem, field)
        if asked is not None and asked > room and not options.fit_context:
            problem = (
                f"However, you requested {prompt + asked} tokens ({prompt} in the prompt, {asked} "
                "in the completion). Shorten the prompt or lower `max_tokens`."
            )
            raise context_exceeded(context, problem, "max_tokens")
        length = min(room, max(self._max_tokens, options.min_tokens) if asked is None else asked)
        check_range("min_tokens", options.min_tokens, 0, length)
        return max(length, 1)  # a worker scores a prompt on its way to a first token


def _first(value: float | None, default: float) -> float:
    return default if value is None else value
