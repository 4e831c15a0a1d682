"""POST /generate. Each prompt of a batch has its own settings and name, so it runs on its own."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

from gateway.api.exchange import Exchange, frame
from gateway.api.naming import renaming
from gateway.api.native.outputs import Outputs
from gateway.api.native.request import read_prompts
from gateway.api.openai.envelope import DONE, failure
from gateway.core import Core
from gateway.errors import ApiError
from gateway.request import Request
from protocol.native import GenerateBody

T = TypeVar("T")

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
            part.add(await part.generation.rest())
    results = [part.result(choice) for part in parts for choice in range(len(part))]
    await exchange.reply(results if numbered else results[0])


async def _stream(exchange: Exchange, parts: list[Outputs], numbered: bool) -> None:
    writing = asyncio.Lock()

    async def send(part: Outputs, first: int) -> None:
        async for events in part.generation:
            data = b"".join(
                frame(part.result(choice) | ({"index": first + choice} if numbered else {}))
                for choice in part.add(events)
            )
            async with writing:
                await exchange.write(data)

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
