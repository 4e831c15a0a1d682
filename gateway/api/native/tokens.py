"""POST /tokenize and /detokenize, in SGLang's and vLLM's spellings at once."""

import asyncio
from typing import Any

from trunkline.gateway.api.base.body import convert
from trunkline.gateway.api.base.exchange import Exchange
from trunkline.gateway.api.openai import chat
from trunkline.gateway.checks import MAX_CHOICES
from trunkline.gateway.core import Core
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Caller, Options, Request
from trunkline.protocol.native import DetokenizeBody, TokenizeBody

_ID_BYTES, _NAME_BYTES = 48, 72  # of memory, for each token of a reply


async def tokenize(core: Core, exchange: Exchange) -> None:
    body, requests = await exchange.read(_read_texts)
    batch, size = [], 0
    for request in requests:
        batch.append(await core.prompt_ids(request))
        size += len(batch[-1]) * (_ID_BYTES + _NAME_BYTES * bool(body.return_token_strs))
        exchange.hold(size)
        await asyncio.sleep(0)  # a long list takes turns with the streams
    columns: dict[str, list[Any]] = {"tokens": batch, "count": [len(ids) for ids in batch]}
    if body.return_token_strs:
        spell = core.tokenizer.id_to_token
        columns["token_strs"] = await asyncio.to_thread(lambda: [[*map(spell, b)] for b in batch])
    result = _shaped(columns, isinstance(body.prompt, list))
    await exchange.reply(result | {"max_model_len": (await core.limits()).context_length})


async def detokenize(core: Core, exchange: Exchange) -> None:
    body = convert(await exchange.json(), DetokenizeBody)
    core.check_model(body.model)
    is_batch = bool(body.tokens) and isinstance(body.tokens[0], list)
    if is_batch:
        _check_batch(len(body.tokens), "tokens")
        batch = convert(body.tokens, list[list[int]], "tokens")
    else:
        batch = [convert(body.tokens, list[int], "tokens")]
    # Unless told, SGLang leaves special tokens out of its `text` and vLLM keeps them in `prompt`.
    skips = {
        "text": body.skip_special_tokens is not False,
        "prompt": bool(body.skip_special_tokens),
    }
    columns = {
        name: [await core.decode(ids, skip_special=skip) for ids in batch]
        for name, skip in skips.items()
    }
    await exchange.reply(_shaped(columns, is_batch))


def _read_texts(fields: dict[str, Any], caller: Caller) -> tuple[TokenizeBody, list[Request]]:
    body = convert(fields, TokenizeBody)
    if (body.prompt is None) == (fields.get("messages") is None):
        raise ApiError("Send either `prompt` or `messages`.", param="prompt")
    if body.prompt is None:
        return body, [chat.read_request(fields, caller)[1]]
    texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    _check_batch(len(texts), "prompt")
    options = Options(add_special_tokens=body.add_special_tokens is not False)
    return body, [Request((text,), caller, options, model=body.model) for text in texts]


def _check_batch(count: int, field: str) -> None:
    if count > MAX_CHOICES:
        raise ApiError(f"`{field}` may be a batch of at most {MAX_CHOICES:,}.", param=field)


def _shaped(columns: dict[str, list[Any]], is_batch: bool) -> dict[str, Any]:
    return {name: values if is_batch else values[0] for name, values in columns.items()}
