"""Sends a batch's requests, many at a time, and tells a bad request from a server that is away."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import orjson

from trunkline.bench.client import Client, Reply
from trunkline.bench.endpoint import Endpoint, Unusable
from trunkline.protocol.batches import Entry
from trunkline.shared.batch_lines import ATTEMPTS, Outcome, read_reply

PATIENCE = 120.0  # seconds for a server that has answered before to come back
_ANSWER_SECONDS = 86400.0  # a request may wait behind all the others
_PROBE_SECONDS = 30.0
_AWAY = (502, 503, 504)


class Sender:
    def __init__(self, endpoint: Endpoint, patience: float = PATIENCE) -> None:
        self._endpoint = endpoint
        self._client = Client(endpoint.address)
        self._patience = patience
        self._reached = False
        self._away_since: float | None = None

    async def send(
        self, entries: Sequence[Entry], concurrency: int, record: Callable[[Entry, Outcome], None]
    ) -> None:
        """Raises `Unusable` when no request can succeed. Those unanswered get no outcome."""

        async def work(queue: Iterator[Entry]) -> None:
            for entry in queue:
                record(entry, await self._outcome(entry))

        queue = iter(entries)
        tasks = [asyncio.create_task(work(queue)) for _ in entries[:concurrency]]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._client.close()

    async def _outcome(self, entry: Entry) -> Outcome:
        path, attempts, pause = self._endpoint.path(entry.route), 0, 0.1
        while True:
            try:
                reply = await self._ask(path, orjson.loads(entry.body), _ANSWER_SECONDS)
            except OSError as error:
                cause = str(error) or "timed out"
                outcome = Outcome(None, ("connection_error", cause))
                away, its_fault = not await self._is_up(), True
            else:
                outcome = read_reply(entry, reply.status, reply.body)
                cause = f"it answers {reply.status}"
                if reply.status < 500 and reply.status != 429:
                    return outcome
                if outcome.error and outcome.error[0] == "insufficient_quota":
                    raise Unusable(f"{self._endpoint.url} says: {outcome.error[1]!r}")
                away, its_fault = reply.status in _AWAY, reply.status != 429
            if away:
                self._wait_or_give_up(cause)
            elif its_fault and (attempts := attempts + 1) == ATTEMPTS:
                return outcome
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(2 * pause, 5.0)

    async def _ask(self, path: str, body: dict[str, Any] | None, limit: float) -> Reply:
        reply = await self._client.request(path, body, limit=limit)
        self._reached = True
        if reply.status == 401:
            raise Unusable(f"{self._endpoint.url} answered 401; check --api-key")
        if body is not None and reply.status not in _AWAY:
            self._away_since = None
        return reply

    async def _is_up(self) -> bool:
        try:
            reply = await self._ask(self._endpoint.path("/models"), None, _PROBE_SECONDS)
        except OSError:
            return False
        return reply.status not in _AWAY

    def _wait_or_give_up(self, cause: str) -> None:
        self._away_since = self._away_since or time.monotonic()
        if not self._reached or time.monotonic() - self._away_since > self._patience:
            raise Unusable(f"cannot reach {self._endpoint.url}: {cause}")
