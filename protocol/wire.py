"""The messages between gateways and workers. Fields are only ever added, with defaults."""

from enum import IntEnum
from typing import TypeAlias

from msgspec import Struct

from trunkline.protocol.adapters import Adapter
from trunkline.protocol.constraints import Constraint
from trunkline.protocol.images import Image
from trunkline.protocol.rollouts import Done, Follow, Order, WorkerState
from trunkline.protocol.sampling import Logprob, Sampling

WIRE_VERSION = 1
ROLES = ("whole", "prefill", "decode")
HEARTBEAT_INTERVAL = 0.25  # seconds, in both directions
GROUP_TOKENS = 2048  # the most in a job of several texts


class Texts(Struct, frozen=True, omit_defaults=True):
    """Divides a job's tokens into texts, which are pooled into vectors and not continued."""

    lengths: bytes  # packed int32
    seconds: bytes = b""  # packed int32: where each pair's second text, of token type 1, starts
    skipped: int = 0  # tokens at each text's start that the model sees, but pooling leaves out


class Job(Struct, omit_defaults=True):
    """One sequence to generate, fresh or resumed, or a group of texts to pool."""

    tokens: bytes  # packed int32: the prompt, then whatever was generated before a resume
    prompt_length: int
    sampling: Sampling
    constraint: Constraint | None = None
    cache_salt: bytes = b""
    priority: int = 0  # lower runs first
    tenant: str = ""  # waiting requests share the worker fairly by tenant
    resumed: bool = False  # another worker accepted it, so a full queue must not refuse it
    adapter: Adapter | None = None
    pages_from: str = ""  # the `pages_at` of a worker that has just computed these tokens
    prefill_limit: int = 0  # if set, refuse it unless fewer of its tokens than this are uncached
    batch: bool = False  # it gives way to all that are not; so do all others of its tenant
    # Places in the prompt, ascending, where other prompts are likely to part from it. The first
    # follows the system message and tools, and later turns branch at the others.
    boundaries: tuple[int, ...] = ()
    images: tuple[Image, ...] = ()  # in order; the worker asks for the pixels that it lacks
    texts: Texts | None = None
    routes_from: int | None = None  # the first position whose routed experts are wanted


class Submit(Struct, tag=True, omit_defaults=True):
    number: int  # the rid is `{gateway_id}_{number}`; each attempt takes a new number
    job: Job
    shared: list[int] = []  # the keys of the parts that `job` lacks


class Share(Struct, tag=True, omit_defaults=True):
    """One part of later jobs of this connection, sent once however many have it."""

    key: int
    tokens: bytes = b""  # they go before the job's own
    constraint: Constraint | None = None
    logit_bias: dict[int, float] = {}
    scored_ids: bytes = b""
    allowed_ids: bytes = b""
    bad_words: tuple[tuple[int, ...], ...] = ()


class Unshare(Struct, tag=True):
    """No later job will name these parts."""

    keys: list[int]


class Pixels(Struct, tag=True):
    """One image of a request, which the worker has asked for in `Output.wanted`."""

    number: int
    digest: bytes
    rgb: bytes


class Abort(Struct, tag=True):
    """Drop these requests. The worker says nothing more of them."""

    numbers: list[int]


class FlushCache(Struct, tag=True):
    """Forget every cached page that no request holds."""


class Drain(Struct, tag=True):
    """Hand every gateway's requests on and exit, as on SIGTERM."""


class Cancel(Struct, tag=True):
    """End a tenant's requests of this name, or all of them. Workers relay it to other gateways."""

    tenant: str
    name: str | None


class AskQuarantine(Struct, tag="AskTrial"):
    """Ask for the worker's one slot for a request that may have crashed other workers."""


class QuarantineGranted(Struct, tag="TrialGranted"):
    """The slot is this gateway's until it sends `EndQuarantine`."""


class EndQuarantine(Struct, tag="EndTrial"):
    """Give the slot back."""


class Ping(Struct, tag=True):
    """Ask the step loop to show that it still runs."""


class Pong(Struct, tag=True):
    """The answer to one `Ping`."""


class Finish(IntEnum):
    STOP = 1  # the last token is one of `stop_token_ids`
    LENGTH = 2
    ERROR = 3  # the worker could not go on, as when a grammar allows no token
    ABORT = 4  # by a pause or an update


class Finished(Struct, array_like=True):
    number: int
    reason: Finish
    message: str = ""
    of_grammar: bool = False  # the error lies in the request's grammar, so a retry will not help


class Refusal(IntEnum):
    INVALID = 1  # the request's fault, as with a grammar that does not compile
    OVERLOADED = 2
    UNCACHED = 3  # only of a job with a `prefill_limit`
    UNABLE = 4  # only of a job with an adapter, which another worker may be able to serve


class Refused(Struct, array_like=True):
    number: int
    reason: Refusal
    message: str


class Routes(Struct, array_like=True):
    """The experts that a request's tokens were routed to, from where its last `Routes` ended."""

    end: int  # the position after them
    ids: bytes  # packed int16 [tokens, layers, top_k]


