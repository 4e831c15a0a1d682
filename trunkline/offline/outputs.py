"""What `LLM` returns, with vLLM's names, and how that is read from the server's answers."""

import base64
import io
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trunkline.bench.client import Json
from trunkline.offline.params import SamplingParams


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None  # from 1; None for a sampled token that is not among the alternatives
    decoded_token: str


Logprobs: TypeAlias = dict[int, Logprob]  # of one position, by token id; its own token is first


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Logprobs] | None
    finish_reason: str
    stop_reason: int | str | None  # None for the model's own end
    routed_experts: NDArray[np.uint16] | None  # [all tokens but the last, layers, top_k]

    def finished(self) -> bool:
        return True


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(slots=True)
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    finished: bool = True


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True)
class ScoringRequestOutput:
    request_id: str
    outputs: ScoringOutput
    finished: bool = True


def read_answer(answer: Json, prompt: str | None, params: SamplingParams) -> RequestOutput:
    """Of completions, or of chat once each choice has been given its `text`."""
    first = answer["choices"][0]
    scores = first.get("prompt_logprobs") or answer.get("prompt_logprobs")
    return RequestOutput(
        answer["id"],
        prompt,
        first["prompt_token_ids"],
        scores and [each and {int(k): Logprob(**v) for k, v in each.items()} for each in scores],
        [_choice(choice, params) for choice in answer["choices"]],
        answer["usage"]["prompt_tokens_details"]["cached_tokens"],
    )


def _choice(choice: Json, params: SamplingParams) -> CompletionOutput:
    total = logprobs = routes = None
    if params.logprobs is not None:
        chosen = choice["meta_info"]["output_token_logprobs"]
        others = choice["meta_info"].get("output_top_logprobs") or [()] * len(chosen)
        total, logprobs = sum(entry[0] for entry in chosen), [*map(_position, chosen, others)]
    if file := choice.get("routed_experts"):
        routes = np.load(io.BytesIO(base64.b64decode(file)), allow_pickle=False)
    stop, reason = choice["matched_stop"], choice["finish_reason"]
    return CompletionOutput(
        choice["index"],
        choice["text"] if params.detokenize else "",
        choice["token_ids"],
        total,
        logprobs,
        "stop" if reason == "tool_calls" else reason,
        stop if isinstance(stop, str) or stop in (params.stop_token_ids or ()) else None,
        routes,
    )


def _position(chosen: list[Any], others: list[list[Any]]) -> Logprobs:
    ranked = [(None, chosen), *enumerate(others, 1)]
    return {id_: Logprob(value, rank, text) for rank, (value, id_, text) in ranked}
