"""The messages between gateways and workers. Fields are only ever added, with defaults."""

from enum import IntEnum

from msgspec import Struct

from protocol.constraints import Constraint
from protocol.sampling import Logprob, Sampling

WIRE_VERSION = 1


class Job(Struct, omit_defaults=True):
    """One sequence to generate, fresh or resumed."""

    tokens: bytes  # packed int32: the prompt, then whatever was generated before a resume
    prompt_length: int
    sampling: Sampling
    constraint: Constraint | None = None
    cache_salt: bytes = b""
    priority: int = 0  # lower runs first
    tenant: str = ""  # waiting requests share the worker fairly by tenant


class Submit(Struct, tag=True, omit_defaults=True):
    number: int  # the rid is `{gateway_id}_{number}`; each attempt takes a new number
    job: Job


class Abort(Struct, tag=True):
    """Drop these requests. The worker says nothing more of them."""

    numbers: list[int]


class FlushCache(Struct, tag=True):
    """Forget every cached page that no request holds."""


class Finish(IntEnum):
    STOP = 1  # the last token is one of `stop_token_ids`
    LENGTH = 2
    ERROR = 3  # the worker could not go on, as when a grammar allows no token


class Finished(Struct, array_like=True):
    number: int
    reason: Finish
    cached_tokens: int
    message: str = ""


class Refusal(IntEnum):
    INVALID = 1  # the request's fault, as with a grammar that does not compile
    OVERLOADED = 2
    DRAINING = 3


class Refused(Struct, array_like=True):
    number: int
    reason: Refusal
    message: str


class Load(Struct, omit_defaults=True):
    running: int = 0
    waiting: int = 0
    waiting_tokens: int = 0
    used_pages: int = 0  # held by requests
    cached_pages: int = 0  # held by the prefix cache alone
    preemptions: int = 0  # since the worker started


class Output(Struct, tag=True, omit_defaults=True):
    """All that one step has for one gateway, to be applied in field order."""

    load: Load
    accepted: list[int] = []
    refused: list[Refused] = []
    prompt_logprobs: dict[int, list[Logprob]] = {}  # whole, from the prompt's second token on
    numbers: bytes = b""  # packed int64
    tokens: bytes = b""  # packed int32, one for each of `numbers`
    logprobs: dict[int, Logprob] = {}  # by index into `numbers`
    finished: list[Finished] = []


class WorkerInfo(Struct, frozen=True):
    """What a worker serves, sent in the handshake."""

    tokenizer_fingerprint: str
    weights_fingerprint: str
    vocab_size: int
    context_length: int  # prompt plus answer; never more than the cache holds
    page_size: int
    total_pages: int
    max_running_requests: int
