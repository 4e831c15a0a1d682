"""Writes vectors as JSON straight from their arrays, with no Python for each number."""

import asyncio
import secrets
import time
from binascii import b2a_base64
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import orjson

from trunkline.gateway.pooling.core import PoolingCore
from trunkline.gateway.pooling.run import PoolingRun, Vectors

Entry: TypeAlias = Callable[[int, Vectors], bytes]  # the JSON for one text, by its index

_TURN_SECONDS = 0.002  # for which a reply may hold the event loop


def floats(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def base64(vector: Vectors) -> bytes:
    return b'"%b"' % b2a_base64(vector.data, newline=False)


def by_text(core: PoolingCore, run: PoolingRun) -> Sequence[Vectors] | Vectors:
    """Each text's vector, or else its tokens' vectors."""
    if core.config.modes:
        return run.vectors
    return [run.vectors[start:end] for start, end in pairwise(accumulate(run.lengths, initial=0))]


def envelope(core: PoolingCore, run: PoolingRun, prefix: str) -> dict[str, Any]:
    tokens = run.usage.prompt_tokens
    return {
        "id": f"{prefix}-{secrets.token_hex(12)}",
        "object": "list",
        "created": int(time.time()),
        "model": core.model_name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


async def listing(core: PoolingCore, run: PoolingRun, prefix: str, entry: Entry) -> bytes:
    """The usual answer, whose `data` has an entry for each text."""
    opening = orjson.dumps(envelope(core, run, prefix))[:-1] + b',"data":['
    return await joined(opening, by_text(core, run), entry, b"]}")


async def joined(
    opening: bytes, vectors: Sequence[Vectors] | Vectors, entry: Entry, closing: bytes
) -> bytes:
    # A thread would not help: the encoders hold the GIL.
    pieces, due = [opening], time.monotonic() + _TURN_SECONDS
    for index, vector in enumerate(vectors):
        pieces += entry(index, vector), b","
        if time.monotonic() > due:
            await asyncio.sleep(0)
            due = time.monotonic() + _TURN_SECONDS
    pieces[-1] = closing
    return b"".join(pieces)
