"""How a request's tokens are sampled, and when it ends."""

from collections.abc import Sequence

from msgspec import Struct

MAX_STOP_TOKEN_IDS = 64
MAX_TOP_LOGPROBS = 1024  # whatever --max-logprobs says
MAX_SCORED_IDS = 1024
LOGPROB_FLOOR = -9999.0
GREEDY_BELOW = 1e-5  # a lower temperature means the likeliest token


class Sampling(Struct, frozen=True, omit_defaults=True):
    """Checked by the gateway against the model. Counts cover the whole answer, across resumes."""

    max_tokens: int
    seed: int  # 0 <= seed < 2**63; its noise is a pure function of (seed, position, token)
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()  # every id that ends the answer, the model's own included
    logprobs: int | None = None  # how many alternatives to report beside each token
    prompt_logprobs: bool = False
    prompt_top_logprobs: int | None = None  # in place of `logprobs` there; it also asks for ranks
    processed_logprobs: bool = False  # an answer's are those of the distribution that was sampled
    scored_ids: bytes = b""  # packed int32: tokens whose logprobs are reported at each position
    allowed_ids: bytes = b""  # packed int32; empty allows all
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the answer may not complete

    @property
    def bans(self) -> bool:
        return bool(self.allowed_ids or self.bad_words)


class Logprob(Struct, array_like=True, omit_defaults=True):
    """One token's log-probability, and those of the likeliest others."""

    value: float
    top_ids: list[int]
    top_values: list[float]
    scored: Sequence[float] = ()  # of `scored_ids`
    rank: int = 0  # from 1, if it was asked for
