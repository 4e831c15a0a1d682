"""POST /generate. Each prompt of a batch has its own settings and name, so it runs on its own."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

from trunkline.gateway.api.base.errors import renaming
from trunkline.gateway.api.base.exchange import Exchange, frame
from trunkline.gateway.api.native.outputs import Outputs
from trunkline.gateway.api.native.request import read_prompts
from trunkline.gateway.api.openai.envelope import DONE, encoded, failure
from trunkline.gateway.core import Core
from trunkline.gateway.errors import ApiError
from trunkline.gateway.request import Request
from trunkline.protocol.native import GenerateBody

T = TypeVar("T")

_LONG_FRAME_BYTES = 16384
_FIELD_NAMES = {
    "logprobs": "top_logprobs_num",
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
}


async def serve(core: Core, exchange: Exchange) -> None:
    prompts, is_batch = await exchange.read(read_prompts)
    started = time.monotonic()
    numbered = is_batch or prompts[0][1].options.n > 1
    with ExitStack() as cleanup:

        async def start(body: GenerateBody, request: Request) -> Outputs:
            field = "input_ids" if body.text is None else "text"
            with renaming({"prompt": field, **_FIELD_NAMES}):
                return Outputs(body, cleanup.enter_context(await core.start(request)), started)

        parts = await _together([partial(start, *prompt) for prompt in prompts])
        if prompts[0][0].stream:
            await _stream(exchange, parts, numbered)
            return
        for part in parts:
            async for events in part.generation.in_batches(whole=True):
                part.add(events)

    def build() -> object:
        results = [encoded(part.result(choice)) for part in parts for choice in range(len(part))]
        return results if numbered else results[0]

    large = any(r.options.logprobs is not None or r.options.reads_prompt for _, r in prompts)
    await exchange.reply_built(build, large=large)


async def _stream(exchange: Exchange, parts: list[Outputs], numbered: bool) -> None:
    writing = asyncio.Lock()

    async def send(part: Outputs, first: int) -> None:
        async for events in part.generation.in_batches():
            async with writing:
                for choice in part.add(events):
                    index = {"index": first + choice} if numbered else {}
                    await exchange.write(data := frame(part.result(choice) | index))
                    if len(data) > _LONG_FRAME_BYTES:  # each repeats all of its answer so far
                        await asyncio.sleep(0)

    await exchange.open_stream()
    ending = DONE
    try:
        firsts = accumulate(map(len, parts), initial=0)
        await _together([partial(send, *pair) for pair in zip(parts, firsts, strict=False)])
    except ApiError as error:
        ending = failure(error)
    await exchange.write(ending, last=True)


async def _together(jobs: Sequence[Callable[[], Coroutine[Any, Any, T]]]) -> list[T]:
    """The first failure cancels the rest and is raised as itself."""
    if len(jobs) == 1:
        return [await jobs[0]()]
    tasks = []
    try:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                tasks.append(group.create_task(job()))
                await asyncio.sleep(0)  # a long batch takes turns with other streams
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
