"""Maps the fields that the pooling routes share onto the internal request."""

from collections.abc import Sequence, Sized
from typing import Any

from trunkline.gateway.api.base.body import convert
from trunkline.gateway.api.base.exchange import Exchange
from trunkline.gateway.errors import ApiError
from trunkline.gateway.pooling.core import PoolingCore
from trunkline.gateway.pooling.request import Inputs, Item, PoolingRequest
from trunkline.gateway.pooling.run import PoolingRun
from trunkline.gateway.pooling.tokens import characters
from trunkline.gateway.request import Request
from trunkline.protocol.pooling import MAX_TEXTS, Input, PoolingOptions
from trunkline.shared.pooling import PoolingConfig

MAX_CHARACTERS = 2**25  # with a query or a prompt counted for each text
_CHARACTER_BYTES = 4  # about the most that its tokens take
# The names that a checkpoint may have for a prompt, by what clients call the kind of text.
_QUERY, _DOCUMENT = ("query",), ("document", "passage", "corpus")
_PROMPT_NAMES = {
    **dict.fromkeys(("query", "search_query", "retrieval.query"), _QUERY),
    **dict.fromkeys(("document", "passage", "search_document", "retrieval.passage"), _DOCUMENT),
}


def check_count(items: Sized, field: str) -> None:
    if not 0 < len(items) <= MAX_TEXTS:
        raise ApiError(f"`{field}` must hold from 1 to {MAX_TEXTS:,} texts.", param=field)


def items_of(value: Input, field: str) -> Sequence[Item]:
    """A text, ids, or a list of either."""
    if isinstance(value, str):
        return [value]
    if value and not isinstance(value[0], str | list):
        return [convert(value, list[int], field)]
    check_count(value, field)
    if isinstance(value[0], str):
        return convert(value, list[str], field)
    return convert(value, list[list[int]], field)


def prompt_for(config: PoolingConfig, kind: str | None, name: str | None = None) -> str:
    """A `name` must exist. A `kind` of text has a prompt only in some models."""
    prompts = config.prompts
    if name is not None and name not in prompts:
        known = ", ".join(map(repr, prompts)) or "none"
        raise ApiError(f"`prompt_name` is unknown; this model has {known}.", param="prompt_name")
    names = _PROMPT_NAMES.get(kind or "", (kind,)) if name is None else (name,)
    return next((prompts[each] for each in names if each in prompts), config.default_prompt)


def inputs_of(
    core: PoolingCore,
    body: PoolingOptions,
    items: Sequence[Item],
    field: str,
    prompt: str,
    max_document_tokens: int | None = None,
) -> Inputs:
    check_count(items, field)
    if (most := body.truncate_prompt_tokens) == 0:
        name = "truncate_prompt_tokens"
        raise ApiError(f"`{name}` must be positive, or -1 for the model's limit.", param=name)
    switch = body.truncation if body.truncate is None else body.truncate
    switch = core.truncates if switch is None else switch
    return Inputs(
        items,
        field,
        prompt,
        truncate=bool(most or max_document_tokens or switch),
        max_tokens=most if most != -1 else None,
        max_document_tokens=max_document_tokens,
        side=body.truncation_side or "right",
        add_special_tokens=body.add_special_tokens,
    )


def activation_of(body: PoolingOptions) -> bool | None:
    return body.activation if body.use_activation is None else body.use_activation


async def pool(
    core: PoolingCore, exchange: Exchange, body: PoolingOptions, *inputs: Inputs, **options: Any
) -> PoolingRun:
    """`options` are a `PoolingRequest`'s. The caller must close the result."""
    total = sum(sum(map(characters, x.items)) + len(x.items) * len(x.prompt) for x in inputs)
    if total > MAX_CHARACTERS:
        raise ApiError(
            f"The texts come to more than {MAX_CHARACTERS:,} characters, with the query or prompt "
            "counted for each; send fewer.",
            status=413,
        )
    exchange.hold(total * _CHARACTER_BYTES)
    common = Request(
        (),
        exchange.caller,
        model=body.model,
        priority=body.priority or 0,
        cache_salt=body.cache_salt,
        timeout=body.timeout,
        name=body.rid,
    )
    options.setdefault("activate", activation_of(body) is not False)
    return await core.run(PoolingRequest(common, inputs, **options))
