"""The bodies and answers of the routes that embed, rerank and classify."""

from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

MAX_TEXTS = 16_384  # in one request

Positive = Annotated[int, Meta(ge=1, lt=2**31)]
Input: TypeAlias = str | list[Any]  # a text, ids, or a list of either


class PoolingOptions(Struct, kw_only=True):
    """What all these routes take."""

    model: str | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None  # -1: to the limit
    truncate: bool | None = None  # Jina's, for embeddings
    truncation: bool | None = None  # and for reranking
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    activation: bool | None = None  # its earlier name
    priority: int | None = None
    cache_salt: str | None = None
    timeout: float | None = None
    rid: str | None = None


class TextPart(Struct):
    type: Literal["text"]
    text: str


class TextMessage(Struct):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | list[TextPart]


class InputBody(PoolingOptions, kw_only=True):
    """/v1/embeddings, /pooling and /classify"""

    input: Input | None = None
    messages: list[TextMessage] | None = None
    add_generation_prompt: bool | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Positive | None = None
    normalize: bool | None = None
    prompt_name: str | None = None  # one of the checkpoint's prompts
    input_type: str | None = None  # chooses the prompt for a query or a document, if there is one
    task: str | None = None  # vLLM's for /pooling; elsewhere Jina's name for `input_type`


class EncodeBody(PoolingOptions, kw_only=True):
    """SGLang's /encode, and its /classify"""

    text: Input | None = None  # or a list of pairs
    input_ids: list[Any] | None = None
    dimensions: Positive | None = None


class PairOptions(PoolingOptions, kw_only=True):
    instruction: str | None = None
    instruct: str | None = None  # SGLang's name
    max_tokens_per_doc: Positive | None = None


class RerankBody(PairOptions, kw_only=True):
    query: str
    documents: Annotated[list[str | dict[str, Any]], Meta(max_length=MAX_TEXTS)]
    top_n: Annotated[int, Meta(ge=0)] | None = None  # 0: all
    return_documents: bool | None = None
    rank_fields: Annotated[list[str], Meta(max_length=64)] | None = None


class ScoreBody(PairOptions, kw_only=True):
    """vLLM has had several names for the two sides."""

    queries: str | list[str] | None = None
    text_1: str | list[str] | None = None
    data_1: str | list[str] | None = None
    documents: str | list[str] | None = None
    text_2: str | list[str] | None = None
    data_2: str | list[str] | None = None
    items: str | list[str] | None = None


class PoolingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class _Answer(Struct):
    id: str
    object: Literal["list"]
    created: int
    model: str
    usage: PoolingUsage


class Embedding(Struct):
    index: int
    object: Literal["embedding"]
    embedding: list[float] | str


class Embeddings(_Answer):
    data: list[Embedding]


class Pooled(Struct):
    index: int
    object: Literal["pooling"]
    data: list[float | list[float]] | str


class PooledList(_Answer):
    data: list[Pooled]


class Classification(Struct):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Classifications(_Answer):
    data: list[Classification]


class Score(Struct):
    index: int
    object: Literal["score"]
    score: float


class Scores(_Answer):
    data: list[Score]


class RankedDocument(Struct):
    index: int
    relevance_score: float
    document: dict[str, Any] | None = None


class Ranking(_Answer):
    results: list[RankedDocument]


class Encoded(Struct):
    embedding: list[float | list[float]]
    meta_info: dict[str, Any]
