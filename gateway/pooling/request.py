"""The one internal request that every pooling route is turned into."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from msgspec import Struct

from trunkline.gateway.request import Conversation, Request


class Pair(NamedTuple):
    query: str
    document: str


Item: TypeAlias = str | list[int] | Pair | Conversation


class Inputs(Struct, frozen=True):
    """Items of one kind, which are tokenized alike."""

    items: Sequence[Item]
    field: str  # the request field to name in an error
    prompt: str = ""  # goes before each text, or is a reranker's instruction
    truncate: bool = False
    max_tokens: int | None = None  # to truncate to, if that is less than the model's limit
    max_document_tokens: int | None = None  # likewise, without what is put around the text
    side: Literal["left", "right"] = "right"  # which end is cut off
    add_special_tokens: bool | None = None  # None: only to text that no template has written


class PoolingRequest(Struct, frozen=True):
    common: Request  # only for who asks, and how urgently
    inputs: tuple[Inputs, ...]  # their vectors come back in this order
    dimensions: int | None = None
    normalize: bool | None = None  # None: as the checkpoint says
    activate: bool = True
