"""The routes that answer with a vector for each text: embeddings, classes or a model's own."""

from collections.abc import Sequence
from typing import Any, cast

from trunkline.gateway.api.base.body import convert, refuse_unsupported
from trunkline.gateway.api.base.errors import required
from trunkline.gateway.api.base.exchange import Exchange
from trunkline.gateway.api.pooling import replies
from trunkline.gateway.api.pooling.options import (
    activation_of,
    check_count,
    inputs_of,
    items_of,
    pool,
    prompt_for,
)
from trunkline.gateway.errors import ApiError
from trunkline.gateway.pooling.core import PoolingCore
from trunkline.gateway.pooling.request import Inputs, Item, Pair
from trunkline.gateway.pooling.run import PoolingRun, Vectors
from trunkline.gateway.prompt.builder import MAX_MESSAGES
from trunkline.gateway.request import Conversation, Message
from trunkline.protocol.pooling import EncodeBody, InputBody, TextMessage

_HARMLESS: dict[str, tuple[Any, ...]] = {
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "embed_dtype": ("float32",),
    "embedding_type": ("float",),
    "endianness": ("native", "little"),
    "image_data": ([],),
    "late_chunking": (False,),
    "lora_path": (),
}


async def embeddings(core: PoolingCore, exchange: Exchange) -> None:
    body = await exchange.read(lambda fields, _: _body(fields))
    inputs = _inputs(core, body, body.input_type or body.task)
    if isinstance(inputs.items[0], list) and body.add_special_tokens is None:
        _check_own_ids(core, cast(Sequence[list[int]], inputs.items))
    entry = b'{"object":"embedding","index":%d,"embedding":%b}'
    await _reply_vectors(core, exchange, body, inputs, "embd", entry)


async def pooling(core: PoolingCore, exchange: Exchange) -> None:
    body = await exchange.read(lambda fields, _: _body(fields))
    if body.task not in (None, task := core.config.task):
        raise ApiError(
            f"`task` must be {task!r} for this model. For every token's vector, start the server "
            """with --pooler-config '{"pooling_type": "ALL"}'.""",
            param="task",
        )
    entry = b'{"object":"pooling","index":%d,"data":%b}'
    await _reply_vectors(core, exchange, body, _inputs(core, body, body.input_type), "pool", entry)


async def classify(core: PoolingCore, exchange: Exchange) -> None:
    """vLLM's and SGLang's have one path, and their fields tell them apart."""
    fields, labels = await exchange.json(), core.config.labels
    if fields.get("text") is not None or fields.get("input_ids") is not None:
        await _encode(core, exchange, fields)
        return

    def entry(index: int, probs: Vectors) -> bytes:
        label = labels[probs.argmax()]
        return replies.floats(
            {"index": index, "label": label, "probs": probs, "num_classes": len(labels)}
        )

    body = _body(fields)
    with await pool(core, exchange, body, _inputs(core, body, None)) as run:
        answer = await replies.listing(core, run, "classify", entry)
    await exchange.reply_encoded(answer)


async def encode(core: PoolingCore, exchange: Exchange) -> None:
    await _encode(core, exchange, await exchange.json())


async def _encode(core: PoolingCore, exchange: Exchange, fields: dict[str, Any]) -> None:
    """SGLang gives a classifier's logits as they are, and one text's answer without a list."""
    refuse_unsupported(fields, _HARMLESS)
    body = convert(fields, EncodeBody)
    field = "input_ids" if body.text is None and body.input_ids is not None else "text"
    given = required(body.input_ids if field == "input_ids" else body.text, field)
    items: Sequence[Item]
    if field == "text" and given and isinstance(given[0], list):
        check_count(given, field)
        items = [Pair(*pair) for pair in convert(given, list[tuple[str, str]], field)]
    else:
        items = items_of(given, field)
    inputs = inputs_of(core, body, items, field, core.config.default_prompt)
    activation = activation_of(body)
    options = _options(core, body.dimensions, activation) | {"activate": bool(activation)}
    with await pool(core, exchange, body, inputs, **options) as run:
        alone = isinstance(given, str) or not isinstance(given[0], str | list)
        answer = await _encoded(core, run, b"" if alone else b"[]")
    await exchange.reply_encoded(answer)


async def _encoded(core: PoolingCore, run: PoolingRun, brackets: bytes) -> bytes:
    name = run.request.name or run.request.caller.request_id

    def entry(index: int, vector: Vectors) -> bytes:
        own = f"{name}_{index}" if brackets else name
        meta = {"id": own, "prompt_tokens": run.lengths[index]}
        return replies.floats({"embedding": vector, "meta_info": meta})

    return await replies.joined(brackets[:1], replies.by_text(core, run), entry, brackets[1:])


async def _reply_vectors(
    core: PoolingCore, exchange: Exchange, body: InputBody, inputs: Inputs, prefix: str, form: bytes
) -> None:
    write = replies.base64 if body.encoding_format == "base64" else replies.floats
    normalize = activation_of(body) if body.normalize is None else body.normalize
    options = _options(core, body.dimensions, normalize)
    with await pool(core, exchange, body, inputs, **options) as run:
        answer = await replies.listing(core, run, prefix, lambda at, row: form % (at, write(row)))
    await exchange.reply_encoded(answer)


def _body(fields: dict[str, Any]) -> InputBody:
    refuse_unsupported(fields, _HARMLESS)
    return convert(fields, InputBody)


def _options(core: PoolingCore, dimensions: int | None, normalize: bool | None) -> dict[str, Any]:
    if dimensions and core.config.labels:
        raise ApiError("`dimensions` is only for embedding models.", param="dimensions")
    return {"dimensions": dimensions, "normalize": normalize}


def _inputs(core: PoolingCore, body: InputBody, kind: str | None) -> Inputs:
    if body.messages is None or body.input is not None:
        items = items_of(required(body.input, "input"), "input")
        prompt = prompt_for(core.config, kind, body.prompt_name)
        return inputs_of(core, body, items, "input", prompt)
    if not 0 < len(body.messages) <= MAX_MESSAGES:
        raise ApiError(f"`messages` must hold from 1 to {MAX_MESSAGES:,}.", param="messages")
    messages = tuple(map(_message, body.messages))
    chat = Conversation(messages, add_generation_prompt=bool(body.add_generation_prompt))
    return inputs_of(core, body, [chat], "messages", "")


def _message(message: TextMessage) -> Message:
    content = message.content
    text = content if isinstance(content, str) else "\n".join(part.text for part in content)
    return Message(message.role, text)


def _check_own_ids(core: PoolingCore, items: Sequence[list[int]]) -> None:
    """Another tokenizer's ids would give vectors that look fine, and mean nothing."""
    for index, ids in enumerate(items):
        if not core.tokenizer.is_framed(ids):
            raise ApiError(
                f"`input[{index}]` lacks the special tokens of this model's tokenizer, so the ids "
                "may be another's. Send text (in LangChain, `check_embedding_ctx_length=False`), "
                "or set `add_special_tokens`.",
                param=f"input[{index}]",
            )