class Load(Struct, omit_defaults=True):
    running: int = 0
    waiting: int = 0
    waiting_tokens: int = 0
    used_pages: int = 0  # held by requests
    cached_pages: int = 0  # held by the prefix cache alone
    host_pages: int = 0  # in the KV offload's host memory
    # These count from the worker's start.
    preemptions: int = 0
    computed_tokens: int = 0
    output_tokens: int = 0
    recomputed_tokens: int = 0  # whose KV was cached, but no snapshot of the state after them
    drafted_tokens: int = 0
    accepted_drafts: int = 0
    host_hit_pages: int = 0
    storage_hit_pages: int = 0
    storage_written_pages: int = 0
    storage_read_errors: int = 0
    storage_write_errors: int = 0
    storage_timeouts: int = 0
    transferred_pages: int = 0
    failed_handshakes: int = 0
    failed_transfers: int = 0
    encoded_images: int = 0  # passes through the vision tower
    encoder_cache_hits: int = 0  # images whose outputs a request found cached


class Output(Struct, tag=True, omit_defaults=True):
    """All that one step has for one gateway, to be applied in field order."""

    load: Load
    accepted: list[int] = []
    refused: list[Refused] = []
    admitted: dict[int, float] = {}  # how many seconds ago each was given a row
    cached_tokens: dict[int, int] = {}  # prefix hits, no later than a request's first token
    prompt_logprobs: dict[int, list[Logprob]] = {}  # whole, from the prompt's second token on
    routes: dict[int, Routes] = {}  # up to the token before a request's newest
    numbers: bytes = b""  # packed int64; a request may have several tokens, in order
    tokens: bytes = b""  # packed int32, one for each of `numbers`
    logprobs: dict[int, Logprob] = {}  # by index into `numbers`
    vectors: dict[int, bytes] = {}  # of the jobs with `texts` that finish here; packed float32
    finished: list[Finished] = []
    wanted: dict[int, list[bytes]] = {}  # the digests of each request's images that it lacks


class WorkerInfo(Struct, frozen=True):
    """What a worker serves, sent in the handshake."""

    tokenizer_fingerprint: str
    weights_fingerprint: str  # as the first release computes it; `rollout` has a better one
    vocab_size: int
    context_length: int  # prompt plus answer; never more than the cache holds
    page_size: int
    total_pages: int
    max_running_requests: int
    role: str = "whole"  # one of `ROLES`; a gateway refuses any that it does not know
    pages_at: str = ""  # where other workers may fetch its cached pages: a line for each rank
    lora: bool = False  # it runs a job's adapter; any other worker would ignore that
    lark: bool = False  # it follows a constraint's `lark` and `budget`
    recurrent: bool = False  # its prefix hits end at snapshots, so it wants a job's `boundaries`
    images: bool = False  # it sees a job's `images`; any other worker would ignore them
    pooling: str = ""  # how it pools a job's `texts`; empty if it generates
    vector_size: int = 0
    step_tokens: int = 0  # only of a worker that pools
    routes: tuple[int, int] | None = None  # layers and top_k, if it heeds a job's `routes_from`
    rollout: WorkerState | None = None  # only of a worker that takes an `Order`
    nodes: int = 1  # machines that it spans
    groups: tuple[str, ...] = ()  # where its other attention groups listen, each as a worker
    arithmetic: str = ""  # only of a deterministic worker: those with the same give the same bits


class Hello(Struct, tag=True):
    """Opens a connection. It and `Goodbye` keep their shape in every wire version."""

    version: int
    gateway_id: str = ""
    tokenizer_fingerprint: str = ""
    follows: bool = False  # it reads a worker's `rollout`


class Welcome(Struct, tag=True):
    worker_id: str  # new each time that the worker starts
    info: WorkerInfo
    load: Load
    shares: bool = False  # it reads `Share`; any other worker would run jobs without their parts
    rollouts: bool = False  # it heeds the fields of `Sampling` that follow `prompt_logprobs`


class GoodbyeReason(IntEnum):
    MISMATCH = 1  # another wire version or model
    DRAINING = 2
    FORGOTTEN = 3  # the worker has dropped this connection's requests


class Goodbye(Struct, tag=True):
    """The worker will not serve this connection."""

    reason: GoodbyeReason
    message: str


class Heartbeat(Struct, tag=True, omit_defaults=True):
    turns: int  # of the step loop, idle or not; a thread repeats it through a long step
    load: Load
    draining: bool = False
    rollout: WorkerState | None = None  # only if it has changed


ToWorker: TypeAlias = (
    Hello
    | Submit
    | Share
    | Unshare
    | Pixels
    | Abort
    | FlushCache
    | Drain
    | Cancel
    | AskQuarantine
    | EndQuarantine
    | Ping
    | Order
    | Follow
)
ToGateway: TypeAlias = (
    Welcome | Goodbye | Heartbeat | Output | Cancel | QuarantineGranted | Pong | Done
)
