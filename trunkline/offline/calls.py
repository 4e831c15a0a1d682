"""Makes many HTTP calls to an `LLM`'s server at once, from code that has no event loop."""

import asyncio
import random
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing
from typing import Any, TypeAlias, TypeVar

from tqdm.auto import tqdm

from trunkline.bench.client import Address, Client, Json
from trunkline.server import ServerError

T = TypeVar("T")
Call: TypeAlias = Callable[[str, Json | None], Awaitable[Json]]  # a path, and a body to POST
Job: TypeAlias = Callable[[Call, int], Awaitable[T]]  # gets its index
Progress: TypeAlias = bool | Callable[..., Any]  # whether to show a bar, or what makes one

_ANSWER_SECONDS = 7 * 86400.0
_LONGEST_PAUSE = 2.0  # seconds, after a 429


def call_once(address: Address, path: str, body: Json | None = None) -> Json:
    return _wait(lambda: _run(address, lambda call, _: call(path, body), 1, 1, None))[0]


def call_for_each(
    address: Address, job: Job[T], count: int, at_once: int, progress: Progress, title: str
) -> list[T]:
    """In order. The first failure, or an interrupt, ends the others: the server sees them leave."""
    make = progress if callable(progress) else tqdm
    with make(total=count, desc=title, disable=not progress) as bar:
        return _wait(lambda: _run(address, job, count, at_once, bar.update))


def _wait(start: Callable[[], Awaitable[T]]) -> T:
    """On a thread, since a notebook's own already runs a loop."""

    async def main() -> T:
        return await start()

    def run() -> None:
        try:
            loop.run_until_complete(asyncio.wait([task]))
        finally:
            over.set()

    with closing(asyncio.new_event_loop()) as loop:
        task, over = loop.create_task(main()), threading.Event()
        threading.Thread(target=run, name="trunkline.LLM", daemon=True).start()
        try:
            over.wait()
        finally:
            loop.call_soon_threadsafe(task.cancel)
            over.wait()
    return task.result()


async def _run(
    address: Address, job: Job[T], count: int, at_once: int, done: Callable[[], object] | None
) -> list[T]:
    """With `done`, the jobs are prompts, and an error says which."""
    client, results = Client(address), dict[int, T]()

    async def call(path: str, body: Json | None) -> Json:
        return await _call(client, path, body)

    async def work(queue: Iterator[int]) -> None:
        for index in queue:
            try:
                results[index] = await job(call, index)
            except (ValueError, TypeError, ServerError) as error:
                kind = ServerError if isinstance(error, ServerError) else ValueError
                raise kind(f"Prompt {index}: {error}" if done else str(error)) from None
            if done:
                done()

    queue = iter(range(count))
    tasks = [asyncio.create_task(work(queue)) for _ in range(min(at_once, count))]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        client.close()
        await asyncio.sleep(0)  # in which the sockets close
    return [results[index] for index in range(count)]


async def _call(client: Client, path: str, body: Json | None) -> Json:
    pause = 0.05
    try:
        while (reply := await client.request(path, body, limit=_ANSWER_SECONDS)).status == 429:
            await asyncio.sleep(pause * random.SystemRandom().uniform(0.5, 1.5))
            pause = min(2 * pause, _LONGEST_PAUSE)
    except OSError as error:
        raise ServerError(f"The server cannot be reached: {error}") from None
    answer = reply.json()
    if reply.status != 200:
        raise (ValueError if reply.status < 500 else ServerError)(answer["error"]["message"])
    return answer
