"""The routes that score documents against a query: Cohere's and Jina's rerank, and vLLM's score."""

from typing import Any

import numpy as np

from trunkline.gateway.api.base.body import convert, refuse_unsupported
from trunkline.gateway.api.base.errors import required
from trunkline.gateway.api.base.exchange import Exchange
from trunkline.gateway.api.pooling import replies
from trunkline.gateway.api.pooling.options import check_count, inputs_of, pool, prompt_for
from trunkline.gateway.errors import ApiError
from trunkline.gateway.pooling.core import PoolingCore
from trunkline.gateway.pooling.request import Pair
from trunkline.protocol.pooling import PairOptions, RerankBody, ScoreBody

_HARMLESS: dict[str, tuple[Any, ...]] = {"max_chunks_per_doc": (1,), "chat_template": ()}


async def rerank(core: PoolingCore, exchange: Exchange) -> None:
    fields = await exchange.json()
    refuse_unsupported(fields, _HARMLESS)
    body = convert(fields, RerankBody)
    texts = [_text(each, index, body.rank_fields) for index, each in enumerate(body.documents)]
    scores, answer = await _scores(core, exchange, body, [body.query], texts, "documents")
    results = []
    for index in sorted(range(len(texts)), key=lambda at: -scores[at])[: body.top_n or None]:
        results.append(result := dict[str, Any](index=index, relevance_score=scores[index]))
        if body.return_documents is not False:
            given = body.documents[index]
            result["document"] = {"text": texts[index]} | ({} if isinstance(given, str) else given)
    await exchange.reply(answer | {"results": results})


async def score(core: PoolingCore, exchange: Exchange) -> None:
    body = convert(await exchange.json(), ScoreBody)
    _, queries = _side(queries=body.queries, text_1=body.text_1, data_1=body.data_1)
    field, documents = _side(
        documents=body.documents, text_2=body.text_2, data_2=body.data_2, items=body.items
    )
    if len(queries) not in (1, len(documents)):
        raise ApiError(f"Send one query, or one for each of `{field}`.", param=field)
    scores, answer = await _scores(core, exchange, body, queries, documents, field)
    data = [{"index": at, "object": "score", "score": each} for at, each in enumerate(scores)]
    await exchange.reply(answer | {"data": data})


async def _scores(
    core: PoolingCore,
    exchange: Exchange,
    body: PairOptions,
    queries: list[str],
    documents: list[str],
    field: str,
) -> tuple[list[float], dict[str, Any]]:
    """And the rest of the answer. An embedding model's scores are cosines."""
    config, most = core.config, body.max_tokens_per_doc
    instruction = body.instruction or body.instruct
    check_count(documents, field)
    if config.labels:
        each = queries * len(documents) if len(queries) == 1 else queries
        pairs = [*map(Pair, each, documents)]
        inputs = inputs_of(core, body, pairs, field, instruction or config.default_prompt, most)
        with await pool(core, exchange, body, inputs) as run:
            return run.vectors[:, 0].tolist(), replies.envelope(core, run, "score")
    offered = inputs_of(core, body, documents, field, prompt_for(config, "document"), most)
    asked = inputs_of(core, body, queries, "query", instruction or prompt_for(config, "query"))
    with await pool(core, exchange, body, asked, offered, normalize=True) as run:
        left, right = np.split(run.vectors, [len(queries)])
        cosines = np.einsum("ij,ij->i", np.broadcast_to(left, right.shape), right)
        return cosines.tolist(), replies.envelope(core, run, "score")


def _side(**names: str | list[str] | None) -> tuple[str, list[str]]:
    field = next((name for name, value in names.items() if value is not None), next(iter(names)))
    value = required(names[field], field)
    return field, [value] if isinstance(value, str) else value


def _text(document: str | dict[str, Any], index: int, names: list[str] | None) -> str:
    if isinstance(document, str):
        return document
    field = f"documents[{index}]"
    names = [*dict.fromkeys(names or ["text"])]
    for name in names:
        if not isinstance(document.get(name), str):
            raise ApiError(f"`{field}` needs a string named {name[:100]!r}.", param=field)
    if len(names) == 1:
        return str(document[names[0]])
    return "\n".join(f"{name}: {document[name]}" for name in names)
